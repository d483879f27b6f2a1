"""The direct launcher's idea of a kernel's parameters, against the machine code of the installed Triton."""

import ctypes
import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs import attention, sample_call
from narrowcast.kernels.triton_backend import direct
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS

SCRIPT = r"""
import re, torch, triton
from narrowcast.kernels.triton_backend import direct
from narrowcast.runtime import selection
from narrowcast.kernels.contract.specs.cast import CastVariant
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.contract.specs import sample_call
from narrowcast.compat.triton_internals import compile_for_absent_chip
from narrowcast.targets import TARGETS

target = TARGETS["sm_90"]
compile_for_absent_chip("sm_90", 32)
grouped = LinearVariant("grouped_linear", ("mxfp8", "nvfp4"), 256, 64, experts=2)
for variant in grouped, CastVariant("quantize", ("bf16", "mxfp8")):
    entry = selection.entries_for(variant.op, variant.formats, target)[0]
    call = sample_call(variant, 8, torch.device("meta"), entry.layout)
    for launch in entry.load().plan(call, entry, target, entry.tiles[0]):
        binary = launch.compile()
        header = binary.asm["ptx"].partition(".entry")[2].partition(")")[0]
        declared = re.findall(r"\.param .*?\.[ubf](\d+) .*?(?:\[(\d+)\])?,?$", header, re.M)
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        assert [each.size for each in direct._parameters(launch, binary)] == sizes, launch.kernel
        print(binary.metadata.launch_pdl, binary.metadata.global_scratch_size)
"""


def test_parameters_are_laid_out_as_the_binary_declares_them():
    """In a process of its own, since cross-compiling takes over Triton's driver."""
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines() == ["True 0"] * 4


SIZES = r"""
import dataclasses, torch
from narrowcast.aot.jobs import dispatched_jobs
from narrowcast.compat.triton_internals import compile_for_absent_chip
from narrowcast.kernels.contract.specs import sample_call
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.targets import TARGETS

compile_for_absent_chip("sm_90", 32)
variant = LinearVariant("linear", ("bf16", "nvfp4"))
targets = (dataclasses.replace(TARGETS[name], processors=132) for name in ("sm_90", "sm_80", "sm_75"))
jobs = {job.entry.module: job for target in targets for job in dispatched_jobs(variant, target)}
for name in "hopper.linear", "hopper.gemv", "mma.linear", "portable.linear":
    target, entry, _, tile = jobs[name]
    kinds = set()
    for rows in 1, 3, 16:
        call = sample_call(variant, rows, torch.device("meta"), entry.layout)
        launch = entry.load().plan(call, entry, target, tile)[-1]
        kinds.add(repr(launch.kernel.device_caches[0][-1](*launch.args, **launch.options)[1]))
    assert len(kinds) == 1, kinds
"""


def test_sizes_in_tuples_ask_for_no_binary_of_their_own():
    done = subprocess.run([sys.executable, "-c", SIZES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_kernel_with_num_ctas_is_launched_in_clusters():
    metadata = SimpleNamespace(launch_pdl=True, launch_cooperative_grid=False, num_ctas=2, num_warps=4, shared=64)
    config = direct._config(5, metadata)
    attributes = {each.id: each.value[:3] for each in config.attributes[: config.attribute_count]}
    assert (config.grid[:], config.block[:]) == ([10, 1, 1], [128, 1, 1])
    assert attributes == {6: [1, 0, 0], 4: [2, 1, 1], 5: [1, 0, 0]}  # as cuda.h numbers them


def test_a_launch_gets_the_shared_memory_that_it_asks_for(monkeypatch):
    asked, allowed = [], []
    driver = SimpleNamespace(
        cuLaunchKernelEx=lambda config, *_: asked.append(config._obj.shared_bytes),
        cuFuncSetAttribute=lambda function, attribute, size: allowed.append(size),
    )
    monkeypatch.setattr(direct, "_driver", lambda: driver)
    monkeypatch.setattr(direct, "_parameters", lambda *_: [])
    flags = dict.fromkeys(("launch_pdl", "launch_cooperative_grid", "global_scratch_size"), 0)
    binary = SimpleNamespace(function=0, metadata=SimpleNamespace(num_ctas=1, num_warps=4, shared=64, **flags))
    launch = Launch(None, 1, (), {})
    spread = launch._replace(least_shared_bytes=lambda follows_itself: 0 if follows_itself else 1000)
    plain, spreading = (direct.launcher(each, binary, {}) for each in (launch, spread))
    for launcher in (spreading, spreading, plain, spreading):
        launcher([], 0)
    assert (asked, allowed) == ([1000, 64, 64, 1000], [1000])


def attention_launch(format, kv_heads, batch=32, role="token"):
    """On an H100. The sample for a batch of 32 has two rows."""
    variant = attention.typical("attention", ("bf16", format))._replace(batch=batch, kv_heads=kv_heads, role=role)
    hopper = dataclasses.replace(TARGETS["sm_90"], processors=132)
    entry = next(each for each in entries_for(variant.op, variant.formats, hopper) if each.tiles)
    call = sample_call(variant, 1, torch.device("meta"))
    return entry.load().plan(call, entry, hopper, entry.tiles_for(variant, hopper)[0])[-1]


@pytest.mark.parametrize("format", ["bf16", "fp8_e4m3:row", "nvfp4"])
def test_attention_that_fits_in_one_round_keeps_to_two_blocks_a_processor(format):
    # It has 228 KiB, and a block takes 1 KiB besides what it asks for.
    least = attention_launch(format, 132).least_shared_bytes
    assert {(228 << 10) // (least(follows_itself) + 1024) for follows_itself in (False, True)} == {2}
    assert attention_launch(format, 133).least_shared_bytes is None


@pytest.mark.parametrize(("format", "role"), [("nvfp4", "token"), ("fp8_e4m3:row", "prompt"), ("bf16", "prompt")])
def test_a_lone_sequences_attention_keeps_to_two_blocks_a_processor(format, role):
    assert (228 << 10) // (attention_launch(format, 8, 1, role).least_shared_bytes(True) + 1024) == 2


@pytest.mark.parametrize(("version", "rows", "is_set"), [(13010, 255, False), (13010, 256, True), (13020, 255, True)])
def test_an_old_drivers_descriptor_of_a_small_tensor_is_mended(version, rows, is_set, monkeypatch):
    def encode(address, *arguments):
        ctypes.memset(address, 255, 128)

    monkeypatch.setattr(direct, "_driver", lambda: SimpleNamespace(cuTensorMapEncodeTiled=encode))
    monkeypatch.setattr(direct, "_driver_version", lambda: version)
    lowered = {"elem_size": 1, "block_size": [64, 64], "swizzle": 0}
    maps = direct._TensorMaps(SimpleNamespace(shape=[rows, 512], strides=[512, 1]), lowered)
    assert int.from_bytes(ctypes.string_at(maps[0], 128), "little") == 2**1024 - 1 - (not is_set) * 2**85
