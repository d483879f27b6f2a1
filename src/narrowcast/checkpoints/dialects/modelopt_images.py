"""What ModelOpt's export of image models can add for single-file runtimes.

It puts its settings in the file's header, and lists the layers there as ComfyUI does, though its nibbles keep their
order. It may also pad and swizzle NVFP4's scales, and records neither.
"""

from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Settings
from narrowcast.checkpoints.dialects.comfyui import LAYER_LIST
from narrowcast.checkpoints.files import parse_json
from narrowcast.errors import CheckpointError
from narrowcast.formats.swizzle import unswizzle_scales

SWIZZLED = "swizzled_scales"  # a setting by which a user says what the file does not
_HEADER_KEY = "quantization_config"


def header_settings(metadata: dict[str, str]) -> Settings | None:
    text = metadata.get(_HEADER_KEY, "")
    return parse_json(text.encode(), f"the header's {_HEADER_KEY}") if "modelopt" in text.lower() else None


def undo(settings: Settings, contents: Contents) -> None:
    """Leave the tensors as a plain export has them, but for padded weights."""
    tensors, is_swizzled = contents.tensors, settings.get(SWIZZLED)
    if header_settings(contents.metadata) is None and is_swizzled is None:
        return
    for key in (_HEADER_KEY, LAYER_LIST):
        contents.metadata.pop(key, None)
    weights = [name.removesuffix("_scale_2") for name in tensors if name.endswith(".weight_scale_2")]
    grids = {
        f"{name}_scale": (len(tensors[name]), tensors[name].shape[1] // 8)
        for name in weights
        if all(_is_matrix_of_bytes(tensors.get(each)) for each in (name, f"{name}_scale"))
    }
    shown = {_shows_swizzle(tensors[name], *grid) for name, grid in grids.items()} - {None}
    if is_swizzled is not None:
        if not isinstance(is_swizzled, bool):
            raise CheckpointError(f"{SWIZZLED} must be true or false, not {is_swizzled!r:.40}")
        shown.add(is_swizzled)
    if len(shown) > 1:
        raise CheckpointError("the scales' shapes and the settings disagree on whether NVFP4's scales are swizzled")
    if grids and not shown:
        raise CheckpointError(
            f"{min(grids)} may or may not be swizzled: this ModelOpt export does not say, and both orders have its "
            f'shape. Add "{SWIZZLED}": true to quantization_config in a config.json beside it if it was exported with '
            "enable_swizzle_layout, or else false"
        )
    for name, (_, cols) in grids.items():
        scales = tensors[name]
        if True in shown:
            scales = unswizzle_scales(scales.flatten(), *scales.shape)[: grids[name][0]]
        is_padded = scales.shape[1] == cols + -cols % 16 or (True in shown and scales.shape[1] == cols + -cols % 4)
        tensors[name] = scales[:, :cols].contiguous() if is_padded else scales


def _is_matrix_of_bytes(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.ndim == 2 and tensor.dtype.itemsize == 1


def _shows_swizzle(scales: Tensor, rows: int, cols: int) -> bool | None:
    """Swizzling pads to whole tiles of 128 by 4. The other padding is to 16 columns, and to the weight's rows."""
    if len(scales) % 128 or scales.shape[1] % 4:
        return False
    return True if len(scales) != rows or (scales.shape[1] != cols and scales.shape[1] % 16) else None
