"""Meta's FBGEMM FP8, as in Llama 3.1 405B: a scale for each row of the weight, and one for each token."""

from narrowcast.checkpoints import reading, stacks
from narrowcast.checkpoints.contents import Contents, Settings
from narrowcast.checkpoints.dialect import Dialect

_FORMAT = "fp8_e4m3:row"
_KNOWN = ("quant_method", "modules_to_not_convert")


def read(settings: Settings, contents: Contents) -> None:
    reading.check_settings(settings, _KNOWN)
    tensors = contents.tensors
    stacks.untranspose(tensors)  # the scales are rows either way
    for name in reading.narrow_weights(tensors, "_scale"):
        tensors[name] = reading.take_weight(tensors, _FORMAT, name, f"{name}_scale")
        reading.take_recipe(contents, name, _FORMAT, None)
        if (own := reading.beside(name, "input_scale_ub")) in tensors:
            bound = reading.take_number(tensors, own, tensors[name])
            reading.set_bound(contents, name, None if bound.is_meta else bound.max().item())
    reading.drop(tensors, [name for name in tensors if name.endswith("input_scale_ub")], "no FP8 weight is beside them")


DIALECT = Dialect(name="fbgemm-fp8", methods=("fbgemm_fp8",), read=read, usual_bound=1200.0)
