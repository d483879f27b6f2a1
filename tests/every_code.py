"""A weight that holds every code under every scale, so that a product with the identity shows how each is decoded."""

import torch

import narrowcast as nc
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.layouts import LAYOUTS
from narrowcast.formats.packing import pack
from narrowcast.formats.parts import CANONICAL
from narrowcast.tensor import stored_parts

KINDS = [name for name in FORMATS if name.endswith(":tensor") or ":" not in name]
_SIZE, _PLACES = 256, 16


def operands(format, layout=CANONICAL):
    """An identity in each 16-bit type that the format is multiplied in, with the rows that the layout would hold."""
    described, ones = FORMATS[format], nc.quantize(torch.ones(_SIZE + _PLACES, _SIZE), format)
    bits, scales = described.element.bits, ones.scales.clone()

    def weight(codes):
        one = None if ones.global_scale is None else torch.ones_like(ones.global_scale)
        return nc.QTensor.from_parts(format, pack(codes, bits), scales, one)

    # Each row starts one code later, so that every code meets every place in a word.
    codes = ((torch.arange(_SIZE) + torch.arange(_SIZE + _PLACES)[:, None]) % 2**bits).to(torch.uint8)
    is_finite = weight(codes).dequantize(torch.float32).isfinite()
    others, codes = codes[0][~is_finite[0]], codes * is_finite
    if len(others):  # each of the last rows has one code that is not finite
        places = torch.arange(_PLACES)
        codes[_SIZE + places, 33 * places % _SIZE] = others[places % len(others)]
    if described.reach == "block":
        scales.view(torch.uint8)[:_SIZE] = torch.arange(_SIZE)[:, None]
    dtypes = [torch.bfloat16] + [torch.float16] * (described.scale_type != "e8m0")
    whole = weight(codes)
    if layout != CANONICAL:
        whole, dtypes = (
            torch.cat([row for row in whole.split(1) if LAYOUTS[layout].holds(stored_parts(row))]),
            dtypes[:1],
        )
    return [(torch.eye(_SIZE, dtype=dtype), whole) for dtype in dtypes]


def difference(product, weight, least=2.0**-126):
    """Values must be exact from `least` up, an infinity must show, and a NaN must spoil its whole row."""
    found, wanted = product.T.cpu(), weight.dequantize(torch.float32)
    is_finite = wanted.isfinite().all(1)
    if found[wanted.isnan().any(1, keepdim=True) | wanted.isinf()].isfinite().any():
        return "hides a NaN or an infinity"
    is_right = (found == wanted) | ((wanted.abs() < least) & (found.abs() <= least))
    wrong = int((~is_right[is_finite]).sum())
    return f"has {wrong} values wrong" if wrong else None
