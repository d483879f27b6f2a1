"""Canonical codes, with one-byte block scales in the 128x4 order."""

from narrowcast.formats.layouts.layout import Layout
from narrowcast.formats.parts import CANONICAL, SWIZZLED, Parts
from narrowcast.formats.swizzle import swizzle_scales, unswizzle_scales


def _holds(parts: Parts) -> bool:
    return parts.format.scale_type != "float32" and len(parts.shape) > 1


def _pack(parts: Parts) -> Parts:
    return parts._replace(scales=swizzle_scales(parts.scales), layout=SWIZZLED)


def _unpack(parts: Parts) -> Parts:
    rows, cols = parts.format.scales_shape(parts.shape)[-2:]
    return parts._replace(scales=unswizzle_scales(parts.scales, rows, cols), layout=CANONICAL)


LAYOUT = Layout(SWIZZLED, _holds, _pack, _unpack)
