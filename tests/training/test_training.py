import copy
import functools
import runpy
import statistics
import sys

import pytest
import torch
from checkpoint_helpers import tiny
from helpers import (
    ROOT,
    TOLERANCE,
    assert_close,
    assert_equal,
    assert_linear_close,
    exact_grouped,
    exact_values,
    offsets_of,
    randn,
    relative_error,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

import narrowcast as nc
from narrowcast.bench import training as bench
from narrowcast.kernels.contract.specs.prologue import Gather
from narrowcast.models import training_linear
from narrowcast.ops import nvfp4_training, training
from narrowcast.targets import TARGETS

EXAMPLE = str(ROOT / "examples" / "train_fp8.py")
FORMATS = {  # of inputs, weights and gradients
    "fp8_hybrid": ("fp8_e4m3", "fp8_e4m3", "fp8_e5m2"),
    "fp8_row": ("fp8_e4m3:row",) * 3,
    "fp8_block": ("fp8_e4m3:1x128", "fp8_e4m3:128x128", "fp8_e4m3:1x128"),
    "mxfp8": ("mxfp8",) * 3,
}
recipes = pytest.mark.parametrize("recipe", FORMATS)
every_recipe = pytest.mark.parametrize("recipe", [*FORMATS, "nvfp4"])


def converted(model, recipe, device="cpu", dtype=torch.bfloat16):
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = randn(*parameter.shape, dtype=dtype, device=device, seed=seed) / 8
    return nc.convert_for_training(model, recipe)


def results(run, model, x):
    """The output, and the gradients of x and the parameters."""
    x = x.detach().requires_grad_()
    out = run(x)
    grad = randn(*out.shape, dtype=out.dtype, device=out.device, seed=9)
    return out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], grad)


def assert_follows(formats, layer, x):
    inputs, weights, gradients = formats
    out, grad_x, grad_weight, grad_bias = results(layer, layer, x)
    grad = randn(*out.shape, dtype=out.dtype, device=out.device, seed=9).flatten(0, -2)
    rows, weight = x.to(out.dtype).flatten(0, -2), layer.weight.detach()
    assert_linear_close(out.flatten(0, -2), nc.quantize(rows, inputs), nc.quantize(weight, weights), layer.bias)
    assert_linear_close(
        grad_x.flatten(0, -2).to(out.dtype), nc.quantize(grad, gradients), nc.quantize(weight.T, weights)
    )
    # Tensor cores keep fewer bits of an FP8 sum than a float32 result could show.
    tolerance = TOLERANCE[out.dtype if out.is_cuda else grad_weight.dtype]
    assert_linear_close(grad_weight, nc.quantize(grad.T, gradients), nc.quantize(rows.T, inputs), None, tolerance)
    assert relative_error(grad_bias, grad.double().sum(0)) < TOLERANCE[grad_bias.dtype]


@recipes
@pytest.mark.parametrize(("batch", "k", "n"), [((3, 15), 71, 37), ((256,), 256, 160)])
def test_all_three_matmuls_follow_the_recipe(recipe, batch, k, n, device):
    assert_follows(FORMATS[recipe], converted(nn.Linear(k, n), recipe, device), randn(*batch, k, device=device))


def test_gfx942_gets_the_fnuz_types(monkeypatch):
    monkeypatch.setattr(training, "target_of", lambda device: TARGETS["gfx942"])
    assert_follows(
        ("fp8_e4m3fnuz", "fp8_e4m3fnuz", "fp8_e5m2fnuz"), converted(nn.Linear(64, 40), "fp8_hybrid"), randn(9, 64)
    )
    assert_follows(FORMATS["mxfp8"], converted(nn.Linear(64, 40), "mxfp8"), randn(9, 64))


@recipes
def test_autocast_keeps_float32_parameters_and_gradients(recipe, device):
    layer, x = converted(nn.Linear(64, 48), recipe, device, torch.float32), randn(40, 64, device=device).float()
    with torch.autocast(device.type, torch.bfloat16):
        assert [each.dtype for each in results(layer, layer, x)] == [torch.bfloat16] + [torch.float32] * 3
        assert_follows(FORMATS[recipe], layer, x)


@every_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(recipe, reentrant, device):
    model, x = converted(bench.GatedMlp(64, 96), recipe, device), randn(20, 64, device=device)
    twin = copy.deepcopy(model)
    torch.manual_seed(0)
    model(x.requires_grad_()).square().sum().backward()
    torch.manual_seed(0)
    checkpoint(twin, x, use_reentrant=reentrant).square().sum().backward()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert_equal(ours.grad, theirs.grad)


@pytest.mark.parametrize("recipe", ["fp8_hybrid", "fp8_block", "mxfp8"])
def test_compiles_whole_under_autocast_and_checkpointing(recipe, device, fresh_dynamo, monkeypatch):
    monkeypatch.setattr(training, "_measures_apart", lambda *_: torch.compiler.is_compiling())  # as on a GPU
    model = converted(nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32)), recipe, device, torch.float32)

    def run(x):
        with torch.autocast(device.type, torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    compiled = torch.compile(
        run, fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for rows in (24, 41):
        x = randn(2, rows, 64, device=device).float()
        with torch.compiler.set_stance("default" if rows == 24 else "fail_on_recompile"):
            actual = results(compiled, model, x)
        for ours, theirs in zip(actual, results(run, model, x), strict=True):
            assert relative_error(ours, theirs) < TOLERANCE[torch.float32]


def test_compiled_graphs_cast_each_tensor_once_and_hold_no_float8(monkeypatch, fresh_dynamo):
    monkeypatch.setattr(training, "_measures_apart", lambda *_: torch.compiler.is_compiling())  # as on a GPU
    nodes = []

    def record(graph, inputs):
        nodes.extend(graph.graph.nodes)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    model, x = converted(bench.GatedMlp(64, 96), "fp8_hybrid"), randn(20, 64)
    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    actual = results(torch.compile(model, fullgraph=True, backend=backend), model, x)
    for ours, theirs in zip(actual, results(model, model, x), strict=True):
        assert_equal(ours, theirs)
    # Three weights, three gradients, and two inputs: gate and up share theirs.
    assert sum("narrowcast.quantize" in str(node.target) for node in nodes) == 8
    assert not any("float8" in str(getattr(node.meta.get("val"), "dtype", "")) for node in nodes)


@pytest.mark.parametrize("format", ["fp8_e4m3:tensor", "fp8_e5m2:tensor", "fp8_e4m3fnuz:tensor"])
def test_the_fusable_scale_is_quantizes_own(format):
    for seed in range(200):
        x = randn(3, 5, dtype=torch.float32, seed=seed) * 2.0 ** (seed - 150) * (seed > 0)
        assert_equal(training._tensor_scale(x, format), nc.quantize(x, format).scales)


@recipes
def test_only_the_needed_bytes_are_saved(recipe):
    layer = converted(nn.Linear(64, 96), recipe)

    def saved(x):
        found = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: found.append(each) or each, lambda each: each):
            out = layer(x)
        out.sum().backward()
        return [(each.dtype, tuple(each.shape)) for each in found if each.numel() > 64 * 3]

    assert saved(randn(32, 64).requires_grad_()) == [(torch.uint8, (64, 32)), (torch.uint8, (64, 96))]
    assert saved(randn(32, 64)) == [(torch.uint8, (64, 32))]
    layer.weight.requires_grad_(False)
    assert saved(randn(32, 64).requires_grad_()) == [(torch.uint8, (64, 96))]
    assert saved(randn(32, 64)) == []


@every_recipe
def test_empty_zero_and_overflowing_input(recipe, device):
    layer = converted(nn.Linear(64, 32), recipe, device)
    out, grad_x, grad_weight, _ = results(layer, layer, randn(0, 64, device=device))
    assert (out.shape, grad_x.shape, grad_weight.count_nonzero()) == ((0, 32), (0, 64), 0)
    assert_equal(layer(randn(64, device=device) * 0), layer.bias)
    # A gradient scaler must see an overflow.
    layer(randn(4, 64, device=device)).backward(torch.full((4, 32), torch.inf, device=device).bfloat16())
    assert not layer.weight.grad.isfinite().all()


def nvfp4_values(parts, like):
    return nc.QTensor.from_parts("nvfp4", *parts, shape=like.shape).dequantize(torch.float32)


def test_nvfp4_weights_are_the_same_in_both_directions():
    weight = randn(3, 37, 50, dtype=torch.float32)
    forward, backward = (nvfp4_values(nvfp4_training.in_square_blocks(each), each) for each in (weight, weight.mT))
    assert_equal(forward, backward.mT)
    assert relative_error(forward, weight) < 0.13


def test_stochastic_rounding_is_seeded_and_unbiased():
    row = randn(64, dtype=torch.float32) * torch.tensor([1, 0.37, 1e-2, 1e-6]).repeat_interleave(16)
    rows, draws = row.expand(8192, 64), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(nvfp4_values(nvfp4_training.stochastically(rows), rows).double())
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert ((draws[0].mean(0) - row).abs() <= 4.5 * draws[0].std(0) / 8192**0.5 + 1e-6 * row.abs() + 1e-8).all()


def test_nvfp4_gradients_average_to_those_of_its_rounded_operands(device):
    layer, x = converted(nn.Linear(40, 24), "nvfp4", device, torch.float32), randn(27, 40, device=device).float()
    weight = nvfp4_values(nvfp4_training.in_square_blocks(layer.weight.detach()), layer.weight)
    grad = randn(27, 24, dtype=torch.float32, device=device, seed=9)
    columns, gradients = nvfp4_training.rotated_columns(x), nvfp4_training.rotated_columns(grad)
    assert relative_error(gradients @ columns.T, grad.T @ x) < TOLERANCE[torch.float32]
    torch.manual_seed(0)
    out, grad_x, grad_weight, _ = map(torch.stack, zip(*(results(layer, layer, x) for _ in range(100)), strict=True))
    assert_linear_close(out[0], nc.quantize(x, "nvfp4"), weight, layer.bias, TOLERANCE[torch.bfloat16])
    for draws, mean in (
        (grad_x, grad @ weight),
        (grad_weight, gradients @ nc.quantize(columns, "nvfp4").dequantize().T),
    ):
        assert relative_error(draws.mean(0), mean) < 0.02 < 0.1 < relative_error(draws[0], mean)


@recipes
def test_experts_follow_the_recipe(recipe, device):
    inputs, weights, gradients = FORMATS[recipe]
    x, weight = (randn(*shape, device=device).requires_grad_() for shape in ((512, 140), (3, 37, 140)))
    offsets, grad = offsets_of([128, 0, 256], device), randn(512, 37, device=device)
    out = training.training_linear(x, weight, None, recipe, False, training.Groups(offsets))
    grad_x, grad_weight = torch.autograd.grad(out, [x, weight], grad)
    assert_close(out, exact_grouped(nc.quantize(x, inputs), nc.quantize(weight, weights), offsets))
    assert_close(grad_x, exact_grouped(nc.quantize(grad, gradients), nc.quantize(weight.mT, weights), offsets))
    columns = (exact_values(nc.quantize(each.T, format)) for each, format in ((grad, gradients), (x, inputs)))
    groups = zip(*(each[:, :384].split([128, 0, 256], 1) for each in columns), strict=True)
    assert_close(grad_weight, torch.stack([left @ right.T for left, right in groups]))


@every_recipe
@pytest.mark.parametrize("by_token", ["input", "output"])
@pytest.mark.parametrize("trains_weight", [True, False])
def test_gathering_in_the_cast_changes_no_bit(recipe, by_token, trains_weight, device):
    slots = torch.randperm(256, generator=torch.Generator().manual_seed(0))[:80].view(40, 2).to(device)
    tokens = slots.new_full((256,), 40).scatter(0, slots.flatten(), torch.arange(80, device=device) // 2).int()
    offsets, gather = offsets_of([128, 0, 128], device), Gather(tokens).applied
    weight = randn(3, 37, 140, device=device).requires_grad_(trains_weight)
    x = randn(40 if by_token == "input" else 256, 140, device=device)
    grad = randn(40 if by_token == "output" else 256, 37, device=device, seed=9)

    def step(x, grad, groups):
        torch.manual_seed(0)
        out = training.training_linear(x.requires_grad_(), weight, None, recipe, False, groups)
        return [out, *torch.autograd.grad(out, [x, weight][: 1 + trains_weight], grad)]

    wanted = step(*((gather(x), grad) if by_token == "input" else (x, gather(grad))), training.Groups(offsets))
    summed = ["output", "input"].index(by_token)  # the output, or the gradient of the input
    wanted[summed] = wanted[summed][slots].sum(1)
    for ours, theirs in zip(step(x, grad, training.Groups(offsets, tokens, slots, by_token)), wanted, strict=True):
        assert_equal(ours, theirs)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_padding_the_experts_rows_changes_no_value_or_gradient(kind, tokens, device, monkeypatch):
    def unrounded(x, weight, bias, recipe, fast, groups):
        x = Gather(groups.tokens).applied(x) if groups.by_token == "input" else x
        assert len(x) % 128 == 0
        assert not (groups.offsets % 128).any()
        *parts, rest = x.tensor_split(groups.offsets.tolist())
        out = torch.cat([*map(nn.functional.linear, parts, weight), rest.new_zeros(len(rest), weight.shape[1])])
        return out[groups.slots].sum(1) if groups.by_token == "output" else out

    monkeypatch.setattr(training, "training_linear", unrounded)
    sizes = {"num_experts": 5, "num_local_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    dense = tiny(kind, **sizes).model.layers[0].mlp.experts.to(device)
    dense.config._experts_implementation = "batched_mm"
    ours = converted(copy.deepcopy(dense), "fp8_row", device, torch.float32)
    dense.load_state_dict(ours.state_dict())
    x, shares = (randn(tokens, size, device=device).float().requires_grad_() for size in (64, 2))
    chosen = torch.tensor([0, 1, 3, 4], device=device)[randn(tokens, 4, device=device).topk(2).indices]
    out = ours(x, chosen, shares)
    found = [out, *torch.autograd.grad(out.square().sum(), [x, shares, *ours.parameters()])]
    if not tokens:
        assert not any(each.count_nonzero() for each in found)
        return
    out = dense(x, chosen, shares)
    wanted = [out, *torch.autograd.grad(out.square().sum(), [x, shares, *dense.parameters()])]
    assert max(map(relative_error, found, wanted)) < TOLERANCE[torch.float32]


def test_the_gathered_rows_are_not_changed_in_place():
    """torch 2.11 compiles such an autograd function to a gradient of zeros. The next test shows that only there."""
    rows = training_linear._Gather.apply(torch.ones(2, 3), torch.tensor([1, 2, 0]), torch.tensor([2, 0]))
    assert (rows.sum(1).tolist(), rows._version) == ([3, 0, 3], 0)


@pytest.mark.filterwarnings("error:.*keep their precision")
@pytest.mark.parametrize(("kind", "recipe", "error"), [("qwen3_moe", "nvfp4", 0.5), ("gpt_oss", "fp8_block", 0.15)])
def test_a_mixture_of_experts_trains_compiled_and_is_then_quantized(kind, recipe, error, fresh_dynamo):
    dense = tiny(kind, num_experts=4, num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    model = nc.convert_for_training(copy.deepcopy(dense), recipe)
    theirs, ours = (each.model.layers[0].mlp.experts for each in (dense, model))
    x, routing = randn(24, 64).float(), (torch.arange(48).view(24, 2) % 3, torch.rand(24, 2))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    expected = results(lambda x: theirs(x, *routing), theirs, x)
    for found, wanted in zip(results(lambda x: compiled(x, *routing), ours, x), expected, strict=True):
        assert relative_error(found, wanted) < error
    assert_equal(
        *(nc.quantize_model(each, "mxfp4").model.layers[0].mlp.experts(x, *routing) for each in (model, dense))
    )


def test_conversion_keeps_parameters_and_names():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("a", "frozen", "lm_head")}).bfloat16()
    nc.quantize_model(model["frozen"], "nvfp4")
    before, keys = [id(each) for each in model.parameters()], list(model.state_dict())
    assert nc.convert_for_training(model, "fp8_hybrid") is model
    assert ([id(each) for each in model.parameters()], list(model.state_dict())) == (before, keys)
    assert [type(layer).__name__ for layer in model.values()] == ["TrainingLinear", "QuantizedLinear", "Linear"]
    assert "recipe=mxfp8" in repr(nc.convert_for_training(model, "mxfp8"))
    layer, x = nc.quantize_model(model["a"], "mxfp4"), randn(3, 32)
    assert_linear_close(layer(x), x, layer.weight, layer.bias)


@pytest.mark.filterwarnings("error")
def test_a_trained_layer_is_quantized_like_any_other():
    plain, x = nn.Sequential(nn.Linear(32, 16)).bfloat16(), randn(3, 32)
    trained = nc.convert_for_training(copy.deepcopy(plain), "mxfp8")
    assert_equal(*(nc.quantize_model(model, "nvfp4", activations="nvfp4")(x) for model in (trained, plain)))


def test_conversion_says_what_it_cannot_do():
    for model, recipe, message in [
        (nn.Linear(4, 4), "fp8", "the recipes are fp8_hybrid, fp8_row, fp8_block, mxfp8, nvfp4"),
        (nn.ReLU(), "mxfp8", "no nn.Linear"),
        (nn.Linear(4, 4).double(), "mxfp8", "float64"),
        ("a path", "mxfp8", "nn.Module"),
    ]:
        with pytest.raises(nc.NarrowcastError, match=message):
            nc.convert_for_training(model, recipe)
    with pytest.warns(UserWarning, match="self_attn.out_proj"):
        nc.convert_for_training(nn.TransformerEncoderLayer(8, 2, 8), "mxfp8")
    with pytest.raises(ValueError, match=r"x must be \[\.\.\., 4\]"):
        nc.convert_for_training(nn.Linear(4, 4), "mxfp8")(torch.ones(2, 5))


@functools.cache
def final_loss(recipe, device):
    losses = runpy.run_path(EXAMPLE)["train"](recipe, 150, device, width=32, layers=1, batch=4)
    assert statistics.mean(losses[-30:]) < 0.6 * losses[0]
    return statistics.mean(losses[-30:])


@every_recipe
def test_a_transformer_trains_as_well_as_in_bf16(recipe, device):
    assert final_loss(recipe, device.type) != final_loss("bf16", device.type)
    assert final_loss(recipe, device.type) == pytest.approx(final_loss("bf16", device.type), rel=0.02)


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--steps", "3", "--device", "cpu"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert "over the last 1 steps" in capsys.readouterr().out


def test_the_benchmark_checks_values_and_times_everyone(fresh_dynamo):
    cpu = torch.device("cpu")
    contenders = {name: bench.conversions(cpu)[name] for name in ("fp8_hybrid", "mxfp8")}
    times = bench.time_steps(bench.mlp_steps(cpu, contenders, 32, 64, 96, "aot_eager"), cpu)
    assert list(times) == ["bf16", *contenders]
    assert list(bench.input_gradient_steps(cpu, "nvfp4", 8, 64, 32)) == ["bf16", "nvfp4"]
    with pytest.raises(nc.NarrowcastError, match="away from bf16"):
        bench.mlp_steps(cpu, {"wrong": lambda model: model.up_proj.weight.data.mul_(2)}, 32, 64, 96, "aot_eager")
