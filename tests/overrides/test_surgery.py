import random

import pytest
import torch
from helpers import ALL_FORMATS, assert_close, assert_equal, assert_linear_close, assert_same_parts, randn
from test_tensor import in_fragment_order, reloaded

import narrowcast as nc
from narrowcast.formats.catalog import FORMATS

# One format of each kind of scale and each code width.
KINDS = [name for name in ALL_FORMATS if name.startswith("fp8_e4m3:")] + ["mxfp8", "mxfp6_e2m3", "mxfp4", "nvfp4"]


def values(q):
    return q.dequantize(torch.float32)


def assert_holds(q, expected):
    """Through a file too, since loading checks that the parts are well formed."""
    assert isinstance(q, nc.QTensor)
    assert_equal(values(q), expected)
    assert_equal(values(reloaded(q)), expected)


def several(format, shapes, dim=-1, device="cpu"):
    return [
        nc.quantize(randn(*shape, seed=seed, device=device) * 2.14**seed, format, dim)
        for seed, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_e4m3", "fp8_e5m2:128x128"])
def test_joined_rows_equal_the_separate_layers(format, device):
    weights, x = several(format, [(130, 160), (7, 160), (64, 160)], device=device), randn(5, 160, device=device)
    fused = torch.cat([nc.prepare(w) for w in weights])
    assert_holds(fused, torch.cat([values(w) for w in weights]))
    assert_linear_close(nc.linear(x, nc.prepare(fused)), x, fused)
    for piece, w in zip(nc.prepare(fused).split([130, 7, 64]), weights, strict=True):
        assert_holds(piece, values(w))
        assert_linear_close(nc.linear(x, piece), x, w)


def test_case_19_gate_and_up_keep_their_global_scales(device):
    gate, up = (nc.quantize(randn(48, 64, seed=i, device=device), "nvfp4", scale=g) for i, g in enumerate([1, 2.14]))
    fused, x = torch.cat([gate, up]), randn(3, 64, device=device)
    assert_equal(fused.codes, torch.cat([gate.codes, up.codes]))
    assert_equal(fused.global_scale, torch.tensor([1, 2.14]).repeat_interleave(48)[:, None])
    assert_equal(nc.linear(x, fused), torch.cat([nc.linear(x, gate), nc.linear(x, up)], -1))


def test_scales_are_repeated_only_where_needed():
    a, b = several("fp8_e4m3", [(4, 32), (4, 32)])
    assert (torch.cat([a, b]).format, torch.cat([a, b]).scales.shape) == ("fp8_e4m3:row", (8, 1))
    assert (torch.stack([a, b]).format, torch.stack([a, b]).scales.shape) == ("fp8_e4m3:tensor", (2,))
    assert_same_parts(torch.stack([a, b])[1], b)
    assert_same_parts(torch.cat(a.chunk(2)), a)
    assert torch.stack(several("nvfp4", [(4, 32)] * 3)).global_scale.shape == (3,)
    blocks = nc.quantize(randn(300, 256), "fp8_e4m3:128x128")
    assert_same_parts(torch.cat(blocks.split(128)), blocks)
    assert (blocks[128:200].format, blocks[100:200].format) == ("fp8_e4m3:128x128", "fp8_e4m3:1x128")


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("block_dim", [-1, -2])
def test_random_surgery_equals_the_same_on_the_values(format, block_dim):
    rng = random.Random(f"{format}{block_dim}")
    for _ in range(6):
        shape = (rng.choice([1, 5, 131]), rng.choice([3, 37, 130]))
        sources = several(format, [shape] * rng.randint(1, 3), block_dim)
        dim = rng.randrange(3)
        q, expected = torch.stack(sources, dim), torch.stack([values(w) for w in sources], dim)
        assert_holds(q, expected)
        while dims := [dim for dim in range(-q.ndim, 0) if dim != q.block_dim]:
            dim = rng.choice(dims)
            start = rng.randrange(q.shape[dim])
            index = (..., slice(start, None, rng.choice([1, 1, 2])), *[slice(None)] * (-1 - dim))
            q, expected = torch.cat([q[index], q], dim), torch.cat([expected[index], expected], dim)
            assert_holds(q, expected)
            at = rng.randrange(-q.shape[dim], q.shape[dim])
            q, expected = q.select(dim, at), expected.select(dim, at)
            assert_holds(q, expected)


@pytest.mark.parametrize("format", KINDS)
def test_cutting_and_joining_columns(format):
    q = nc.quantize(randn(2, 9, 301), format)
    sizes = [3, 6, 7, 16, 96, 128, 0, 45]
    pieces = q.split(sizes, -1)
    for piece, expected in zip(pieces, values(q).split(sizes, -1), strict=True):
        assert_holds(piece, expected)
    assert_same_parts(torch.cat(pieces, -1), q)
    w, x = q[1].narrow(1, 128, 171), randn(4, 171)
    assert_holds(w, values(q)[1, :, 128:299])
    assert_linear_close(nc.linear(x, w), x, w)
    if FORMATS[format].reach == "block":
        with pytest.raises(nc.UnsupportedError, match="start at a multiple of"):
            q[..., 5:200]
    else:
        assert_holds(q[..., 5:200:3], values(q)[..., 5:200:3])


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_fp8_of_different_reach_joins_exactly(dim):
    pieces = [nc.quantize(randn(2, 9, 128, seed=i), format) for i, format in enumerate(KINDS[:4])]
    for chosen in (pieces[:2], pieces, [pieces[0], nc.quantize(randn(2, 9, 128) * 3, KINDS[0])]):
        assert_holds(torch.cat(chosen, dim), torch.cat([values(q) for q in chosen], dim))


def test_any_stored_layout_can_be_cut():
    x = randn(70, 64)
    plain = nc.quantize(x, "nvfp4")
    for q in (in_fragment_order(plain), nc.quantize(x, "nvfp4", swizzle=True)):
        assert_same_parts(q[3:50], plain[3:50])
        assert_same_parts(torch.stack([q, plain]), torch.stack([plain, plain]))


def test_empty_pieces_iteration_and_inference_mode():
    q = torch.stack(several("nvfp4", [(4, 32)] * 3))
    assert q[2:1].shape == (0, 4, 32)
    assert_holds(torch.cat([q[:0], q, q[3:]]), values(q))
    with torch.inference_mode():
        assert_holds(torch.stack(list(q)), values(q))
        assert_holds(torch.cat(q.chunk(2, 1), 1).narrow(0, 1, 2), values(q)[1:])
    assert torch.cat([q.to("meta"), q.to("meta")], 1).dequantize().shape == (3, 8, 32)


def test_slices_are_views_that_never_spoil_their_source():
    q, other = several("nvfp4", [(8, 32), (2, 32)])
    assert q[2:4].codes.data_ptr() == q.codes[2].data_ptr()
    before = values(q)
    with pytest.raises(nc.UnsupportedError, match="clone"):
        q[2:4] = other
    assert_equal(values(q), before)
    assert_holds(q[2:4].clone().copy_(other), values(other))

    by_row = torch.cat([q, other])
    by_row[2:4] = other
    before[2:4] = values(other)
    assert_holds(by_row[:8], before)


def test_a_layer_holding_a_slice_can_load_other_weights():
    q, other = several("nvfp4", [(8, 32), (2, 32)])
    before, weight = values(q), torch.nn.Parameter(q[2:4], requires_grad=False)
    with pytest.warns(UserWarning, match="other storage"):
        weight.copy_(other)
    assert_holds(weight, values(other))
    assert_holds(q, before)


@pytest.mark.parametrize("format", KINDS)
def test_padding_and_copying_between_reaches(format):
    q = nc.quantize(randn(130, 37), format)
    padded = torch.nn.functional.pad(q, (0, 100, 0, 3))
    assert_holds(padded, torch.nn.functional.pad(values(q), (0, 100, 0, 3)))
    assert_same_parts(torch.empty_like(q).copy_(padded[:130, :37]), q)
    assert_holds(q.new_zeros(q.shape).copy_(q), values(q))
    with pytest.raises(nc.UnsupportedError, match="padded with zeros"):
        torch.nn.functional.pad(q, (1, 0))


def test_scales_that_differ_are_never_merged_by_a_copy():
    with pytest.raises(ValueError, match="cannot copy"):
        nc.quantize(randn(4, 32), "fp8_e4m3").copy_(nc.quantize(randn(4, 32), "fp8_e4m3:row"))


@pytest.mark.parametrize("format", ["fp8_e4m3:128x128", "mxfp4"])
def test_case_29_columns_split_inside_a_block_still_multiply(format):
    q, x = nc.quantize(randn(130, 402), format), randn(3, 134).float()
    for piece, expected in zip(q.chunk(3, 1), values(q).chunk(3, 1), strict=True):
        assert_equal(values(piece.clone().half()), expected)
        assert_close(torch.nn.functional.linear(x, piece), x.double() @ expected.double().T)
    for op in (lambda: piece.codes, lambda: nc.linear(x, piece), lambda: reloaded(piece)):
        with pytest.raises(nc.UnsupportedError, match="inside a block"):
            op()


def test_what_has_no_exact_result_is_an_error():
    a, b = several("nvfp4", [(4, 32), (4, 32)])
    for op, message in [
        (lambda: torch.cat([a, b], 1), "global scales are equal"),
        (lambda: torch.cat(several("mxfp4", [(4, 40), (4, 40)]), 1), "multiple of 32 columns"),
        (lambda: torch.cat([a, nc.quantize(randn(4, 32), "mxfp4")]), "nvfp4 and mxfp4"),
        (lambda: torch.cat([a, randn(4, 32)]), "plain tensor"),
        (lambda: torch.cat([a, b[:, :16]]), "must agree except in dim 0"),
        (lambda: torch.cat([a, nc.quantize(randn(4, 32), "nvfp4", 0)]), "block dimensions"),
        (lambda: torch.stack([a, b[:2]]), "one shape"),
        (lambda: a[:, 0], "cannot be dropped"),
        (lambda: a.split([1, 1]), "do not divide"),
    ]:
        with pytest.raises(nc.NarrowcastError, match=message):
            op()
    with pytest.raises(IndexError):
        a[4]


def test_surgery_compiles(fresh_dynamo):
    def f(x, experts, extra):
        return nc.linear(x, torch.cat([experts[1][2:], extra]))

    experts, x = torch.stack(several("nvfp4", [(8, 32)] * 2)), randn(3, 32)
    arguments = (x, experts, nc.quantize(randn(4, 32), "nvfp4"))
    assert_equal(torch.compile(f, fullgraph=True, backend="aot_eager")(*arguments), f(*arguments))
