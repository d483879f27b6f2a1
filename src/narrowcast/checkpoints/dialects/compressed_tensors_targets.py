"""The `targets` and `ignore` lists of compressed-tensors, which name layers outright, by regex or by class."""

import bisect
import re
from collections.abc import Iterable

from narrowcast.checkpoints.contents import Scheme, Settings
from narrowcast.checkpoints.dialect import Layers
from narrowcast.checkpoints.limits import Patterns


class Targets:
    """Chooses among schemes that store a weight in the same way: by name first, then regex, then class."""

    def __init__(self, groups: Iterable[tuple[Scheme, list[str]]]) -> None:
        self._schemes = {target: scheme for scheme, targets in groups for target in targets}
        self._distinct = set(self._schemes.values())
        regexes = sorted(target.removeprefix("re:") for target in self._schemes if target.startswith("re:"))
        self._patterns = Patterns(regexes if len(self._distinct) > 1 else ())

    def scheme_of(self, layer: str) -> Scheme | None:
        if len(self._distinct) == 1:
            return next(iter(self._distinct))
        if layer in self._schemes:
            return self._schemes[layer]
        if (pattern := self._patterns.first_match(layer)) is not None:
            return self._schemes[f"re:{pattern}"]
        by_class = self._schemes.get("Embedding") if "embed" in layer.rpartition(".")[2] else None
        return by_class or self._schemes.get("Linear")


def ignore_list(layers: Layers) -> list[str]:
    """vLLM looks a stack of experts up under the names of its first expert's matrices."""
    firsts = [f"{owner}.0.{part}_proj" for owner in layers.dense_experts for part in ("gate", "up", "down")]
    regexes = [rf"re:{re.escape(owner)}\." for owner in layers.dense_experts]
    return [*layers.ignore, *layers.dense_experts, *firsts, *regexes]


def targets_of(layers: list[str], schemes: dict[str, Scheme]) -> list[str]:
    """transformers finds the experts' scheme by a regex that names them, so whole sets of experts get one."""
    chosen = set(layers)
    owners = {layer: layer.rpartition(".experts.")[0] for layer in schemes}
    split = {owner for layer, owner in owners.items() if layer not in chosen} | {""}
    targets = (layer if owners[layer] in split else rf"re:{re.escape(owners[layer])}\.experts\." for layer in layers)
    return list(dict.fromkeys(targets))


def allow_for_renaming(described: Settings, quantized: list[str]) -> None:
    """transformers gives a multimodal model's parts other prefixes, and matches these lists against those.

    So each name gets a regex beside it: its shortest ending that no layer outside its list has.
    """
    everything = {*quantized, *described["ignore"]}
    for names in (described["ignore"], *(group["targets"] for group in described["config_groups"].values())):
        others = sorted(other[::-1] for other in everything - set(names))
        endings = dict.fromkeys(_own_ending(name, others) for name in names if name in everything)
        names += [f"re:.*{re.escape(ending)}$" for ending in endings if ending]


def _own_ending(name: str, reversed_others: list[str]) -> str | None:
    parts = name.split(".")
    for count in range(1, len(parts) + 1):
        backwards = ".".join(parts[-count:])[::-1]
        at = bisect.bisect_left(reversed_others, backwards)
        if at == len(reversed_others) or not reversed_others[at].startswith(backwards):
            return backwards[::-1]
    return None
