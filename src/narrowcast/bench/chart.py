"""Draw our speed over the peers: a row for each case, a column for each M."""

import io
import math
from pathlib import Path
from typing import TYPE_CHECKING

from narrowcast import extras
from narrowcast.bench.cell import Cell, at_m, by_case, mean_speedup, peers_of, speedups, values_of_m
from narrowcast.bench.report import Report, write_whole
from narrowcast.errors import ArgumentError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_KINDS = ("svg", "png")
_INK, _FAINT = "#1f2328", "#59636e"
_LOSS, _EVEN, _WIN = "#f0954a", "#f3f3f1", "#5ea6dd"  # orange and blue survive colour blindness
_FULL_COLOUR_AT = 1.5  # times as fast, or as slow
# In inches, which are also the units of the axes.
_TITLES, _COLUMN, _PEERS, _ROW, _HEAD, _FOOT, _MARGIN, _GAP = 2.0, 0.82, 1.9, 0.36, 0.85, 0.4, 0.15, 0.03
_LEAST_WIDTH = 7.6  # of the footnote


def check_destination(path: Path) -> None:
    """Raise now what would otherwise be raised after the run."""
    if _kind(path) not in _KINDS:
        raise ArgumentError(f"a chart's name must end in .svg or .png, not {path.name!r}")
    extras.require("matplotlib", "matplotlib")


def draw(report: Report, path: Path) -> None:
    check_destination(path)
    import matplotlib

    cells = [cell for cell in report.cells if cell.speedup() is not None]
    if not cells:
        raise ArgumentError("there is nothing to draw: no cell was timed beside a peer")
    image = io.BytesIO()
    # Text stays text and nothing varies between runs, so the file is small and compares well.
    fonts = ["DejaVu Sans", "Verdana", "sans-serif"]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "narrowcast", "font.sans-serif": fonts}):
        _figure(cells, report.environment).savefig(image, format=_kind(path), dpi=150, metadata={"Date": None})
    write_whole(path, image.getvalue())


def _kind(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def _figure(cells: list[Cell], environment: dict[str, str]) -> "Figure":
    from matplotlib.figure import Figure

    groups, columns = by_case(cells), values_of_m(cells)
    lefts = [_TITLES + _MARGIN + index * _COLUMN for index in range(len(columns) + 1)]
    width, height = max(lefts[-1] + _PEERS, _LEAST_WIDTH), _HEAD + len(groups) * _ROW + _FOOT
    figure = Figure((width, height), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()

    versions = [f"{name} {environment[name]}" for name in ("torch", "triton", "humming-kernels") if name in environment]
    _write(axes, _MARGIN, 0.22, "narrowcast's speed over its peers", 12, weight="bold")
    _write(axes, _MARGIN, 0.45, ", ".join([environment.get("device", "unknown device"), *versions]), 8, _FAINT)
    for left, m in zip(lefts, columns, strict=False):
        _write(axes, left + _COLUMN / 2, _HEAD - 0.12, f"M = {m}", 8.5, ha="center")
    for row, group in enumerate(groups.values()):
        top = _HEAD + row * _ROW
        _write(axes, _MARGIN, top + _ROW / 2, group[0].title, 9)
        _write(axes, lefts[-1] + 0.08, top + _ROW / 2, _over(peers_of(group)), 8, _FAINT)
        for left, m in zip(lefts, columns, strict=False):
            _tile(axes, left, top, at_m(group, m))
    footnote = "The peer's time over ours: geometric mean of the shapes, and their range. Orange is a loss."
    _write(axes, _MARGIN, height - _FOOT / 2, f"{footnote} For experts, M counts tokens.", 7.5, _FAINT)
    return figure


def _over(peers: list[str]) -> str:
    return f"over {peers[0]}" if len(peers) == 1 else f"over the faster of\n{' and '.join(peers)}"


def _tile(axes: "Axes", left: float, top: float, cells: list[Cell]) -> None:
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.patches import Rectangle

    mean, ratios = mean_speedup(cells), speedups(cells)
    if mean is None:
        return
    shades = LinearSegmentedColormap.from_list("speedup", [_LOSS, _EVEN, _WIN])
    colour = shades(0.5 + math.log(mean, _FULL_COLOUR_AT) / 2)
    corner, centre = (left + _GAP / 2, top + _GAP / 2), left + _COLUMN / 2
    axes.add_patch(Rectangle(corner, _COLUMN - _GAP, _ROW - _GAP, facecolor=colour, clip_on=False))
    _write(axes, centre, top + _ROW * (0.38 if len(ratios) > 1 else 0.53), f"{mean:.2f}", 9, ha="center", weight="bold")
    if len(ratios) > 1:
        _write(axes, centre, top + _ROW * 0.76, f"{min(ratios):.2f} to {max(ratios):.2f}", 6.5, ha="center")


def _write(axes: "Axes", x: float, y: float, text: str, size: float, colour: str = _INK, **style: str) -> None:
    axes.text(x, y, text, None, size=size, color=colour, va="center", parse_math=False, **style)
