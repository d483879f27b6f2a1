"""Check a checkpoint against the model that its config describes, before any memory is spent on that model."""

import re
from collections.abc import Iterable

from torch import nn

from narrowcast.checkpoints import limits
from narrowcast.checkpoints.contents import TRANSFORMS, Contents
from narrowcast.errors import CheckpointError
from narrowcast.integrations.transformers.tensor_names import FromFiles
from narrowcast.printable import warn
from narrowcast.weights.sources import Source, unused_names

# Tables that older versions of transformers saved and now computes, and scales for a cache that we do not quantize.
_SPARE = re.compile(r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|[qkv]_scale|_extra_state)$")


def fit(names: FromFiles, contents: Contents) -> dict[str, Source]:
    """The source of each of the model's parameters. A missing, misshapen or misplaced tensor is an error."""
    for name in list(contents.kv_scales):
        contents.reclaim(name, names.state.get(names.rename(name)[0]))
    sources = names.sources(contents)
    for key, source in sources.items():
        source.check_shape(names.state[key].shape)
    _check_lacks_nothing(names, sources)
    spare = [name for name in unused_names(contents, *sources.values()) if not name.endswith(TRANSFORMS)]
    _check_are_spare(names.model, {name: names.rename(name)[0] for name in spare})
    return sources


def carry(model: nn.Module, contents: Contents, spare: Iterable[str]) -> None:
    """Move what the model has no part for, such as a head for speculative decoding, to where saving finds it."""
    tensors = {name: contents.tensors.pop(name) for name in spare}
    attentions = {name.removesuffix(".o_proj.weight") for name in tensors}
    kv_names = [name for name in contents.kv_scales if name.rpartition(".")[0] in attentions]
    recipes = {name: contents.recipes.pop(name) for name in tensors if name in contents.recipes}
    if tensors:
        kv_scales = {name: contents.kv_scales.pop(name) for name in kv_names}
        vars(model)["carried_tensors"] = Contents(tensors, recipes, kv_scales)


def _check_lacks_nothing(names: FromFiles, sources: dict[str, Source]) -> None:
    model, state, roots = names.model, names.state, names.roots
    filled = {roots[key] for key in sources}
    absent = [key for key in state if roots[key] not in filled]
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    if missing := [key for key in absent if not any(re.search(pattern, key) for pattern in optional)]:
        raise CheckpointError(f"the checkpoint lacks {min(missing)}")
    computed = {name: buffer for name, buffer in model.named_buffers() if name not in state}
    computed |= {key: state[key] for key in absent}
    if sum(tensor.nbytes for tensor in computed.values()) > limits.COMPUTED_BYTES:
        largest = max(computed, key=lambda name: computed[name].nbytes)
        raise CheckpointError(
            f"config.json asks for tables that no file holds, such as {largest} of shape "
            f"{tuple(computed[largest].shape)}; the limit is {limits.COMPUTED_BYTES:,} bytes"
        )


def _check_are_spare(model: nn.Module, spare: dict[str, str]) -> None:
    """A tensor of a layer that runs would change its result. One of a part that the model lacks would not."""
    declared = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    modules, unknown = dict(model.named_modules(remove_duplicate=False)), []
    for name, key in spare.items():
        if _SPARE.search(key) or key in buffers or any(re.search(each, key) for each in declared):
            continue
        if not _is_speculative(model, key) and _is_in_a_layer(modules, key, getattr(model, "base_model_prefix", "")):
            raise CheckpointError(f"{name} is in the checkpoint, but config.json's model has no such layer or weight")
        unknown.append(name)
    if unknown:
        warn(f"the model does not use {min(unknown)} and its like ({len(unknown)} in all); saving keeps them")


def _is_in_a_layer(modules: dict[str, nn.Module], key: str, prefix: str) -> bool:
    for path in (key.split("."), [prefix, *key.split(".")], key.removeprefix(f"{prefix}.").split(".")):
        for owner in (modules.get(".".join(path[:count])) for count in range(1, len(path))):
            if isinstance(owner, nn.ModuleList) or (owner is not None and owner._parameters and not owner._modules):
                return True
    return False


def _is_speculative(model: nn.Module, key: str) -> bool:
    """Whether it is of a layer for multi-token prediction; those are numbered on from the model's own."""
    found = re.search(r"layers\.(\d{1,9})\.", key)
    text_config = getattr(getattr(model, "config", None), "get_text_config", None)
    if found is None or text_config is None:
        return False
    config = text_config()
    counts = (getattr(config, name, 0) for name in ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"))
    count = max((each for each in counts if isinstance(each, int)), default=0)
    return count > 0 and bool(0 <= int(found[1]) - config.num_hidden_layers < count)
