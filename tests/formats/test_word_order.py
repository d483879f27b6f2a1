"""The layout for AMD's chips: what it holds, and that it loses nothing."""

import pytest
import torch
from helpers import assert_equal, operand

import narrowcast as nc
from narrowcast.formats import windows
from narrowcast.formats.layouts import in_layout, to_canonical
from narrowcast.formats.layouts.word_order import E4M3_FORMATS, FP4_FORMATS, WORD_ORDER
from narrowcast.formats.parts import CANONICAL
from narrowcast.tensor import stored_parts


@pytest.mark.parametrize("format", FP4_FORMATS + E4M3_FORMATS)
def test_it_is_lossless_and_shares_no_memory(format, monkeypatch):
    monkeypatch.setattr(windows, "CPU_WINDOW", 500)
    parts = stored_parts(operand(format, 2, 9, 160))
    ordered = in_layout(parts, WORD_ORDER)
    assert ordered.layout == WORD_ORDER
    assert not torch.equal(ordered.codes, parts.codes)
    for before, during, after in zip(parts.tensors, ordered.tensors, to_canonical(ordered).tensors, strict=True):
        assert_equal(after, before)
        assert during.data_ptr() != before.data_ptr()


@pytest.mark.parametrize(
    ("format", "scale", "code", "layout"),
    [
        ("nvfp4", 0x7E, 0x10, WORD_ORDER),
        ("nvfp4", 0x00, 0x88, WORD_ORDER),
        ("nvfp4", 0x00, 0x10, CANONICAL),
        ("nvfp4", 0x7F, 0x00, CANONICAL),
        ("nvfp4", 0xB8, 0x10, CANONICAL),
        ("mxfp4", 0, 0x00, WORD_ORDER),
        ("mxfp4", 1, 0x01, CANONICAL),
        ("mxfp4", 253, 0x07, CANONICAL),
        ("mxfp4", 255, 0x00, CANONICAL),
        ("mxfp8", 255, 0xFE, WORD_ORDER),
        ("mxfp8", 127, 0xFF, CANONICAL),
    ],
)
def test_one_unusual_block_keeps_a_weight_canonical(format, scale, code, layout, monkeypatch):
    monkeypatch.setattr(windows, "CPU_WINDOW", 128)
    parts = stored_parts(operand(format, 3, 256))
    parts.codes[1, -32:], parts.codes[1, -1], parts.scales[1, -1] = 0, code, scale
    assert in_layout(parts, WORD_ORDER).layout == layout


@pytest.mark.parametrize(("format", "k"), [("nvfp4", 48), ("fp8_e4m3:row", 40), ("fp8_e5m2:row", 64), ("mxfp4", 0)])
def test_other_shapes_and_formats_stay_canonical(format, k):
    assert in_layout(stored_parts(nc.quantize(torch.ones(2, k), format)), WORD_ORDER).layout == CANONICAL
