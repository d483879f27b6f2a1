import pytest
import torch
from helpers import ALL_FORMATS, assert_close, assert_equal, exact_linear, exact_values, operand, randn
from torch import nn
from vllm_helpers import Linear, matrices, with_inputs

import narrowcast as nc
from narrowcast.checkpoints.contents import Recipe
from narrowcast.integrations.vllm.weights import Options
from narrowcast.models.weights import Rounding, quantized_weights

QKV = [256, 64, 64]
X = randn(5, 128)


def values_in(layer):
    return torch.cat([exact_values(each.weight) for each in layer.quant_method.weights])


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_joined_shares_keep_every_value(format, ranks):
    weights = matrices(format, QKV)
    for rank in range(ranks):
        layer = Linear(QKV, 128, "rows", rank, ranks).load(weights)
        assert len(layer.quant_method.weights) == 1
        assert_equal(values_in(layer), torch.cat([exact_values(weight).chunk(ranks)[rank] for weight in weights]))


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_shares_of_columns_keep_every_value(format):
    weight = operand(format, 48, 256)
    shares = [values_in(Linear([48], 256, "columns", rank, 2).load([weight])) for rank in range(2)]
    assert_equal(torch.cat(shares, 1), exact_values(weight))


def test_different_global_scales_are_kept(device):
    weights = [nc.quantize(randn(size, 128) * 30**index, "nvfp4") for index, size in enumerate(QKV)]
    bias = randn(sum(QKV))
    outputs = Linear(QKV, 128, device=device).load(weights)(X.to(device), bias.to(device)).cpu().split(QKV, -1)
    for output, weight, own_bias in zip(outputs, weights, bias.split(QKV), strict=True):
        assert_close(output, exact_linear(X, weight, own_bias))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("format", "columns", "block"), [("nvfp4", 48, 16), ("fp8_e4m3:128x128", 384, 128)])
def test_every_rank_refuses_a_share_that_cuts_a_block(format, columns, block, rank):
    with pytest.raises(nc.UnsupportedError, match=f"the layer cannot be split 2 ways.*blocks of {block}"):
        Linear([32], columns, "columns", rank, 2).load([operand(format, 32, columns)])


def test_rows_may_be_replicated_reordered_or_already_joined():
    class Reordering(Linear):
        def weight_loader(self, param, weight, part):
            param.data.copy_(torch.cat([weight[40:], weight[:8], weight[:8]]))

    weight = operand("nvfp4", 48, 128)
    expected = exact_values(weight)
    assert_equal(values_in(Reordering([24], 128).load([weight])), torch.cat([expected[40:], *[expected[:8]] * 2]))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_e4m3:tensor", "fp8_e4m3:128x128"])
def test_dense_weights_are_rounded_as_load_does_on_any_rank(format):
    dense = dict(zip(["q_proj", "k_proj", "v_proj"], matrices("bf16", QKV), strict=True))
    expected = dict(quantized_weights(dict.fromkeys(dense, Rounding(format, -1)), dense.__getitem__))
    layer = Linear(QKV, 128, "rows", 1, 2, format).load(dense.values())
    assert_equal(values_in(layer), torch.cat([exact_values(weight).chunk(2)[1] for weight in expected.values()]))


def test_parts_may_differ_in_format_or_be_unquantized():
    weights, bias = [operand(each, 32, 128) for each in ("mxfp4", "fp8_e4m3:row", "bf16")], randn(96)
    expected = torch.cat([exact_linear(X, weight) for weight in weights], -1) + bias
    assert_close(Linear([32] * 3, 128).load(weights)(X, bias), expected)


@pytest.mark.parametrize(("scales", "count"), [([0.02] * 3, 1), ([0.02, 0.02, 0.05], 2), ([0.0] * 3, 1)])
def test_each_part_quantizes_its_input_as_calibrated(scales, count):
    format = "fp8_e4m3:tensor"
    weights = with_inputs(matrices(format, QKV), [Recipe(format, torch.tensor(scale)) for scale in scales])
    layer = Linear(QKV, 128, activations="checkpoint").load(weights)
    assert len(layer.quant_method.weights) == count
    expected = [exact_linear(nc.quantize(X, format, scale=s or None), w) for s, w in zip(scales, weights, strict=True)]
    assert_close(layer(X), torch.cat(expected, -1))
    weights_only = Linear(QKV, 128, activations=None).load(weights)
    assert_close(weights_only(X), torch.cat([exact_linear(X, weight) for weight in weights], -1))


def test_input_factors_follow_their_columns():
    factors = randn(128).exp()
    weights = with_inputs(matrices("nvfp4", [48]), [None], [factors])
    layer = Linear([48], 128, "columns", 1, 2).load(weights)
    assert_close(layer(X[:, 64:]), exact_linear((X * factors)[:, 64:], weights[0][:, 64:]))


@pytest.mark.parametrize("rows", [40, 0])
def test_a_tied_head_is_packed_from_the_embedding_and_padded(rows):
    class Head(Linear):
        num_org_embeddings_per_partition = rows

        def weight_loader(self, param, weight):
            param.data[:rows].copy_(weight[:rows])

    table, head, embedding = randn(40, 128), Head([64], 128, format="mxfp8"), nn.Embedding(40, 128)
    embedding.weight_loader = lambda param, weight: param.data.copy_(weight)
    head.quant_method.tie_weights(head, embedding)
    embedding.weight.weight_loader(embedding.weight, table)
    head.quant_method.process_weights_after_loading(head)
    assert_equal(embedding.weight.data, table.float())
    assert_equal(values_in(head)[:rows], exact_values(nc.quantize(table, "mxfp8"))[:rows])
    assert_equal(values_in(head)[rows:], torch.zeros(64 - rows, 128, dtype=torch.float64))


@pytest.mark.parametrize(
    ("sizes", "columns", "message"),
    [
        ([], 128, "needs 384 rows, but the checkpoint gave it 0"),
        (QKV[:2], 128, "needs 384 rows, but the checkpoint gave it 320"),
        ([256, 64, 32], 128, r"shape \(32, 128\) does not fit the layer"),
        (QKV, 256, "has 128 inputs"),
    ],
)
def test_absent_and_misshapen_weights_are_refused(sizes, columns, message):
    with pytest.raises(nc.CheckpointError, match=message):
        Linear(QKV, 128).load(matrices("nvfp4", sizes, columns))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_e4m3:tensor", "fp8_e4m3:128x128"])
def test_a_reload_keeps_the_memory(format, device):
    """The old parts share their scales, and the new ones do not."""
    layer = Linear(QKV, 128, device=device).load(operand(format, 384, 128).split(QKV))
    before = [tensor.data_ptr() for tensor in layer.quant_method.weights[0].tensors]
    new = [weight.split(QKV)[index] for index, weight in enumerate(matrices(format, [384] * 3, seed=1))]
    layer.load(new)
    assert [tensor.data_ptr() for tensor in layer.quant_method.weights[0].tensors] == before
    assert_close(layer(X.to(device)).cpu(), torch.cat([exact_linear(X, weight) for weight in new], -1))


def test_a_reload_in_another_format_changes_nothing():
    layer = Linear(QKV, 128).load(matrices("nvfp4", QKV))
    before = layer(X)
    with pytest.raises(nc.UnsupportedError, match=r"cannot reload the layer in place.*nvfp4.*mxfp4"):
        layer.load(matrices("mxfp4", QKV))
    assert_equal(layer(X), before)


def test_a_compiled_graph_takes_plain_tensors_only(fresh_dynamo):
    inputs = []
    layer = Linear(QKV, 128).load(matrices("nvfp4", QKV))
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, given: inputs.extend(given) or graph)
    for seed in range(4):  # the later calls are replays
        assert_equal(compiled(x := randn(*X.shape, seed=seed)), layer(x))
    assert len(inputs) == 4
    assert not any(isinstance(each, nc.QTensor) for each in inputs)


@pytest.mark.parametrize("decodes", [False, True])
@pytest.mark.parametrize(("format", "top"), [("fp8_e4m3:tensor", 448), ("nvfp4", 448 * 6)])
@pytest.mark.parametrize("largest_input", [0.25, 3.3])
def test_the_identity_reads_the_weight_back_whatever_the_inputs_scale(format, top, largest_input, decodes, device):
    """That is how latent attention gets the matrices that it decodes with."""
    factors = 2.0 ** randn(128).round()
    (weight,) = with_inputs(matrices(format, [48]), [Recipe(format, torch.tensor(largest_input / top))], [factors])
    layer = Linear([48], 128, device=device, activations="checkpoint", decodes=decodes).load([weight])
    identity = torch.eye(128, dtype=torch.bfloat16, device=device)
    assert_equal(layer(identity).T.cpu(), weight.dequantize() * factors)


def test_a_square_batch_is_no_identity():
    format, x = "fp8_e4m3:tensor", randn(128, 128).fill_diagonal_(1)
    (weight,) = with_inputs(matrices(format, [48]), [Recipe(format, torch.tensor(0.02))])
    layer = Linear([48], 128, activations="checkpoint").load([weight])
    assert_close(layer(x), exact_linear(nc.quantize(x, format, scale=0.02), weight))


def test_a_decoded_layer_shows_its_values_and_reloads_in_place():
    layer = Linear(QKV, 128, "rows", 1, 2, decodes=True).load(matrices("nvfp4", QKV))
    address, weights = layer.weight.data_ptr(), matrices("nvfp4", QKV, seed=1)
    layer.load(weights)
    assert layer.weight.data_ptr() == address
    assert_equal(layer.weight.data, torch.cat([weight.dequantize().chunk(2)[1] for weight in weights]))
    assert_close(layer(X), exact_linear(X, layer.weight.data))


@pytest.mark.parametrize(
    "read",
    [
        lambda weight: torch.cat([X, weight]),
        lambda weight: weight[64:],
        lambda weight: weight.data[64:],
        lambda weight: weight.detach().view(2, -1),
        lambda weight: weight.T,
        lambda weight: X @ weight,
        lambda weight: nn.functional.linear(X, weight=weight),
        lambda weight: weight.data_ptr(),
        lambda weight: torch.ops.narrowcast_vllm.product(X, weight),
    ],
)
def test_reading_a_packed_weight_is_refused_by_name(read):
    layer = Linear(QKV, 128).load(matrices("nvfp4", QKV))
    with pytest.raises(nc.UnsupportedError, match=r'reads the weight of the layer itself.*"decode"'):
        read(layer.weight)


def test_a_models_own_loader_may_place_the_rows():
    def last_rows_first(param, weight, part):
        param.data[:8].copy_(weight[40:])
        param.data[8:].copy_(weight[:16])

    layer, weight = Linear([24], 128), operand("nvfp4", 48, 128)
    layer.weight.weight_loader = last_rows_first
    with pytest.raises(nc.UnsupportedError, match="the layer"):
        layer.load([weight])
    layer.quant_method.adopt_loader(layer)
    assert_equal(values_in(layer.load([weight])), exact_values(weight)[[*range(40, 48), *range(16)]])


def test_the_parameters_hold_all_that_a_deep_sleep_should_free():
    """It discards their memory, and a reload brings the values back."""
    format = "fp8_e4m3:tensor"
    weights = with_inputs(matrices("nvfp4", QKV), [Recipe(format, torch.tensor(0.02))] * 3, [randn(128)] * 3)
    layer = Linear(QKV, 128, activations="checkpoint").load(weights)
    before = layer(X)
    for parameter in layer.parameters():
        parameter.data.zero_()
    assert not any(tensor.any() for weight in layer.quant_method.weights for tensor in weight.tensors)
    assert_equal(layer.load(weights)(X), before)


def test_inputs_are_clamped_to_the_checkpoints_bound():
    format = "fp8_e4m3:row"
    (weight,) = with_inputs(matrices(format, [48]), [Recipe(format, None, 0.5)])
    rounded = nc.quantize(X.clamp(-0.5, 0.5), format)
    assert_close(Linear([48], 128, activations="checkpoint").load([weight])(X), exact_linear(rounded, weight))
    assert_close(Linear([48], 128, activations=None).load([weight])(X), exact_linear(X, weight))


def test_compute_reaches_the_product():
    weight, x = operand("nvfp4", 48, 128), randn(130, 128)
    layer = Linear([48], 128).load([weight])
    exact, layer.quant_method.options = layer(x), Options(compute="int8")
    assert_equal(layer(x), nc.linear(x, weight, compute="int8"))
    assert not torch.equal(layer(x), exact)
