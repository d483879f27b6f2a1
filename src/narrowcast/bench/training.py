"""Forward plus backward of a gated MLP by each recipe, and the gradient through a frozen weight, beside bf16."""

import copy
import importlib
import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.bench.timing import medians
from narrowcast.errors import NarrowcastError
from narrowcast.ops.linear import linear
from narrowcast.ops.prepare import prepare
from narrowcast.ops.quantize import quantize
from narrowcast.training.recipes import convert_for_training

Step = Callable[[], Sequence[Tensor]]
Conversion = Callable[[nn.Module], object]

BF16, TORCHAO = "bf16", "torchao float8"
# Llama-3.1-8B
TOKENS, HIDDEN, INTERMEDIATE = 8192, 4096, 14336

_RECIPE_TOLERANCE = 0.15  # relative L2 from bf16; two e5m2 roundings and the e4m3 ones come to about 0.1
_STEPS_A_SAMPLE = 25  # long enough for the clock to settle at what a contender's own power allows


class GatedMlp(nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias=False)
        self.up_proj = nn.Linear(hidden, intermediate, bias=False)
        self.down_proj = nn.Linear(intermediate, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


def conversions(device: torch.device) -> dict[str, Conversion]:
    """What turns a bf16 model into each contender. torchao's default has fast accumulation in the forward matmul."""
    found: dict[str, Conversion] = {
        "fp8_hybrid": partial(convert_for_training, recipe="fp8_hybrid"),
        "fp8_hybrid, fast accumulation": partial(convert_for_training, recipe="fp8_hybrid", fast_accumulation=True),
        "mxfp8": partial(convert_for_training, recipe="mxfp8"),
    }
    if device.type == "cuda" and importlib.util.find_spec("torchao"):
        found[TORCHAO] = importlib.import_module("torchao.float8").convert_to_float8_training
    return found


def mlp_steps(
    device: torch.device,
    contenders: Mapping[str, Conversion],
    tokens: int = TOKENS,
    hidden: int = HIDDEN,
    intermediate: int = INTERMEDIATE,
    backend: str = "inductor",
) -> dict[str, Step]:
    """A compiled forward and backward pass for bf16 and each contender, with output and gradients checked."""
    torch.manual_seed(0)
    with device:
        dense = GatedMlp(hidden, intermediate).bfloat16()
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, requires_grad=True)
        grad = torch.randn(tokens, hidden, dtype=torch.bfloat16)

    def step_of(model: nn.Module) -> Step:
        compiled = torch.compile(model, fullgraph=True, dynamic=False, backend=backend)
        leaves = [x, *model.parameters()]

        def step() -> Sequence[Tensor]:
            out = compiled(x)
            return out.detach(), *torch.autograd.grad(out, leaves, grad)

        return step

    steps = {BF16: step_of(dense)}
    expected = steps[BF16]()
    for name, convert in contenders.items():
        model = copy.deepcopy(dense)
        convert(model)
        steps[name] = step_of(model)
        _check(name, steps[name](), expected, _RECIPE_TOLERANCE)
    return steps


def input_gradient_steps(
    device: torch.device, format: str = "nvfp4", tokens: int = TOKENS, n: int = INTERMEDIATE, k: int = HIDDEN
) -> dict[str, Step]:
    """The backward pass alone through a frozen [n, k] weight, packed and in bf16, with the gradient checked."""
    torch.manual_seed(0)
    with device:
        weight = prepare(quantize(torch.randn(n, k, dtype=torch.bfloat16), format))
        x = torch.randn(tokens, k, dtype=torch.bfloat16, requires_grad=True)
        grad = torch.randn(tokens, n, dtype=torch.bfloat16)
    outputs = {BF16: F.linear(x, weight.dequantize()), format: linear(x, weight)}
    steps: dict[str, Step] = {
        name: partial(torch.autograd.grad, out, x, grad, retain_graph=True) for name, out in outputs.items()
    }
    _check(format, steps[format](), steps[BF16](), 1e-2)  # cuBLAS may add split sums in bf16
    return steps


def time_steps(steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """Median milliseconds a step, with no CUDA graph. Contenders take turns, as a card's clock follows its load."""
    totals = medians({name: partial(_milliseconds, step, device) for name, step in steps.items()})
    return {name: total / _STEPS_A_SAMPLE for name, total in totals.items()}


def _milliseconds(step: Step, device: torch.device) -> float:
    step()  # so that the timed steps follow their own kind, and a GPU has work while the first is launched
    if device.type != "cuda":
        started = time.perf_counter()
        for _ in range(_STEPS_A_SAMPLE):
            step()
        return (time.perf_counter() - started) * 1e3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(_STEPS_A_SAMPLE):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _check(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        error = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
        if not error < tolerance:
            raise NarrowcastError(f"{name} is {error:.3g} away from bf16, so its time would mean nothing")
