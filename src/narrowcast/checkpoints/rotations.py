"""Rotations that spread a layer's outliers before it is quantized.

One that is folded into the weights needs nothing of us. One that is applied as the model runs must never be missed.
It multiplies each block of `size` values by a matrix of ones and minus ones, over the root of `size`. We hold it as
int8: that matrix, or only [2, size] signs of its rows and columns if it is Sylvester's but for those, which is faster.
"""

import math

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import ROTATIONS, Contents, Settings
from narrowcast.checkpoints.reading import listed, table
from narrowcast.errors import CheckpointError
from narrowcast.ops.hadamard import hadamard


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    size = rotation.shape[1]
    blocks = torch.unflatten(x, -1, (-1, size))
    if len(rotation) == 2:
        return (hadamard(blocks * rotation[0], size) * rotation[1]).flatten(-2)
    return (blocks.float() @ rotation.float() / math.sqrt(size)).to(x.dtype).flatten(-2)


def inverse(rotation: Tensor) -> Tensor:
    return rotation.flip(0) if len(rotation) == 2 else rotation.mT


def folded(weight: Tensor, of_input: Tensor | None, of_output: Tensor | None) -> Tensor:
    """The [N, K] weight of a layer that computes the same without its rotations."""
    weight = weight if of_input is None else rotate(weight, inverse(of_input))
    return weight if of_output is None else rotate(weight.mT, of_output).mT


def sylvester(size: int) -> Tensor | None:
    return torch.ones(2, size, dtype=torch.int8) if size.bit_count() == 1 else None


def to_matrix(rotation: Tensor) -> Tensor:
    if len(rotation) != 2:
        return rotation
    matrix = torch.ones(1, 1, dtype=torch.int8)
    while len(matrix) < rotation.shape[1]:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return rotation[0, :, None] * matrix * rotation[1]


def from_matrix(matrix: Tensor, name: str) -> Tensor:
    if matrix.ndim != 2 or not 2 < matrix.shape[0] == matrix.shape[1] or matrix.dtype.itemsize == 1:
        raise CheckpointError(f"{name} must be a square matrix, but is {matrix.dtype} of shape {tuple(matrix.shape)}")
    rotation = matrix.to(torch.int8)
    if matrix.is_meta:
        return rotation
    if not bool((matrix.abs() == 1).all()):
        raise CheckpointError(f"{name} must hold only ones and minus ones, as a Hadamard matrix does")
    signs = torch.stack([rotation[:, 0], rotation[0] * rotation[0, 0]])
    return signs if len(matrix).bit_count() == 1 and torch.equal(to_matrix(signs), rotation) else rotation


def cancel(first: Tensor, second: Tensor) -> bool:
    """Whether the product of two vectors stays the same when each is multiplied by one of these matrices."""
    is_square = first.ndim == 2 and first.shape == second.shape == first.shape[::-1]
    return is_square and torch.equal(first @ second.T, torch.eye(len(first), device=first.device) * len(first))


def without_folded(settings: Settings) -> Settings:
    """The settings, less AutoRound's and Quark's account of their rotations, if all of those are folded."""
    rest = dict(settings)
    entries = [table(each, key) for key in ("spinquant_config", "algo_config") for each in listed(rest.pop(key, []))]
    for entry in entries:
        # SpinQuant's R1 can be folded or not, R2 always is, and R3 and R4 never are.
        for key in ("online_r1_rotation", "online_config", "r3", "r4"):
            value = entry.get(key)
            is_on = value.get("online_rotation_layers") if isinstance(value, dict) else value
            if is_on and (key != "online_r1_rotation" or entry.get("r1", True)):
                raise refusal(key)
    return rest


def check_has_none(contents: Contents) -> None:
    """Before a reader adds its own, since a file's tensor of such a name means something else."""
    if stray := [name for name in contents.tensors if name.endswith(ROTATIONS)]:
        raise CheckpointError(f"{stray[0]} belongs to no rotation that config.json describes")


def refusal(what: str) -> CheckpointError:
    return CheckpointError(f"config.json has {what}: a rotation as the model runs, of a kind that is not supported")
