"""Draw quality against size."""

import io

from narrowcast.evaluation.comparison import Row

_INK, _FAINT, _MARK = "#1f2328", "#59636e", "#2f7fc1"


def chart(rows: list[Row], title: str, kind: str) -> bytes:
    """An "svg" or "png" of each row's KL, or without a reference its perplexity, with a standard error either side."""
    import matplotlib
    from matplotlib.figure import Figure

    has_kl = all(row.score.kl is not None for row in rows)
    figure = Figure((7.2, 4.2), facecolor="white", layout="constrained")
    axes = figure.add_subplot()
    for row in rows:
        score, size = row.score, row.bytes / 1e6
        value, error = (score.kl, score.kl_error) if has_kl else (score.perplexity, score.perplexity_error)
        axes.errorbar(size, value or 0.0, error, fmt="o", color=_MARK, capsize=3)
        label = axes.annotate(row.name, (size, value or 0.0), (7, 3), textcoords="offset points", size=8, color=_INK)
        label.set_parse_math(False)
    axes.set_title(title, loc="left", size=11, color=_INK, parse_math=False)
    axes.set_xlabel("Weights, MB", color=_FAINT)
    axes.set_ylabel(
        "KL from the reference (lower is better)" if has_kl else "Perplexity (lower is better)", color=_FAINT
    )
    axes.margins(x=0.2, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e8eb")
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "narrowcast"}):
        figure.savefig(image, format=kind, dpi=150, metadata={"Date": None})
    return image.getvalue()
