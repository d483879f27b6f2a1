"""Chips and devices that the table does not list."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import narrowcast as nc
from narrowcast.kernels.contract.specs import COVERING, sample_call, shrunk
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.selection import usable_entries
from narrowcast.targets import target_of
from narrowcast.targets.architectures import listed_or_alike


@pytest.mark.parametrize(
    ("name", "features", "warp_size"),
    [
        ("gfx908", {"hip", "mfma"}, 64),
        ("gfx1030", {"hip"}, 32),
        ("gfx1035", {"hip"}, 32),
        ("gfx1250", {"hip", "wmma", "fp8"}, 32),
    ],
)
def test_an_unlisted_amd_chip_gets_the_kernels_that_it_can_run(name, features, warp_size):
    chip, answer = listed_or_alike(name), nc.supports("linear", "bf16", "nvfp4", target=name, triton="3.8")
    assert (chip.features & {"hip", "mfma", "wmma", "fp8"}, chip.warp_size) == (features, warp_size)
    assert (answer.level, answer.evidence) == ("emulated", None)


@pytest.mark.parametrize("name", ["gfx900", "gfx906", "gfx909", "gfx90c", "gfx1010"])
def test_older_amd_chips_borrow_no_matrix_instruction(name):
    assert not listed_or_alike(name).features


@pytest.mark.parametrize("name", ["mps", "xpu"])
def test_supports_knows_apples_and_intels_gpus(name):
    answer = nc.supports("linear", "bf16", "nvfp4", target=name)
    assert (answer.level, answer.evidence) == ("reference", None)
    assert f"do not run on {name} devices" in answer.reason


class AsOnMps(TorchDispatchMode):
    """That device has neither float64 nor any float8 type."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                assert each.dtype.itemsize in (2, 4), f"{func} makes {each.dtype}"
        return result


def test_the_reference_needs_no_type_that_apples_gpus_lack():
    chip = target_of(torch.device("mps"))
    for variant in dict.fromkeys(map(shrunk, COVERING)):
        (entry,) = usable_entries(variant.op, variant.formats, chip)
        call = sample_call(variant, 2, torch.device("cpu"), entry.layout)
        with AsOnMps():
            run_entry(entry, call, chip)
