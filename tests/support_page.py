"""python tests/support_page.py writes the parts of docs/support.md that follow from the table of kernels."""

import io
import re
import textwrap
from collections import defaultdict

from helpers import ROOT
from rich.console import Console

from narrowcast.cli.support import CHIPS, overview
from narrowcast.kernels.contract.entry import dotted
from narrowcast.kernels.runs import INTERPRETED, RUNS
from narrowcast.kernels.triton_backend import TRITON, TRITON_VERSIONS

PAGE = ROOT / "docs" / "support.md"
TRITONS = [dotted(version) for version in TRITON_VERSIONS]
WIDTH = 80


def table():
    Console(file=(text := io.StringIO()), width=WIDTH, color_system=None).print(overview(TRITONS))
    return "\n".join(["```text", *map(str.rstrip, text.getvalue().splitlines()), "```"])


def evidence():
    """A list of the GPUs whose kernels have been executed, and with which Tritons."""
    alike = defaultdict(list)
    for word, record in (("run", RUNS), ("interpreted", INTERPRETED)):
        for chip in CHIPS:
            if tritons := [dotted(each) for each in TRITON_VERSIONS if (chip, TRITON.name, each) in record]:
                alike[f"`{word}` with Triton {', '.join(tritons)}"].append(chip)
    lines = [f"- {facts}: {', '.join(chips)}" for facts, chips in alike.items()]
    return "\n".join(textwrap.fill(line, WIDTH, subsequent_indent="  ") for line in lines)


def refreshed():
    parts = {"generated": table(), "evidence": evidence()}
    between = re.compile(rf"(<!-- ({'|'.join(parts)}) -->\n).*?(<!-- end -->)", re.S)
    return between.sub(lambda found: f"{found[1]}{parts[found[2]]}\n{found[3]}", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(refreshed(), encoding="utf-8")
