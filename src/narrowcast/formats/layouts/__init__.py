"""Move parts between the orders they can be stored in. Every move is lossless."""

from narrowcast.formats.layouts import fragments
from narrowcast.formats.parts import CANONICAL, SWIZZLED, Parts
from narrowcast.formats.swizzle import swizzle_scales, unswizzle_scales


def to_canonical(parts: Parts) -> Parts:
    if parts.layout == SWIZZLED:
        shape = parts.format.scales_shape(parts.shape)
        return parts._replace(scales=unswizzle_scales(parts.scales, *shape[-2:]), layout=CANONICAL)
    return parts if parts.layout == CANONICAL else fragments.to_canonical(parts)


def in_layout(parts: Parts, layout: str) -> Parts:
    """Reorder, unless that order cannot hold these values exactly: then they become canonical."""
    if parts.layout == layout:
        return parts
    parts = to_canonical(parts)
    if layout == SWIZZLED:
        return parts._replace(scales=swizzle_scales(parts.scales), layout=SWIZZLED)
    is_exact = layout in fragments.WOVEN and fragments.holds(parts, layout)
    return fragments.from_canonical(parts, layout) if is_exact else parts
