"""Draw quality against size."""

import io
import itertools

from narrowcast.evaluation.comparison import Row

_INK, _FAINT = "#1f2328", "#59636e"
_MARKERS = "osD^vPX"  # seven, against matplotlib's ten colours, so that no two of seventy rows look alike


def chart(rows: list[Row], title: str, kind: str) -> bytes:
    """An "svg" or "png" of each row's KL, or without a reference its perplexity, with a standard error either side."""
    import matplotlib
    from matplotlib.figure import Figure

    has_kl = all(row.score.kl is not None for row in rows)
    figure = Figure((7.2, 4.2 + 0.2 * len(rows)), facecolor="white", layout="constrained")
    axes = figure.add_subplot()
    marks = []
    for row, marker in zip(rows, itertools.cycle(_MARKERS)):
        score, size = row.score, row.bytes / 1e6
        value, error = (score.kl, score.kl_error) if has_kl else (score.perplexity, score.perplexity_error)
        marks.append(axes.errorbar(size, value or 0.0, error, fmt=marker, capsize=3).lines[0])
    # Names beside the marks would cover each other: models of one format have the same size.
    legend = figure.legend(marks, [row.name for row in rows], loc="outside lower left", frameon=False, fontsize=9)
    for name in legend.get_texts():
        name.set(color=_INK, parse_math=False)
    axes.set_title(title, loc="left", size=11, color=_INK, parse_math=False)
    axes.set_xlabel("Weights, MB", color=_FAINT)
    axes.set_ylabel(
        "KL from the reference (lower is better)" if has_kl else "Perplexity (lower is better)", color=_FAINT
    )
    axes.margins(x=0.08, y=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e8eb")
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "narrowcast"}):
        figure.savefig(image, format=kind, dpi=150, metadata={"Date": None})
    return image.getvalue()
