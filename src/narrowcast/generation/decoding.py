"""Generate one sequence quickly: a static KV cache, one compiled decoder layer, and each step in a CUDA graph.

transformers' layers run as they are. Only their attention function is ours, and it writes the cache, so that no layer
reads its own index and one compiled function serves them all.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from narrowcast import extras
from narrowcast.errors import ArgumentError
from narrowcast.fusion import fusion_options
from narrowcast.models.experts import QuantizedExperts, expert_weights

# Those whose forward is embedding, rotary tables, layers, norm and head, with nothing in between.
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe")
_ATTENTION_NAME = "narrowcast_static"
# Not cuDNN's, which builds a plan for every new sequence length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LayerCache(NamedTuple):
    keys: Tensor  # [1, KV heads, capacity, head size]
    values: Tensor
    positions: Tensor  # of the tokens that come in


def why_not_decodable(model: Any, length: int) -> str | None:
    """Why `Decoder` cannot run this model for `length` tokens in all, if it cannot."""
    config = model.config
    if config.model_type not in _MODEL_TYPES or not type(model).__name__.endswith("ForCausalLM"):
        return f"it covers the causal models of {', '.join(_MODEL_TYPES)}"
    if length > (getattr(config, "sliding_window", None) or length):
        return f"the text may outgrow the sliding window of {config.sliding_window} tokens"
    if model.model.rotary_emb.rope_type not in ("default", "linear", "llama3", "yarn"):
        return f"{model.model.rotary_emb.rope_type} rotary tables change as the text grows"
    if any(expert_weights(each) and not isinstance(each, QuantizedExperts) for each in model.modules()):
        return "its experts are not quantized"
    if len({weight.device for weight in model.parameters()}) > 1:
        return "the model is on several devices"
    return None


def bucket(length: int) -> int:
    """Few distinct sizes, so that a later run finds its code in torch's cache."""
    return max(64, 1 << (length - 1).bit_length()) if length <= 512 else length + -length % 512


class Decoder:
    """Holds one sequence of up to `length` tokens. The model must not be moved while this is in use."""

    def __init__(self, model: Any, length: int, *, backend: str = "inductor") -> None:
        if reason := why_not_decodable(model, length):
            raise ArgumentError(f"this model cannot take the compiled path: {reason}")
        extras.require("transformers", "transformers").AttentionInterface.register(_ATTENTION_NAME, _attend)
        self.model, self.capacity, self._length = model, bucket(length), 0
        shape = (1, model.config.num_key_value_heads, self.capacity, model.model.layers[0].self_attn.head_dim)
        self._caches = [
            [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in "kv"] for _ in model.model.layers
        ]
        options = fusion_options() if backend == "inductor" else None
        self._run_layer = torch.compile(_run_layer, dynamic=False, backend=backend, options=options)
        self._passes: dict[int, _Pass] = {}

    def prefill(self, ids: Tensor) -> Tensor:
        """Start again with the prompt `ids`, [1, n]. Returns the next token's logits, good until the next call."""
        self._length = 0
        return self._advance(ids, bucket(ids.shape[1]))

    def step(self, token: Tensor) -> Tensor:
        return self._advance(token.view(1, 1), 1)

    def warm_up(self, ids: Tensor) -> None:
        """Compile and capture now all that this prompt will need."""
        for _ in range(2):
            self.prefill(ids)
            self.step(ids[:, -1])

    @torch.no_grad()
    def _advance(self, ids: Tensor, width: int) -> Tensor:
        count = ids.shape[1]
        if self._length + width > self.capacity:
            raise ArgumentError(f"{self._length + count} tokens do not fit a cache of {self.capacity}")
        if width not in self._passes:
            self._passes[width] = _Pass(self._forward, width, self.model.device)
        run = self._passes[width]
        run.ids[:, :count] = ids
        if count < width:  # attention is causal, so padding reaches no real token, and later steps overwrite it
            run.ids[:, count:] = ids[:, -1:]
        if width > 1:
            run.last.fill_(count - 1)
        else:
            run.positions.fill_(self._length)
        self._length += count
        return run()

    def _forward(self, ids: Tensor, positions: Tensor, last: Tensor) -> Tensor:
        base = self.model.model
        hidden = base.embed_tokens(ids)
        rotary = base.rotary_emb(hidden, positions[None])
        with _our_attention(self.model.config), sdpa_kernel(ATTENTION_BACKENDS):
            for layer, (keys, values) in zip(base.layers, self._caches, strict=True):
                hidden = self._run_layer(layer, hidden, rotary, keys, values, positions)
        logits: Tensor = self.model.lm_head(base.norm(hidden.index_select(1, last)))[:, 0].float()
        return logits

    def tokens(self, ids: Tensor, processors: Any, is_done: Any, do_sample: bool) -> Iterator[Tensor]:
        """Yields each new token, on the CPU. `processors` and `is_done` are transformers' lists of that kind."""
        logits = self.prefill(ids)
        while True:
            scores = processors(ids, logits)
            token = torch.multinomial(scores.softmax(-1), 1) if do_sample else scores.argmax(-1, keepdim=True)
            ids = torch.cat([ids, token], 1)
            on_host, done = (each.to("cpu", non_blocking=True) for each in (token, is_done(ids, scores)))
            copied = torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None
            if self._length < self.capacity:
                logits = self.step(token)  # before the wait, so that the GPU works while Python prints
            if copied is not None:
                copied.synchronize()
            yield on_host
            if done.item():
                return


class _Pass:
    """The model on a fixed number of tokens. The first call compiles; on a GPU the second captures a graph."""

    def __init__(self, forward: Callable[[Tensor, Tensor, Tensor], Tensor], width: int, device: torch.device) -> None:
        self.ids = torch.zeros((1, width), dtype=torch.long, device=device)
        self.positions = torch.arange(width, device=device)
        self.last = torch.zeros(1, dtype=torch.long, device=device)
        self._forward = forward
        self._logits: Tensor | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Tensor:
        if self._logits is None or not self.ids.is_cuda:
            self._logits = self._forward(self.ids, self.positions, self.last)
            return self._logits
        with torch.cuda.device(self.ids.device):
            if self._graph is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # the shared one may be another GPU's
                    self._logits = self._forward(self.ids, self.positions, self.last)
                self._graph = graph
            self._graph.replay()
        return self._logits


def generate(decoder: Decoder, ids: Tensor, on_token: Callable[[Tensor], None], **settings: Any) -> None:
    """transformers turns `settings` and the model's own into sampling and stopping rules, as for any other loop."""

    def loop(
        model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **_: Any
    ) -> None:
        for token in decoder.tokens(input_ids, logits_processor, stopping_criteria, generation_config.do_sample):
            on_token(token)

    alone = {"num_beams": 1, "num_return_sequences": 1, "attention_mask": torch.ones_like(ids)}
    decoder.model.generate(ids, custom_generate=loop, **alone, **settings)


@contextlib.contextmanager
def _our_attention(config: Any) -> Iterator[None]:
    usual, config._attn_implementation = config._attn_implementation, _ATTENTION_NAME
    try:
        yield
    finally:
        config._attn_implementation = usual


def _run_layer(layer: Any, hidden: Tensor, rotary: Any, keys: Tensor, values: Tensor, positions: Tensor) -> Any:
    return layer(hidden, position_embeddings=rotary, layer_cache=LayerCache(keys, values, positions))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    layer_cache: LayerCache,
    **_: Any,
) -> tuple[Tensor, None]:
    """As transformers' AttentionInterface has it: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    keys, values, positions = layer_cache
    keys[:, :, positions], values[:, :, positions] = key, value
    heads, tokens, size = query.shape[1:]
    if tokens > 1:  # a prompt, with nothing before it
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None
    # Plain sums, which Inductor spreads over the chip. A fused kernel with a mask would give each head one block.
    grouped = query.reshape(1, keys.shape[1], -1, 1, size).float()
    scores = (grouped * keys[:, :, None].float()).sum(-1) * scaling
    is_future = torch.arange(keys.shape[2], device=keys.device) > positions
    weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
    out = (weights[..., None] * values[:, :, None].float()).sum(-2)
    return out.to(query.dtype).view(1, 1, heads, size), None
