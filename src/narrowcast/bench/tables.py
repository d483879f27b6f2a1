"""Results for the terminal."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.table import Table

from narrowcast.bench.casts import COMPILED, CastCell
from narrowcast.bench.cell import OURS, Cell, at_m, by_case, mean_speedup, peers_of, rivals_of, values_of_m
from narrowcast.bench.limits import Limits


def cell_line(cell: Cell) -> str:
    times = ", ".join(f"{name} {time:.1f}" for name, time in cell.microseconds.items())
    share = f", {_share(cell)}" if cell.limit else ""
    return f"{cell.label}: {times} us; ratio {_ratio(cell)}{share}"


def cast_line(cell: CastCell) -> str:
    return f"{cell.case} {cell.rows}x{cell.cols}: {cell.microseconds[OURS]:.1f} us, {cell.share_of_copy:.0%} of a copy"


def limits_line(limits: Limits) -> str:
    rates = ", ".join(f"{name} {rate:.4g} TFLOP/s" for name, rate in limits.teraflops.items())
    return f"limits: memory {limits.terabytes_a_second:.3g} TB/s, {rates}"


def matmul_tables(cells: list[Cell]) -> Iterator[Table]:
    for group in by_case(cells).values():
        names = [OURS, *rivals_of(group)]
        rows = (
            [
                cell.shape,
                str(cell.m),
                *(_figure(cell.microseconds.get(name), ".1f") for name in names),
                _ratio(cell),
                _share(cell),
                _figure(cell.errors.get(OURS), ".2g"),
            ]
            for cell in group
        )
        heads = ["shape", "M", *names, "ratio", "limit", "error"]
        yield _table(f"{group[0].title}: microseconds a call", heads, rows)
    counts = values_of_m(cells)
    heads = ["case", "over", *(f"M={m}" for m in counts), "all"]
    yield _table("Their time over ours (geometric mean)", heads, _mean_rows(cells, counts))
    losses = [[cell.case, cell.shape, str(cell.m), _ratio(cell)] for cell in cells if cell.loses]
    if losses:
        yield _table("Where we lose", ["case", "shape", "M", "ratio"], losses)


def cast_table(cells: list[CastCell]) -> Table:
    rows = (
        [
            cell.case,
            f"{cell.rows}x{cell.cols}",
            *(f"{cell.microseconds[name]:.1f}" for name in (OURS, COMPILED)),
            f"{cell.share_of_copy:.0%}",
        ]
        for cell in cells
    )
    return _table("Microseconds a call", ["cast", "shape", OURS, COMPILED, "of copy"], rows)


def _mean_rows(cells: list[Cell], counts: list[int]) -> Iterator[list[str]]:
    for case, group in by_case(cells).items():
        for over in [*rivals_of(group), *([None] if len(peers_of(group)) > 1 else [])]:
            means = (mean_speedup(each, over) for each in [*(at_m(group, m) for m in counts), group])
            yield [case, over or "the faster", *(_figure(mean, ".2f") for mean in means)]


def _table(title: str, heads: list[str], rows: Iterable[list[str]]) -> Table:
    table = Table(*heads, title=title, box=box.SIMPLE, min_width=len(title), padding=0)
    for row in rows:
        table.add_row(*row)
    table.columns[0].no_wrap = True
    for column in table.columns[1:]:
        column.justify, column.overflow = "right", "fold"  # a narrow terminal must not cut digits off
    return table


def _ratio(cell: Cell) -> str:
    return "WRONG" if cell.wrong else _figure(cell.speedup(), ".2f")


def _share(cell: Cell) -> str:
    return f"{cell.share_of_limit:.0%} {cell.limit}" if cell.limit else "-"


def _figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
