"""Rotations that spread a layer's outliers before it is quantized.

One that is folded into the weights needs nothing of us. One that is applied as the model runs must never be missed.
"""

from typing import Any

from narrowcast.checkpoints.dialect import Settings
from narrowcast.checkpoints.reading import listed, table, word
from narrowcast.errors import CheckpointError

_FOLDED = ("weight_input", "weight_output")


def without_folded(settings: Settings) -> Settings:
    """The settings, less those that tell of folded rotations. Any other rotation is refused."""
    rest = dict(settings)
    for key in ("spinquant_config", "algo_config"):  # AutoRound's and Quark's
        for entry in listed(rest.pop(key, None)):
            _check_spinquant(table(entry, key))
    groups = table(rest.pop("transform_config", None) or {}, "transform_config")
    for name, group in table(groups.get("config_groups", groups), "transform_config").items():
        if "apply" not in table(group, "transform_config"):
            raise CheckpointError(f"config.json's transform_config does not say where {name!r:.40} is applied")
        for place in listed(group["apply"]):
            if word(location := table(place, name).get("location")) not in _FOLDED:
                raise _refusal(f"a transform at {location!r:.40}")
    return rest


def _check_spinquant(entry: Settings) -> None:
    """R1 can be folded or not, R2 always is, and R3 and R4 never are."""
    for key in ("online_r1_rotation", "online_config", "r3", "r4"):
        value: Any = entry.get(key)
        is_on = value.get("online_rotation_layers") if isinstance(value, dict) else value
        if is_on and (key != "online_r1_rotation" or entry.get("r1", True)):
            raise _refusal(key)


def _refusal(what: str) -> CheckpointError:
    return CheckpointError(f"config.json has {what}, a rotation as the model runs, which is not supported")
