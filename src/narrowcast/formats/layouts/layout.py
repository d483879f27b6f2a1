"""What a layout is."""

from collections.abc import Callable
from typing import NamedTuple

from narrowcast.formats.parts import Parts


class Layout(NamedTuple):
    """An order in which a tensor's codes and scales can be stored. Parts and entries refer to it by name."""

    name: str
    holds: Callable[[Parts], bool]  # whether it keeps these canonical parts exactly; it may wait for the device
    pack: Callable[[Parts], Parts]  # from canonical parts that it holds, or from meta ones
    unpack: Callable[[Parts], Parts]  # back to the same bytes
