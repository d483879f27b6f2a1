"""Take the samples through the dense and the quantized model side by side, quantizing each layer as they reach it."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.calibration import fitting
from narrowcast.calibration.copies import hollow_copy, matrix_of, moved, output_of
from narrowcast.calibration.fitting import Choice, Fit, Fitted, Inputs, Seen
from narrowcast.calibration.folds import Rescaling, rescale_norms
from narrowcast.calibration.journal import Journal
from narrowcast.calibration.kv_scales import PADDING, KVWatcher
from narrowcast.calibration.runs import Run, pause
from narrowcast.calibration.samples import Batch, forward_arguments, on_device, padding_mask
from narrowcast.calibration.sensitivity import Sensitivity
from narrowcast.calibration.widening import widened_products
from narrowcast.checkpoints.fused_groups import fused_groups
from narrowcast.models.experts import expert_weights
from narrowcast.models.linear import input_dim


@dataclass
class Walk:
    layers: dict[str, nn.Module]
    choices: dict[str, Choice]
    rescalings: dict[str, Rescaling]
    fits: dict[str, Fit]  # those that are done, on the device of the layer's weights
    sensitivities: dict[str, Sensitivity]
    journal: Journal | None
    advance: Callable[[], None]
    make_dense: Callable[[str], nn.Module] | None = None  # for `layers` that are packed: what each is to come near
    _starved: list[tuple[str, int, int]] = field(default_factory=list)
    _last: tuple[list[Tensor], str | None, Inputs] | None = None  # q, k and v share their input, and so its moments

    def run(
        self, model: nn.Module, batches: list[dict[str, Any]], device: torch.device | None, kv_cache: str | None
    ) -> dict[str, Tensor]:
        """Fills `fits`, and returns the KV cache's scales."""
        hollow, start = hollow_copy(model, self.layers, device, pause), device or next(model.parameters()).device
        watcher = None if kv_cache is None else KVWatcher(hollow)
        rescale_norms(hollow, self.layers, self.rescalings)
        for name, rescaling in self.rescalings.items():
            rescaling.attach(hollow.get_submodule(name), device)

        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        fits_head = any(each is head for each in self.layers.values())

        def forward(batch: Batch) -> None:
            PADDING.set(padding_mask(batch))
            hollow(**on_device(batch, start) if fits_head else forward_arguments(model, batch, start))

        dense, quantized = ([Run(functools.partial(forward, batch)) for batch in batches] for _ in range(2))
        place = {name: at for at, name in enumerate(self.layers)}
        reached: set[str] = set()
        with widened_products(hollow):
            try:
                for run in dense + quantized:
                    run.resume()
                # Passes part ways only where experts are separate layers. Those that are ahead wait for the others.
                while waiting := {run.call.layer for run in dense + quantized if run.call is not None}:
                    reached.add(name := min(waiting, key=place.__getitem__))
                    self._serve(name, dense, quantized, batches)
            finally:
                for run in dense + quantized:
                    run.abandon()
                self._last = None
        for name in self.rescalings.keys() - reached:  # its parent may read its weight, and never call it
            self.rescalings[name] = self.rescalings[name]._replace(rotation=None)
        self._finish_unreached(device, warns=bool(batches))
        if self._starved:
            name, tokens, width = self._starved[0]
            warnings.warn(
                f"too few samples: {len(self._starved)} layers saw fewer tokens than they have inputs, such as {name} "
                f"({tokens} for {width}), so they are rounded mostly by each input's size, with little error feedback",
                stacklevel=4,
            )
        return {} if watcher is None or kv_cache is None else watcher.scales(kv_cache)

    def _serve(self, name: str, dense: list[Run], quantized: list[Run], batches: list[dict[str, Any]]) -> None:
        def args_of(run: Run) -> tuple[Any, ...]:
            return run.call.args if run.call is not None and run.call.layer == name else ()

        device = next(args[0].device for args in map(args_of, dense + quantized) if args)
        if name not in self.fits and any(map(args_of, quantized)):
            seen = [
                Seen(args, _partner(name, args[0], args_of(its_dense)), padding_mask(batch))
                for its_dense, run, batch in zip(dense, quantized, batches, strict=True)
                if (args := args_of(run))
            ]
            self._fit(name, seen, device)
            del seen
        layer = self._fetched(name, device)
        for run in filter(args_of, dense):
            run.resume(output_of(layer, *args_of(run)))
        if any(map(args_of, quantized)):
            forward = fitting.quantized_forward(layer, self.fits[name], self.choices[name].weights, device)
            for run in filter(args_of, quantized):
                run.resume(forward(*args_of(run)))

    def _fit(self, name: str, seen: list[Seen], device: torch.device) -> None:
        layer, choice = self.layers[name], self.choices[name]
        if dim := input_dim(layer):
            width = layer.get_parameter("weight").shape[dim]
            inputs = self._inputs(name, seen) if seen else fitting.no_inputs(width, device)
            if seen and inputs.tokens < width:
                self._starved.append((name, inputs.tokens, width))
            found, divisors = self.sensitivities.get(name), self.rescalings.get(name, Rescaling()).outputs
            importance = None if found is None else found.importance(device, divisors)
            shared_amax = None if choice.kept else self._shared_amax(name, device)
            fit = fitting.fit_linear(self._fetched(name, device), inputs, choice, importance, shared_amax)
        elif expert_weights(layer):
            self._last = None
            fit = fitting.fit_experts(name, self._dense(name), seen, choice, device)
        else:
            fit = fitting.fit_plainly(layer, choice.weights, device)
        home = next(layer.parameters()).device
        self.fits[name] = {key: Fitted(*on_device(tuple(each), home)) for key, each in fit.items()}
        if self.journal is not None:
            self.journal.write_fit(name, self.fits[name])
        self.advance()

    def _inputs(self, name: str, seen: list[Seen]) -> Inputs:
        tensors, activations = [each.args[0] for each in seen], self.choices[name].activations
        if self._last is None or self._last[1] != activations or [*map(id, self._last[0])] != [*map(id, tensors)]:
            self._last = None  # free it first
            self._last = (tensors, activations, fitting.linear_inputs(name, seen, activations))
        return self._last[2]

    def _dense(self, name: str) -> nn.Module:
        return self.layers[name] if self.make_dense is None else self.make_dense(name)

    def _fetched(self, name: str, device: torch.device) -> nn.Module:
        """A copy of the dense layer, smoothed."""
        layer = moved(self._dense(name), device)
        return self.rescalings[name].apply(layer) if name in self.rescalings else layer

    def _shared_amax(self, name: str, device: torch.device) -> Tensor | None:
        """Runtimes that fuse q, k and v, or gate and up, keep one scale for the group."""
        peaks = [matrix_of(self._fetched(each, device)).abs().amax().float() for each in self._groups.get(name, ())]
        return torch.stack(peaks).amax() if peaks else None

    @functools.cached_property
    def _groups(self) -> dict[str, list[str]]:
        groups = fused_groups(name for name, layer in self.layers.items() if input_dim(layer))
        return {name: group for group in groups for name in group}

    def _finish_unreached(self, device: torch.device | None, warns: bool) -> None:
        if (unreached := [name for name in self.layers if name not in self.fits]) and warns:
            warnings.warn(
                f"the samples never reached {len(unreached)} layers, such as {unreached[0]}; they are rounded by their "
                "weights alone, and get no static activation scale",
                stacklevel=5,
            )
        for name in unreached:
            self._fit(name, [], device or next(self.layers[name].parameters()).device)


def _partner(name: str, x: Tensor, dense_args: tuple[Any, ...]) -> Tensor | None:
    """The dense model's input, if its rows are the same tokens. A separate expert's are not: routing differs."""
    is_same = dense_args and dense_args[0].shape == x.shape and ".experts." not in f".{name}"
    return dense_args[0] if is_same else None
