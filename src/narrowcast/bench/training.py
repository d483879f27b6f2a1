"""Forward plus backward of an MLP or of experts by each recipe, and the gradient through a frozen weight."""

import copy
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast import extras
from narrowcast.bench.case import Case, ExpertShape, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.timing import medians
from narrowcast.errors import NarrowcastError
from narrowcast.ops.linear import linear
from narrowcast.ops.prepare import prepare
from narrowcast.ops.quantize import quantize
from narrowcast.training.recipes import convert_for_training

Step = Callable[[], Sequence[Tensor]]
Conversion = Callable[[nn.Module], object]

BF16, TORCHAO, TORCHAO_ROWWISE = "bf16", "torchao float8", "torchao rowwise"
# Llama-3.1-8B
TOKENS, HIDDEN, INTERMEDIATE = 8192, 4096, 14336
# Qwen3-30B-A3B
EXPERT_TOKENS, EXPERTS = 16384, ExpertShape(128, 8, 768, 2048)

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
        recipe: partial(convert_for_training, recipe=recipe)
        for recipe in ("fp8_hybrid", "fp8_row", "fp8_block", "mxfp8")
    }
    for recipe in ("fp8_hybrid", "fp8_row"):
        found[f"{recipe}, fast accumulation"] = partial(convert_for_training, recipe=recipe, fast_accumulation=True)
    if device.type == "cuda" and importlib.util.find_spec("torchao"):
        float8 = importlib.import_module("torchao.float8")
        rowwise = float8.Float8LinearConfig.from_recipe_name("rowwise")
        found[TORCHAO] = float8.convert_to_float8_training
        found[TORCHAO_ROWWISE] = partial(float8.convert_to_float8_training, config=rowwise)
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
    return _steps(dense, [x], contenders, backend)


def expert_steps(
    device: torch.device,
    contenders: Mapping[str, Conversion],
    tokens: int = EXPERT_TOKENS,
    shape: ExpertShape = EXPERTS,
    backend: str | None = "inductor",
) -> dict[str, Step]:
    """The same for transformers' experts, which in bf16 run on torch's grouped matmul. Routing is random."""
    qwen = extras.require("transformers.models.qwen3_moe.modeling_qwen3_moe", "transformers")
    sizes = {"num_experts": shape.experts, "moe_intermediate_size": shape.n, "hidden_size": shape.k}
    torch.manual_seed(0)
    with device:
        dense = qwen.Qwen3MoeExperts(qwen.Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")).bfloat16()
        for weight in dense.parameters():
            nn.init.normal_(weight, std=0.02)
        x = torch.randn(tokens, shape.k, dtype=torch.bfloat16, requires_grad=True)
        logits, chosen = torch.randn(tokens, shape.experts).topk(shape.top_k)
    return _steps(dense, [x, chosen, logits.softmax(-1).bfloat16().requires_grad_()], contenders, backend)


def _steps(
    dense: nn.Module, inputs: list[Tensor], contenders: Mapping[str, Conversion], backend: str | None
) -> dict[str, Step]:
    grad = torch.randn_like(inputs[0])

    def step_of(model: nn.Module) -> Step:
        run = torch.compile(model, fullgraph=True, dynamic=False, backend=backend) if backend else model
        leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]

        def step() -> Sequence[Tensor]:
            out = run(*inputs)
            return out.detach(), *torch.autograd.grad(out, leaves, grad)

        return step

    steps = {BF16: step_of(dense)}
    expected = steps[BF16]()
    for name, convert in contenders.items():
        model = copy.deepcopy(dense)
        convert(model)
        steps[name] = step_of(model)
        check_close(name, steps[name](), expected, _RECIPE_TOLERANCE)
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
    check_close(format, steps[format](), steps[BF16](), 1e-2)  # cuBLAS may add split sums in bf16
    return steps


def measure_experts(case: Case, settings: Settings) -> Iterator[Cell]:
    """The case's format is the recipe."""
    device, is_gpu = settings.device, settings.device.type == "cuda"
    tokens, shape = (EXPERT_TOKENS, EXPERTS) if is_gpu else (32, ExpertShape(4, 2, 32, 64))
    ours = {OURS: conversions(device)[case.format]}
    times = time_steps(expert_steps(device, ours, tokens, shape, "inductor" if is_gpu else "aot_eager"), device)
    microseconds = {name: 1e3 * each for name, each in times.items()}
    yield case.cell(settings, m=tokens, **shape._asdict(), microseconds=microseconds, peers=[BF16])


def time_steps(steps: Mapping[str, Step], device: torch.device, count: int = _STEPS_A_SAMPLE) -> dict[str, float]:
    """Median milliseconds a step, with no CUDA graph. Contenders take turns, as a card's clock follows its load."""
    totals = medians({name: partial(_milliseconds, step, device, count) for name, step in steps.items()})
    return {name: total / count for name, total in totals.items()}


def _milliseconds(step: Step, device: torch.device, count: int) -> float:
    step()  # so that the timed steps follow their own kind, and a GPU has work while the first is launched
    if device.type != "cuda":
        started = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - started) * 1e3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def check_close(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        error = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
        if not error < tolerance:
            raise NarrowcastError(f"{name} is {error:.3g} away from bf16, so its time would mean nothing")
