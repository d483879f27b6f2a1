"""transformers' queue of requests and its runner, around our model and in this process."""

import asyncio
import functools
import queue
from types import SimpleNamespace
from typing import Any

from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import GenerateRunner

from narrowcast.integrations.transformers.serving.parsing import LenientParser, lenient_parse
from narrowcast.integrations.transformers.serving.stops import StopFilter

_COLDEST = 1e-5  # below it, sampling is greedy in effect, and the scaled logits may overflow


class Runner(GenerateRunner):
    """Generates on the thread that loaded the model. A second thread would start a second team of OpenMP threads,
    and once there are more of those than cores, they sleep between matmuls."""

    def _process_requests(self) -> None:
        """The thread that transformers starts has nothing to do."""

    def run(self) -> None:
        super()._process_requests()

    def put(self, request: tuple[Any, ...]) -> None:
        method, *arguments = request
        getattr(self, method)(*arguments)


class Engine(EngineClient):
    """Answers one request at a time, in the order that they came."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        tokenizer.parse_response = functools.partial(lenient_parse, tokenizer.parse_response, tokenizer)
        results: queue.Queue[Any] = queue.Queue()
        self.runner = Runner(model, tokenizer, lambda *sent: results.put(sent))
        loaded: Any = SimpleNamespace(
            load_config=lambda _: (model.config, model.generation_config), load_processor=lambda _: tokenizer
        )
        super().__init__(name, loaded, connection=(self.runner, results, 0))
        self.context: int | None = self.generation_state.context_length(model.config)
        self.admitted: set[Any] = set()  # the tasks of the requests that run or wait
        self._vocabulary = model.get_input_embeddings().weight.shape[0]

    def get_engine(self, name: str | None) -> "Engine":
        """All that the handlers ask of transformers' ModelManager, which would load any model that is named."""
        return self

    async def generate_non_streaming(self, inputs: Any, settings: dict[str, Any]) -> Any:
        return await super().generate_non_streaming(self._checked(inputs, settings), settings)

    def generate_streaming(self, inputs: Any, settings: dict[str, Any], response_parser: Any = None) -> Any:
        parser: Any = response_parser and LenientParser(response_parser, self.processor)
        items, stream = super().generate_streaming(self._checked(inputs, settings), settings, parser)
        if stops := settings.get("stop_strings"):
            items.put_nowait = StopFilter(items.put_nowait, stops)  # type: ignore[method-assign]
        if (request := asyncio.current_task()) is not None:  # its client may hang up before the stream begins
            request.add_done_callback(lambda _: stream.cancel())
        return items, stream

    def _checked(self, inputs: Any, settings: dict[str, Any]) -> dict[str, Any]:
        """Completes `settings` in place: the handlers read the reason for an answer's end from them."""
        ids = inputs["input_ids"]
        if not ids.numel():
            raise ValueError("the prompt comes to no tokens")
        largest = max([int(ids.max()), *(token for (token,) in settings.get("sequence_bias", ()))])
        if largest >= self._vocabulary:
            raise ValueError(f"the request has token {largest}, but the model has only {self._vocabulary}")
        if self.context is not None:
            settings["max_new_tokens"] = min(settings["max_new_tokens"], self.context - ids.shape[1])
        if settings["temperature"] is not None and settings["temperature"] < _COLDEST:
            settings.update(do_sample=False, temperature=None)
        settings.update(num_beams=1, num_return_sequences=1, sequence_bias=settings.get("sequence_bias") or None)
        return {"input_ids": ids, "attention_mask": inputs["attention_mask"]}
