"""Meta's FBGEMM FP8, as in Llama 3.1 405B: a scale for each row of the weight, and one for each token."""

from narrowcast.checkpoints import reading, stacks
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.dialect import Dialect, Settings

_FORMAT = "fp8_e4m3:row"
# activation_scale_ub clips outliers in FBGEMM's own kernel. Neither we nor vLLM clip them.
_KNOWN = ("quant_method", "modules_to_not_convert", "activation_scale_ub")


def read(settings: Settings, contents: Contents) -> None:
    reading.check_settings(settings, _KNOWN)
    tensors = contents.tensors
    stacks.untranspose(tensors)  # the scales are rows either way
    for name in reading.narrow_weights(tensors, "_scale"):
        tensors[name] = reading.take_weight(tensors, _FORMAT, name, f"{name}_scale")
        reading.take_recipe(contents, name, _FORMAT, None)
    reading.drop(tensors, [name for name in tensors if name.endswith("input_scale_ub")], "inputs are not clipped")


DIALECT = Dialect(name="fbgemm-fp8", methods=("fbgemm_fp8",), read=read)
