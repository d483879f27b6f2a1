"""Move parts between the orders they can be stored in. Every move is lossless."""

from narrowcast.formats.layouts import fragments, swizzled, word_order
from narrowcast.formats.layouts.layout import Layout
from narrowcast.formats.parts import CANONICAL, Parts

LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout(CANONICAL, holds=lambda parts: True, pack=lambda parts: parts, unpack=lambda parts: parts),
        swizzled.LAYOUT,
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
