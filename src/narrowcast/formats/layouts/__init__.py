"""Move parts between the orders they can be stored in. Every move is lossless."""

from narrowcast.formats.layouts import fragments, word_order
from narrowcast.formats.parts import CANONICAL, SWIZZLED, Layout, Parts
from narrowcast.formats.swizzle import swizzle_scales, unswizzle_scales


def _can_swizzle(parts: Parts) -> bool:
    return parts.format.scale_type != "float32" and len(parts.shape) > 1


def _swizzled(parts: Parts) -> Parts:
    return parts._replace(scales=swizzle_scales(parts.scales), layout=SWIZZLED)


def _unswizzled(parts: Parts) -> Parts:
    rows, cols = parts.format.scales_shape(parts.shape)[-2:]
    return parts._replace(scales=unswizzle_scales(parts.scales, rows, cols), layout=CANONICAL)


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout(CANONICAL, holds=lambda parts: True, pack=lambda parts: parts, unpack=lambda parts: parts),
        Layout(SWIZZLED, _can_swizzle, _swizzled, _unswizzled),
        word_order.LAYOUT,
        *fragments.LAYOUTS,
    )
}


def to_canonical(parts: Parts) -> Parts:
    return LAYOUTS[parts.layout].unpack(parts)


def in_layout(parts: Parts, name: str) -> Parts:
    """Reorder, unless that order cannot hold these values exactly: then they become canonical."""
    if parts.layout == name:
        return parts
    parts, layout = to_canonical(parts), LAYOUTS[name]
    return layout.pack(parts) if layout.holds(parts) else parts
