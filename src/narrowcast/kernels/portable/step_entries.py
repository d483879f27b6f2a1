"""Attention, and the small kernels between the matmuls of a decoding step."""

from functools import partial

from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS, FRAGMENTS
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.entry import NO_SM_110, Defect, Entry, Tile, any_formats
from narrowcast.kernels.contract.specs.attention import AttentionVariant
from narrowcast.kernels.contract.specs.head_linear import HeadVariant
from narrowcast.kernels.contract.specs.recurrent import RecurrenceVariant
from narrowcast.kernels.contract.specs.write_cache import Stored, WriteVariant
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import Target, any_gpu, having
from narrowcast.targets.chips import Needs

_LARGEST_HEAD = 512
_LONGEST_ROW = 32768  # a thread block holds it in registers
_MOST_EXPERTS = 1024

# An attention tile's m counts queries, its n positions, and its k a head's values.
_token = partial(Tile, m=16, k=128, role="token")
_prompt = partial(Tile, k=128, role="prompt")
# Blocks that overlap another kernel's end pile up wherever there is room. So on Hopper, a token's usual tile takes
# half of a processor's shared memory, and this one, for long contexts, more than half.
_LONG_TOKEN = _token(n=128, warps=4, stages=6)
# For a few tokens. Where it is listed, the other tile for prompts widens a packed cache.
_SHORT_PROMPT = _prompt(16, 64, warps=4, stages=3)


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


def _fitted_to_latents(tile: Tile, target: Target) -> Tile | None:
    """A tile's sums for 512 values fill the registers."""
    if tile == _LONG_TOKEN:
        return None
    if not target.has("wgmma"):
        widens = target.has("cuda") and not target.has("mma.sync")  # to float32, in shared memory
        return tile._replace(m=8 if widens else 16, n=16, stages=min(tile.stages, 2))
    return tile._replace(m=64, n=32, stages=3) if tile.m > 16 else tile._replace(n=64, warps=8, stages=2)


def _fitted(tile: Tile, variant: AttentionVariant, target: Target) -> Tile | None:
    """A prompt's tile is listed for heads of up to 128 values, and one token's for heads of up to 128 bytes."""
    size = 1 << (max(variant.keys.size, variant.values.size) - 1).bit_length()
    larger = max(1, size // 128)
    bits = max(_bits(variant.keys), _bits(variant.values))
    if variant.has_qv and variant.formats[0] != "fp32":
        return _fitted_to_latents(tile, target)
    if tile == _LONG_TOKEN:
        # Decoding FP4 keeps two blocks busy, and so does FP8 in a batch.
        if variant.formats[0] == "fp32" or bits < (8 if variant.batch == 1 else 16):
            return None
        if bits > 8:
            tile = tile._replace(n=2 * tile.n, warps=8, stages=3)
    if tile == _SHORT_PROMPT:
        if variant.formats[0] == "fp32":
            return None
        if bits <= 8:  # 5 to 40% faster over a long cache (H200)
            tile = tile._replace(n=2 * tile.n)
    if variant.formats[0] == "fp32":  # without matrix units, every product is an instruction of its own
        return tile._replace(m=16, n=max(16, 32 // larger), warps=4, stages=1)
    if tile.role == "token":
        head_bytes = size * max(bits, 8) // 8
        tile = tile._replace(n=max(16, min(tile.n, tile.n * 128 // head_bytes)))
        # With 16 queries and heads of no more than 16 words, Triton gives every warp the same work.
        # Over wider FP4 heads, 8 queries are still about 5% faster if they hold a whole group (H100).
        is_narrow = size * bits <= 16 * 16
        if target.has("mma.sync") and (is_narrow or (bits == 4 and variant.group <= 8)):
            return tile._replace(m=8, n=256, stages=3) if is_narrow and bits == 4 else tile._replace(m=8)
        return tile
    if larger > 1:
        return tile._replace(
            m=max(16, min(tile.m, 128 // larger)),
            n=max(16, min(tile.n, 64 // larger)),
            warps=4,
            stages=min(tile.stages, 2),
        )
    return tile


def _fitted_recurrence(tile: Tile, variant: RecurrenceVariant, target: Target) -> Tile:
    """Chunks are for matrix units that multiply in TF32, which is too coarse for a float32 model."""
    has_chunks = target.has("mma.sync") and variant.formats[0] != "fp32" and variant.key_size <= 128
    return tile if has_chunks or tile.m == 1 else tile._replace(m=1, n=8, warps=1, stages=1)


def _entry(op: str, how: str, *tiles: Tile, **options: object) -> Entry:
    described = {"accepts": any_formats, "chips": any_gpu, "tiles": tiles, "defects": (NO_SM_110,)} | options
    return Entry(op, op, f"portable.{op}", how=how, backend=TRITON, **described)  # type: ignore[arg-type]


def _attention(chips: Needs, *tiles: Tile, defects: tuple[Defect, ...] = ()) -> tuple[Entry, Entry]:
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


def _head_linear(layout: str) -> Entry:
    def fits(variant: HeadVariant) -> bool:
        return layout in (variant.layout, CANONICAL) and max(variant.rank, variant.key_rows) <= _LARGEST_HEAD

    tiles = (Tile(16, 32, 1, 4, role="keys"), Tile(16, 16, 1, 4, role="values"))
    return _entry("head_linear", "our kernel decodes each head's rows in registers", *tiles, layout=layout, fits=fits)


STEP = (
    *_attention(
        having("wgmma"),
        _token(n=128, warps=4, stages=4),
        _LONG_TOKEN,
        _SHORT_PROMPT,
        _prompt(128, 64, warps=8, stages=3),
    ),
    *_attention(
        having("mma.sync", without=("wgmma",)),
        _token(n=128, warps=4, stages=3),
        _prompt(64, 64, warps=4, stages=2),
        defects=(NO_SM_110,),
    ),
    *_attention(having("hip"), _token(n=64, warps=4, stages=1), _prompt(64, 32, warps=4, stages=1)),
    _attention(
        having("cuda", without=("mma.sync",)), _token(n=32, warps=4, stages=1), _prompt(16, 32, warps=4, stages=1)
    )[1],
    _entry("write_cache", "our kernel rotates, rounds and writes", Tile(8, 1, 1, 4), fits=_fits_caches),
    *map(_head_linear, (FRAGMENTS, FP8_FRAGMENTS, CANONICAL)),
    _entry(
        "add_rms_norm",
        "our kernel sums, adds and norms",
        Tile(1, 1, _LONGEST_ROW, 16),
        fits=lambda variant: variant.size <= _LONGEST_ROW,
    ),
    _entry(
        "plain_linear",
        "our kernel sums each logit's products",
        Tile(1, 1, _LONGEST_ROW, 4),
        fits=lambda variant: variant.k <= _LONGEST_ROW,
    ),
    _entry(
        "route",
        "our kernel picks the experts and sorts the rows",
        Tile(4, _MOST_EXPERTS, _LONGEST_ROW, 4),
        fits=lambda variant: (
            variant.size <= _LONGEST_ROW and variant.experts <= _MOST_EXPERTS and variant.router.groups <= 32
        ),
    ),
    _entry(
        "deal",
        "our kernel sorts the rows",
        Tile(1, 512, _LONGEST_ROW, 4),
        fits=lambda variant: variant.size <= _LONGEST_ROW,
    ),
    _entry("sample", "our kernels narrow the vocabulary down and draw from it", Tile(1, 32, 4096, 16)),
    _entry("gated", "our kernel applies the gate", Tile(1, 1, 1024, 4)),
    # In these two, a tile's m counts tokens, and its n channels or a head's values.
    _entry(
        "short_conv",
        "our kernel convolves, and keeps the last inputs",
        Tile(1, 128, 1, 4, role="token"),
        Tile(16, 128, 1, 4, role="prompt"),
    ),
    _entry(
        "recurrence",
        "our kernel keeps the state in registers",
        Tile(1, 32, 1, 4, 1, role="token"),
        Tile(16, 32, 1, 4, 2, role="prompt"),
        fit_tile=_fitted_recurrence,
        fits=lambda variant: variant.key_size <= _LARGEST_HEAD,
    ),
    _entry(
        "gated_norm",
        "our kernel gates and norms",
        Tile(1, 1, 1024, 4),
        fits=lambda variant: variant.group <= _LONGEST_ROW,
    ),
)
