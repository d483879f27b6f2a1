"""AutoRound's rotations: the one that we apply, and the traces of those that its settings leave out.

In other tools' dialects it records none. Most leave a tensor behind, or fold the norms' gains into the weights. The
usual one leaves nothing: its export has the very bytes of a plain export of other weights, so only values can tell.
"""

import math
import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from narrowcast.checkpoints import rotations
from narrowcast.checkpoints.contents import INPUT_ROTATION, Contents, Settings
from narrowcast.checkpoints.reading import layer_of, word
from narrowcast.errors import CheckpointError
from narrowcast.formats.codec import dequantize_window
from narrowcast.tensor import QTensor, stored_parts

_LARGEST_ROTATION = 2**16
_USUAL_SIZES = (16, 32, 64, 128)
_LAYERS_PROBED = 12
_AFTER_AN_ACTIVATION = re.compile(r"\.(down_proj|fc2|w2|dense_4h_to_h)\.weight$")
_AFTER_A_NORM = re.compile(r"\.(q_proj|qkv_proj|query_key_value)\.weight$")
_NEVER_ROTATED = re.compile(r"lm_head|embed|\.(gate|router)\.weight$")
_LAYER_NORM = re.compile(r"layer_?norm\.weight$")


def take(own: Settings, contents: Contents) -> None:
    """The usual `rotation_config` is Sylvester's matrix, at the input of every linear layer but the head."""
    size, packed = own.get("block_size"), contents.packed
    rotation = rotations.sylvester(size) if isinstance(size, int) and 0 < size <= _LARGEST_ROTATION else None
    is_usual = word(own.get("hadamard_type")) == "hadamard" and word(own.get("backend")) in ("auto", "transform")
    if rotation is None or not is_usual or own.get("fuse_online_to_weight"):
        raise rotations.refusal(f"the rotation_config {own!r:.200}")
    _check_is_not_inplace(contents)  # which is recorded as the usual one if it was chosen as "inplace_hadamard"
    for name, weight in contents.tensors.items():
        if name in packed:
            fits = not packed[name].format.startswith("fp8") and weight.shape[-1] % rotation.shape[1] == 0
        else:
            fits = weight.ndim < 2 or bool(_NEVER_ROTATED.search(name))
        if not fits:
            raise rotations.refusal(f"a rotation_config, and {name} is no linear layer in whole MX or NVFP4 blocks")
    contents.tensors |= {layer_of(name) + INPUT_ROTATION: rotation for name in packed}


def check_all_are_named(settings: Settings, contents: Contents) -> None:
    """No rotation can be folded into the layer before an activation function, or before a norm with uneven gains."""
    tensors = contents.tensors
    if not _is_auto_rounds(settings) or settings.get("spinquant_config") or settings.get("rotation_config"):
        return
    if left := [name for name in tensors if name.rpartition(".")[2].startswith("spinquant_")]:
        # R2 is always folded and R3 cancels. R1 is folded only with the norms; as the model runs, it may leave nothing.
        if "spinquant_R1" not in left or any(_are_uneven(contents)) or any("_r4" in name.lower() for name in left):
            raise _unnamed(f"{left[-1]} shows that SpinQuant has rotated the model")
        return
    unrotated = [name for name in tensors if layer_of(name) + INPUT_ROTATION not in tensors]
    for kind in [_AFTER_AN_ACTIVATION, _AFTER_A_NORM] if any(_are_uneven(contents)) else [_AFTER_AN_ACTIVATION]:
        if look_rotated(tensors[name] for name in filter(kind.search, unrotated)):
            first = next(filter(kind.search, unrotated))
            raise _unnamed(f"the columns of {first} and its like are mixed by a Hadamard rotation")
    if "config_groups" in settings:  # its own dialect would have a rotation_config
        _check_is_not_inplace(contents)


def _is_auto_rounds(settings: Settings) -> bool:
    """Its llm_compressor export of FP8 blocks names no provider, but repeats one group for every layer."""
    groups = settings.get("config_groups")
    first, *others = groups.values() if groups and isinstance(groups, dict) else [None]
    return word(settings.get("provider")) == "auto-round" or "autoround_version" in settings or first in others


def _check_is_not_inplace(contents: Contents) -> None:
    """That backend is not meant for export. Gains of one may also be those of a model that is merely untrained."""
    gains, weights = list(_are_uneven(contents)), contents.packed.values()
    if gains and not any(gains) and (look_trained(weights) or look_rotated(weights)):
        raise CheckpointError(
            "the checkpoint's norms are folded into its weights, as AutoRound does to rotate them for FP8 or for "
            "inplace_hadamard. config.json does not say which layers then rotate their inputs, and AutoRound misreads "
            "it too; quantize the model again with format='auto_round', and rotation_config='default' or none"
        )


def _unnamed(evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{evidence}, but config.json does not say which layers must rotate their inputs. AutoRound leaves that out "
        "of some exports; export the model with format='auto_round'"
    )


def _are_uneven(contents: Contents) -> Iterator[bool]:
    """For each norm whose values are at hand, whether they differ."""
    norms = (each for name, each in contents.tensors.items() if _LAYER_NORM.search(name) and not each.is_meta)
    return (len(each.unique()) > 1 for each in norms)


def look_trained(weights: Iterable[Tensor]) -> bool:
    """Whether their rows differ in size far more than by chance. No rotation of the inputs changes that."""
    # For independent Gaussian values, the variance of that logarithm is 2 over the number of columns.
    return any(each.square().sum(1).log().var() > 16 / each.shape[1] for each in _samples(weights) if len(each) > 16)


def look_rotated(weights: Iterable[Tensor]) -> bool:
    """Whether the inputs of these matrices have been mixed by Sylvester's matrix.

    A trained weight's columns differ in size, and mixing evens them out. So mixing once more, which undoes it, makes
    them differ more. In SmolLM2 that multiplies the unevenness of each down_proj by 1.7 or more if it was mixed, and
    by 0.6 or less if not. Independent Gaussian weights give 1 either way; of those nothing can be told.
    """
    for values in map(torch.nn.functional.normalize, _samples(weights)):
        for size in (size for size in _USUAL_SIZES if size <= values.shape[1]):
            blocks = values[:, : values.shape[1] // size * size].unflatten(1, (-1, size))
            mixed = blocks @ rotations.to_matrix(torch.ones(2, size, dtype=torch.int8)).float()
            # By chance alone, the ratio's logarithm has a standard deviation of 2 over the root of the columns' number.
            if _unevenness(mixed) / _unevenness(blocks) > math.exp(12 / math.sqrt(blocks[0].numel())):
                return True
    return False


def _unevenness(blocks: Tensor) -> Tensor:
    """Of the columns' sizes. Mixing gathers a block's mean in its first column, so that one is left out."""
    return blocks[..., 1:].square().mean(0).log().var(-1).nanmean()


def _samples(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    """A corner of a few of the matrices, in float32."""
    matrices = [each for each in weights if each.ndim == 2 and each.numel() and not each.is_meta]
    for weight in matrices[:: len(matrices) // _LAYERS_PROBED + 1]:
        window = slice(0, min(len(weight), 512)), slice(0, min(weight.shape[1], 2048))
        values = dequantize_window(stored_parts(weight), window) if isinstance(weight, QTensor) else weight[window]
        yield values.float().cpu()
