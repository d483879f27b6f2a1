"""The engine's forward pass through a transformers model: fused where it can be traced, and else the model's own."""

import functools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn

from narrowcast.engine.fusing import fuse
from narrowcast.engine.fusing.capture import BATCH, TOKEN_COUNTS, Traced, Untraceable, graph_of, leaf, sample_batch
from narrowcast.engine.fusing.program import VIEWS, Program
from narrowcast.engine.model import Batch, Output
from narrowcast.integrations.transformers.generation import states
from narrowcast.integrations.transformers.generation.attention import CachedPass, CausalLM, Pass
from narrowcast.integrations.transformers.generation.dry_run import DryRun
from narrowcast.runtime.trace import tracing

_log = logging.getLogger("narrowcast")


@dataclass
class Forward:
    replica: CausalLM  # runs on the engine's cache
    traced: nn.Module  # has leaves, and only takes notes
    state_layers: list[states.CacheLayer]
    length: Callable[[Batch], Tensor | int]
    reads_length: bool
    is_flat: bool  # whether the model's own forward gets the tokens of all rows as one
    may_join: bool
    taps: tuple[int, ...]
    mixers: int = 0  # how many run on our ops: all or none
    fused: Counter[str] = field(default_factory=Counter)
    _programs: dict[bool, Program | None] = field(default_factory=lambda: {False: None, True: None})

    def __call__(self, batch: Batch) -> Output:
        layers = []
        if self.state_layers and not self.mixers and batch.states is None:
            layers = states.empty_states(self.replica.config)
        elif batch.states and not self.mixers:
            layers = states.with_tensors(self.state_layers, batch.states)
        this_pass, has_vectors = CachedPass(batch, layers, self.length), batch.vectors is not None
        if has_vectors not in self._programs:
            self._programs[has_vectors] = self._program(batch.tokens.device, batch.vectors)
        if (program := self._programs[has_vectors]) is None:
            logits, *hidden = self._call(this_pass, self.replica, batch, (1 if self.is_flat else batch.rows, -1))
        else:
            with this_pass.running():
                logits, *hidden = program(batch)
        logits = logits.flatten(0, -2)
        return Output(
            logits if this_pass.wanted is None else logits[this_pass.wanted],
            states.tensors_of(layers),
            torch.cat(hidden, -1).flatten(0, -2) if hidden else None,
        )

    def fuse(self, device: torch.device, vectors: Tensor | None = None) -> str | None:
        """Returns why it cannot. A pass of the other kind, with vectors or without, is traced when one comes."""
        try:
            self._programs = {vectors is not None: self._program(device, vectors)}
        except Untraceable as reason:
            return f"it {reason}"
        return None

    def _call(self, this_pass: Pass, model: nn.Module, batch: Batch, shape: tuple[int, int]) -> list[Tensor]:
        """The logits, and then the hidden states that are tapped."""
        inputs = {"input_ids": batch.tokens.view(shape)}
        if batch.vectors is not None:
            inputs = {"inputs_embeds": batch.vectors.unflatten(0, shape)}
        logits = this_pass.run(model, **inputs, position_ids=batch.positions.view(shape))
        return [logits, *(this_pass.tapped[index] for index in self.taps)]

    def _program(self, device: torch.device, vectors: Tensor | None) -> Program:
        graph = graph_of(*(self._trace(sample_batch(count, device, vectors)) for count in TOKEN_COUNTS))
        graph.may_join = self.may_join
        with DryRun([], device).running():
            self.fused = fuse(graph) + Counter(mixers=self.mixers)
        of_torch = (node.op for node in graph.nodes() if hasattr(node.op, "overloadpacket") and node.kind not in VIEWS)
        left = Counter(op.__name__.partition(".")[0] for op in of_torch)
        name, lists = type(self.replica).__name__, (_counted(self.fused), _counted(left))
        _log.info("fused in %s: %s. Left to torch: %s", name, *lists)
        return Program(graph)

    def _trace(self, batch: Batch) -> Traced:
        layers = states.empty_states(self.replica.config) if self.state_layers else []
        dry_run = DryRun(layers, batch.tokens.device)
        with tracing() as trace:
            if self.reads_length:
                dry_run.length = cast(Tensor, leaf(self.length, BATCH, fake=functools.partial(self.length, batch)))
            outputs = self._call(dry_run, self.traced, batch, (1, -1))
        if trace.kernels:
            raise Untraceable("multiplies by a quantized weight outside its layer")
        return Traced(batch, trace.ops, outputs)


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"
