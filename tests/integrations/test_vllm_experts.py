import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, exact_values, operand, randn, relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from vllm_helpers import (
    EXPERTS,
    HIDDEN,
    WIDTH,
    Experts,
    adapters,
    exact_adapted,
    exact_experts,
    expert_matrices,
    routing,
    with_inputs,
)

import narrowcast as nc
from narrowcast.checkpoints.contents import Recipe

X, ROUTING = randn(9, HIDDEN), routing(9)
TOLERANCE = 3 * 3e-3  # three roundings to bf16: of each matmul, and of the weighted sum


def assert_near(actual, expected):
    assert relative_error(actual.cpu(), expected) < TOLERANCE


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp6_e3m2", "fp8_e4m3:tensor", "fp8_e4m3:128x128"])
@pytest.mark.parametrize(
    "ranks",
    [[{}], [{"rank": 0, "ranks": 2}, {"rank": 1, "ranks": 2}], [{"own": [0, 3]}, {"own": [1, 2]}]],
    ids=["one rank", "tensor parallel", "expert parallel"],
)
def test_the_ranks_add_up_to_the_whole(format, ranks, device):
    experts, inputs = expert_matrices(format), [each.to(device) for each in (X, *ROUTING)]
    outputs = [Experts(**rank, device=device).load(experts)(*inputs).float() for rank in ranks]
    assert_near(sum(outputs), exact_experts(X, *ROUTING, experts))


def test_gate_and_up_keep_their_own_global_scales():
    experts = expert_matrices("nvfp4")
    expected = torch.stack([torch.cat([exact_values(gate), exact_values(up)]) for gate, up, _ in experts])
    assert_equal(exact_values(Experts().load(experts).quant_method.weights[0].weight), expected)


@pytest.mark.parametrize("own", [None, [2, 3]])
def test_padding_goes_to_no_expert(own):
    weights, ids = routing(9)
    ids[5:] = -1
    output = Experts(own=own).load(expert_matrices("nvfp4"))(X, weights, ids)
    assert output[:5].any()
    assert not output[5:].any()


def test_the_bias_of_down_is_added_once():
    experts, bias, (weights, ids) = expert_matrices("mxfp4"), randn(EXPERTS, HIDDEN) * 1e4, ROUTING
    layers = [Experts(rank, 2, has_bias=True).load(experts) for rank in range(2)]
    for layer in layers:
        layer.w2_bias.data.copy_(bias)
    expected = exact_experts(X, *ROUTING, experts) + (bias[ids].double() * weights[..., None]).sum(1)
    assert_near(sum(layer(X, *ROUTING).float() for layer in layers), expected)


def test_another_activation_and_weights_on_the_input():
    experts, layer = expert_matrices("nvfp4"), Experts()
    layer.quant_method.activation = lambda y: F.silu(y[:, :WIDTH]) * y[:, WIDTH:]
    layer.apply_router_weight_on_input = True
    weights, ids = (each[:, :1] for each in ROUTING)
    expected = exact_experts((X * weights).bfloat16(), torch.ones_like(weights), ids, experts)
    assert_near(layer.load(experts)(X, weights, ids), expected)


def test_dense_experts_are_rounded_as_load_does():
    dense = expert_matrices("bf16")
    first, second = (
        exact_values(each.weight) for each in Experts(1, 2, format="nvfp4").load(dense).quant_method.weights
    )
    for index, (gate, up, down) in enumerate(dense):
        whole = exact_values(nc.quantize(torch.cat([gate, up]), "nvfp4"))
        assert_equal(first[index], torch.cat(whole.chunk(4)[1::2]))
        assert_equal(second[index], exact_values(nc.quantize(down, "nvfp4"))[:, WIDTH // 2 :])


def test_each_expert_quantizes_its_input_as_calibrated():
    """Calibration never reached the last one."""
    format, scales = "fp8_e4m3:tensor", [(0.002, 8.0), (0.02, 2.0), (0.004, 16.0), (0.0, 0.0)]
    recipes = [Recipe(format, torch.tensor(each)) for first, second in scales for each in (first, first, second)]
    flat = with_inputs([weight for expert in expert_matrices(format) for weight in expert], recipes)
    experts = [flat[index : index + 3] for index in range(0, len(flat), 3)]

    def rounded(rows, expert, part):
        return exact_values(nc.quantize(rows, format, scale=scales[expert][part] or None))

    output = Experts(activations="checkpoint").load(experts)(X, *ROUTING)
    assert_near(output, exact_experts(X, *ROUTING, experts, rounded))


@pytest.mark.parametrize("tokens", [1, 9, 100])
@pytest.mark.parametrize(("ranks", "is_shared"), [([[0, 1, 2, 3]], True), ([[0, 1], [2, 3]], False)])
def test_each_token_gets_its_own_adapter_or_none(ranks, is_shared, tokens, device):
    experts, inputs = expert_matrices("nvfp4"), [randn(tokens, HIDDEN), *routing(tokens)]
    of_tokens = torch.tensor([1, -1, 0, 1, 1, 2**40] * 20)  # the last is what a padded token may find
    layers = [Experts(own=own, device=device).load(experts) for own in ranks]
    for layer, own in zip(layers, ranks, strict=True):
        layer.quant_method.adapters = adapters(of_tokens, own, device, is_shared)
    output = sum(layer(*(each.to(device) for each in inputs)).float() for layer in layers).cpu()
    expected = exact_adapted(*inputs, experts, adapters(of_tokens, is_shared=is_shared))
    assert relative_error(exact_experts(*inputs, experts), expected) > 0.2
    assert_near(output, expected)


def test_a_reload_keeps_the_memory():
    layer, new = Experts().load([expert_matrices("nvfp4")[0]] * EXPERTS), expert_matrices("nvfp4", seed=1)
    before = [stack.codes for stack in layer.quant_method.weights]
    layer.load(new)
    assert all(stack.codes is codes for stack, codes in zip(layer.quant_method.weights, before, strict=True))
    assert_near(layer(X, *ROUTING), exact_experts(X, *ROUTING, new))


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (lambda gate, up, down: [gate, up], nc.CheckpointError, "lacks a weight of an expert of the experts"),
        (lambda gate, up, down: [gate, up[:32], down], nc.CheckpointError, r"w3 of expert 3 .* is \(32, 128\)"),
        (lambda gate, up, down: [gate, up, down.dequantize()], nc.UnsupportedError, "need all or none"),
        (lambda gate, up, down: [gate, up, operand("mxfp4", *down.shape)], nc.UnsupportedError, "differ in format"),
    ],
)
def test_experts_that_do_not_fit_are_refused(last, error, message):
    *others, expert = expert_matrices("nvfp4")
    with pytest.raises(error, match=message):
        Experts().load([*others, last(*expert)])


def test_a_share_that_cuts_a_block_is_refused():
    class Narrow(Experts):
        def __init__(self):
            super().__init__(0, 2)
            self.quant_method.create_weights(self, EXPERTS, HIDDEN, 48, torch.bfloat16)

    expert = [operand("mxfp4", 96, HIDDEN)] * 2 + [operand("mxfp4", HIDDEN, 96)]
    with pytest.raises(nc.UnsupportedError, match=r"48 of its 96 columns.*blocks of 32.*expert parallelism"):
        Narrow().load([expert] * EXPERTS)


def test_they_compile_whole_for_any_number_of_tokens(fresh_dynamo):
    layer = Experts(own=[0, 3]).load(expert_matrices("nvfp4"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_equal(compiled(X, *ROUTING), layer(X, *ROUTING))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equal(compiled(randn(5, HIDDEN), *routing(5)), layer(randn(5, HIDDEN), *routing(5)))


def test_a_long_batch_is_never_copied_in_float32():
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (HIDDEN,):
                self.bytes = max(self.bytes, result.nbytes)
            return result

    experts, x, (weights, ids) = expert_matrices("nvfp4"), randn(1100, HIDDEN), routing(1100)
    layer = Experts().load(experts)
    with Largest() as largest:
        output = layer(x, weights, ids)
    assert largest.bytes == ids.numel() * HIDDEN * 2
    assert_near(output, exact_experts(x, weights, ids, experts))


def test_no_tokens():
    assert Experts().load(expert_matrices("nvfp4"))(X[:0], *routing(0)).shape == (0, HIDDEN)


def test_the_packed_stacks_are_parameters_and_the_placeholders_cannot_be_read():
    layer = Experts().load(expert_matrices("nvfp4"))
    stored = {tensor.data_ptr() for stack in layer.quant_method.weights for tensor in stack.tensors[:3]}
    assert {parameter.data_ptr() for parameter in layer.parameters() if parameter.numel()} == stored
    with pytest.raises(nc.UnsupportedError, match="reads the weight of the experts itself"):
        layer.w13_weight.transpose(1, 2)
