"""The answers of `supports` as a table, for the command line and the docs.

python -m narrowcast.proof.support_table docs/support.md    # rewrites the part between the markers
"""

import re
import sys
from pathlib import Path

from narrowcast.kernels.contract.entry import dotted
from narrowcast.kernels.triton_backend import TRITON, TRITON_VERSIONS
from narrowcast.ops.supports import Support, answer, resolve_formats
from narrowcast.targets import TARGETS, Target

# Heading, then a request that stands for its kind.
COLUMNS = {
    "16-bit x any": ("linear", "bf16", "nvfp4"),
    "FP8": ("linear", "fp8_e4m3", "fp8_e4m3"),
    "FP8 mixed": ("linear", "fp8_e4m3", "fp8_e5m2"),
    "FNUZ": ("linear", "fp8_e4m3fnuz", "fp8_e4m3fnuz"),
    "FNUZ mixed": ("linear", "fp8_e4m3fnuz", "fp8_e5m2fnuz"),
    "MXFP8": ("linear", "mxfp8", "mxfp8"),
    "MXFP6": ("linear", "mxfp6_e2m3", "mxfp6_e2m3"),
    "MXFP4": ("linear", "mxfp4", "mxfp4"),
    "MXFP8 x 4": ("linear", "mxfp8", "mxfp4"),
    "NVFP4": ("linear", "nvfp4", "nvfp4"),
    "to FP8": ("quantize", "bf16", "fp8_e4m3"),
    "to FNUZ": ("quantize", "bf16", "fp8_e4m3fnuz"),
    "to FP4": ("quantize", "bf16", "nvfp4"),
}
# The other ops. They follow from the columns, so only the view of one chip lists them.
MORE_REQUESTS = (
    ("grouped_linear", "bf16", "nvfp4"),
    ("grouped_linear", "fp8_e4m3:row", "mxfp4"),
    ("quantize_both", "bf16", "mxfp8"),
    ("silu_mul_quantize", "bf16", "nvfp4"),
    ("rms_norm_quantize", "bf16", "fp8_e4m3:row"),
    ("dequantize", "fp8_e4m3", "bf16"),
    ("dequantize", "nvfp4", "bf16"),
    ("attention", "bf16", "fp8_e4m3:row"),
)
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.S)


def markdown() -> str:
    rows = [["Target", *COLUMNS, "Evidence"], ["---"] * (len(COLUMNS) + 2)]
    for name, target in TARGETS.items():
        rows.append([name, *(_cell(request, target) for request in COLUMNS.values()), _evidence(target)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _answers(request: tuple[str, ...], target: Target) -> list[Support]:
    """With each Triton, oldest first."""
    formats = resolve_formats(request[0], request[1:])
    return [answer(request[0], formats, target, {TRITON: version}) for version in TRITON_VERSIONS]


def _cell(request: tuple[str, ...], target: Target) -> str:
    """The level with the newest Triton, and the version it starts from if that is not the oldest."""
    levels = [each.level for each in _answers(request, target)]
    since = levels.index(levels[-1])
    return levels[-1][0].upper() + (f" {dotted(TRITON_VERSIONS[since])}" if since else "")


def _evidence(target: Target) -> str:
    found = [each.evidence for each in _answers(("linear", "nvfp4"), target)]
    for word in ("run", "interpreted"):
        versions = [dotted(version) for version, each in zip(TRITON_VERSIONS, found, strict=True) if each == word]
        if versions and target.is_gpu:
            return f"{word} with {', '.join(versions)}"
    return found[-1] or "none"


def refreshed(page: str) -> str:
    return _GENERATED.sub(lambda _: markdown(), page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text()))
