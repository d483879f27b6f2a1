"""Which kernel serves plain inputs where none is tuned for many rows, and the slabs' values."""

import itertools
from unittest import mock

import pytest
import torch
from helpers import assert_linear_close, assert_same_parts, linear_call, needs_hopper, operand, randn

import narrowcast as nc
from narrowcast.formats.layouts import LAYOUTS
from narrowcast.formats.layouts.word_order import WORD_ORDER
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.common import slabs
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.portable.entries import CANONICAL_SLABS, FRAGMENT_SLABS
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.selection import first_fitting, usable_entries
from narrowcast.targets import TARGETS, target_of
from narrowcast.tensor import stored_parts


@pytest.mark.parametrize(
    ("chips", "rows", "options", "name"),
    [
        ("sm_100 sm_103 sm_110", 1, {}, "mma_fp4"),
        ("sm_100 sm_103 sm_110", 4096, {"experts": 8}, "mma_fp4"),
        ("sm_100 sm_103 sm_110 gfx90a gfx942 gfx950 gfx1100 gfx1201", 4096, {}, "widened_mm"),
        ("sm_100 sm_103 sm_110", 256, {}, "mma_fp4"),
        ("sm_100 sm_103 sm_110", 257, {}, "widened_mm"),
        ("gfx942 gfx1100", 128, {}, "widened_dot"),
        ("gfx942 gfx1100", 129, {}, "widened_mm"),
        ("gfx942", 4096, {"out_dtype": torch.float32}, "widened_dot"),
        ("gfx942", 4096, {"batch_invariant": True}, "widened_dot"),
        ("gfx942", 4096, {"n": 333}, "widened_dot"),
        ("sm_100", 4096, {"k": 1001}, "mma_fp4"),
        ("sm_80 sm_120", 4096, {}, "mma_fp4"),
    ],
)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_kernel_for_fp4_weights(chips, rows, options, name, format):
    variant = LinearVariant("linear", ("bf16", format), **options)
    for chip in chips.split():
        entries = usable_entries("linear", variant.formats, TARGETS[chip], {TRITON: (3, 7)})
        assert first_fitting(entries, variant, rows).name == name


@pytest.mark.parametrize(
    ("chips", "formats", "layout"),
    [
        ("gfx90a gfx942 gfx1100 gfx1201", "nvfp4 mxfp4", WORD_ORDER),
        ("gfx90a gfx1100 gfx1201", "fp8_e4m3:row mxfp8", WORD_ORDER),
        ("gfx942", "fp8_e4m3:row", CANONICAL),
        ("gfx950", "nvfp4 mxfp4 fp8_e4m3:row", CANONICAL),
    ],
)
def test_a_weight_that_is_prepared_for_amd_keeps_its_values(chips, formats, layout):
    for chip, format in itertools.product(chips.split(), formats.split()):
        x, w = randn(3, 64), operand(format, 5, 64).to(torch.bfloat16)
        with mock.patch("narrowcast.ops.prepare.target_of", return_value=TARGETS[chip]):
            prepared = nc.prepare(w)
        assert stored_parts(prepared).layout == layout
        assert_same_parts(prepared, w)
        assert prepared.nbytes == w.nbytes
        assert_linear_close(nc.linear(x, prepared), x, w)


@needs_hopper
@pytest.mark.parametrize("entry", [FRAGMENT_SLABS, CANONICAL_SLABS], ids=lambda entry: entry.layout)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(("n", "k", "has_bias"), [(256, 512, False), (328, 1000, True)])
def test_slabs_give_the_product(entry, format, n, k, has_bias, monkeypatch):
    monkeypatch.setattr(slabs, "GPU_SLAB_BYTES", 1 << 18)
    x, w = randn(515, k, device="cuda"), operand(format, n, k, device="cuda", seed=1)
    bias = randn(n, device="cuda") if has_bias else None
    call = linear_call(x, w, bias, torch.bfloat16).reordered(LAYOUTS[entry.layout].pack)
    run_entry(entry, call, target_of(x.device))
    assert_linear_close(call.out, x, w, bias)
