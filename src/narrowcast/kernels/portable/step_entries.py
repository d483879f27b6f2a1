"""Attention, and the small kernels between the matmuls of a decoding step."""

from functools import partial

from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES
from narrowcast.kernels.contract.entry import Defect, Entry, Tile, any_formats
from narrowcast.kernels.contract.families import NO_SM_110
from narrowcast.kernels.contract.specs.attention import AttentionVariant
from narrowcast.kernels.contract.specs.write_cache import Stored, WriteVariant
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import Target, any_gpu, having
from narrowcast.targets.chips import Needs

_LARGEST_HEAD = 512
_LONGEST_ROW = 32768  # a thread block holds it in registers
_MOST_EXPERTS = 1024


def _reads_packed(queries: str, cache: str) -> bool:
    """Plain, NVFP4, or FP8 with a scale a tensor or a token."""
    return cache in PLAIN_DTYPES or FORMATS[cache].has_row_scale


def _fits_caches(variant: AttentionVariant | WriteVariant) -> bool:
    """Codes are read in words of 16 bits."""
    return all(
        _reads_packed("", kind.format) and kind.size <= _LARGEST_HEAD and _bits(kind) * kind.size % 16 == 0
        for kind in (variant.keys, variant.values)
    )


def _bits(kind: Stored) -> int:
    return FORMATS[kind.format].element.bits if kind.format in FORMATS else 8 * PLAIN_DTYPES[kind.format].itemsize


def _fitted(tile: Tile, variant: AttentionVariant, target: Target) -> Tile:
    """The listed tiles are for heads of up to 128 values, and for one token, of a byte each."""
    larger = 1 << (max(variant.keys.size, variant.values.size) - 1 >> 7).bit_length()
    if variant.formats[0] == "fp32":  # without matrix units, every product is an instruction of its own
        return tile._replace(m=16, n=max(16, 32 // larger), warps=4, stages=1)
    if tile.role == "token":
        return tile._replace(
            n=max(16, tile.n // larger // (2 if max(_bits(variant.keys), _bits(variant.values)) > 8 else 1))
        )
    if larger > 1:
        return tile._replace(
            m=max(16, min(tile.m, 128 // larger)),
            n=max(16, min(tile.n, 64 // larger)),
            warps=4,
            stages=min(tile.stages, 2),
        )
    return tile


def _entry(op: str, how: str, tile: Tile, **options: object) -> Entry:
    described = {"accepts": any_formats, "chips": any_gpu, "tiles": (tile,), "defects": (NO_SM_110,)} | options
    return Entry(op, op, f"portable.{op}", how=how, backend=TRITON, **described)  # type: ignore[arg-type]


def _attention(chips: Needs, token: Tile, prompt: Tile, defects: tuple[Defect, ...] = ()) -> tuple[Entry, Entry]:
    """A tile's m counts queries, its n positions, and its k a head's values."""
    tiles = (token._replace(role="token"), prompt._replace(role="prompt"))
    flash = partial(
        Entry,
        "flash",
        "attention",
        "portable.attention",
        backend=TRITON,
        chips=chips,
        tiles=tiles,
        fit_tile=_fitted,
        fits=_fits_caches,
        defects=defects,
    )
    return (
        flash(
            accepts=lambda queries, cache: {queries, cache} <= {"bf16", "fp16"},
            how="our kernel multiplies with the 16-bit matrix instruction",
            instruction=r"wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma|v_wmma",
        ),
        flash(accepts=_reads_packed, how="our kernel reads the cache as it is stored, and widens it"),
    )


_TOKEN = Tile(16, 128, 128, 4, 3)

STEP = (
    *_attention(having("wgmma"), _TOKEN, Tile(128, 64, 128, 8, 3)),
    *_attention(having("mma.sync", without=("wgmma",)), _TOKEN, Tile(64, 64, 128, 4, 2), (NO_SM_110,)),
    *_attention(having("hip"), Tile(16, 64, 128, 4, 1), Tile(64, 32, 128, 4, 1)),
    _attention(having("cuda", without=("mma.sync",)), Tile(16, 32, 128, 4, 1), Tile(16, 32, 128, 4, 1))[1],
    _entry("write_cache", "our kernel rotates, rounds and writes", Tile(8, 1, 1, 4), fits=_fits_caches),
    _entry(
        "add_rms_norm",
        "our kernel sums, adds and norms",
        Tile(1, 1, _LONGEST_ROW, 16),
        fits=lambda variant: variant.size <= _LONGEST_ROW,
    ),
    _entry(
        "router_logits",
        "our kernel sums each logit's products",
        Tile(1, 1, _LONGEST_ROW, 4),
        fits=lambda variant: variant.size <= _LONGEST_ROW,
    ),
    _entry(
        "route",
        "our kernel picks the experts and sorts the rows",
        Tile(4, _MOST_EXPERTS, _LONGEST_ROW, 4),
        fits=lambda variant: variant.size <= _LONGEST_ROW and variant.experts <= _MOST_EXPERTS,
    ),
    _entry("gated", "our kernel applies the gate", Tile(1, 1, 1024, 4)),
)
