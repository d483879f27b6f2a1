"""Kernels that we have only compiled check themselves on first use."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import assert_close, assert_linear_close, needs_gpu, randn

import narrowcast as nc
from narrowcast.kernels import runs
from narrowcast.kernels.contract.entry import Entry, Tile, any_formats
from narrowcast.kernels.contract.specs import COVERING
from narrowcast.kernels.reference import linear as reference
from narrowcast.kernels.reference.entries import REFERENCE
from narrowcast.kernels.table import TABLE
from narrowcast.runtime import dispatch, selection, self_check
from narrowcast.targets import get_target, having

X, W = randn(4, 64), nc.quantize(randn(8, 64), "nvfp4")
W_VALUES = W.dequantize(torch.float32)


@pytest.fixture
def unchecked(monkeypatch, fresh_stores):
    monkeypatch.setattr(runs, "RUNS", {})


class PlantedBackend:
    """A whole back end. Its "faulty" kernel is wrong in one output of one tile, and its "refusing" one raises.

    Its "ragged" one is faulty only where K is no multiple of 16.
    """

    name = "planted"
    installed = (1, 0)

    def version(self):
        return self.installed

    def why_unavailable(self, version):
        return None if version else "its compiler is not installed"

    def compile(self, entry, call, target):
        if entry.name == "refusing":
            raise RuntimeError("no such\nchip")

    def run(self, entry, call, target, tile):
        reference.linear(call)
        is_wrong = entry.name == "faulty" or (entry.name == "ragged" and call.variant.k % 16)
        if is_wrong and tile != entry.tiles[0]:
            call.out[-1, -1] += call.out.abs().max() / 4


@pytest.fixture
def plant(monkeypatch, unchecked):
    """Puts kernels of these names first in the table, for every chip."""
    state = SimpleNamespace(capturing=False, checks=[], backend=PlantedBackend())
    find_fault, tiles = self_check.find_fault, (Tile(16, 64, 64), Tile(32, 64, 64))

    def plant(*names):
        planted = [
            Entry(name, "linear", "", any_formats, "it is planted", state.backend, having(), tiles) for name in names
        ]
        monkeypatch.setattr(selection, "TABLE", (*planted, *REFERENCE))
        return state

    monkeypatch.setattr(dispatch, "_is_capturing", lambda device: state.capturing)
    monkeypatch.setattr(self_check, "find_fault", lambda *args: state.checks.append(args[0].name) or find_fault(*args))
    return plant


@pytest.fixture
def planted(plant):
    return plant("faulty", "sound")


def test_a_kernel_that_raises_is_set_aside_with_one_warning(plant, monkeypatch):
    plant("refusing")
    monkeypatch.setattr(dispatch, "target_of", lambda device: get_target("sm_80"))
    with pytest.warns(UserWarning, match="refusing .* set aside: RuntimeError: no such chip") as caught:
        outputs = [nc.linear(X, W) for _ in range(2)]
    assert len(caught) == 1
    assert_close(outputs[1], X.double() @ W_VALUES.double().T)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("tried to allocate 2 MiB"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_a_moment_without_memory_sets_no_kernel_aside(plant, error):
    backend = plant("sound").backend
    with mock.patch.object(backend, "run", side_effect=error), pytest.raises(type(error)):
        nc.linear(X, W)
    with dispatch.record_kernels() as used:
        nc.linear(X, W)
    assert [entry.name for entry in used] == ["sound"]


def test_a_gpu_without_its_compiler_warns_once(plant, monkeypatch):
    plant("sound").backend.installed = None
    monkeypatch.setattr(dispatch, "target_of", lambda device: get_target("sm_80"))
    with pytest.warns(UserWarning, match="plain PyTorch .*: its compiler is not installed") as caught:
        nc.linear(X, W), nc.linear(X.float(), W)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("chip", "version", "name", "is_trusted"),
    [
        ("cpu", (1, 0), "sound", True),
        ("cpu", (1, 1), "sound", False),
        ("cpu", (1, 0), "other", False),
        ("sm_90", (1, 0), "sound", False),
    ],
)
def test_trust_goes_by_kernel_chip_and_version(chip, version, name, is_trusted, plant):
    state = plant("sound")
    runs.RUNS[chip, "planted", version] = {"linear": (name,)}
    nc.linear(X, W)
    assert state.checks == ([] if is_trusted else ["sound"])
    assert nc.supports("linear", "nvfp4", target="cpu").evidence == ("run" if is_trusted else "compiled")


def test_a_back_end_says_why_it_cannot_serve(plant):
    plant("sound").backend.installed = None
    found = nc.supports("linear", "nvfp4", target="cpu")
    assert (found.level, found.reason) == ("reference", "its compiler is not installed, so plain PyTorch runs it")
    assert_linear_close(nc.linear(X, W), X, W)


def test_every_recorded_run_names_an_entry():
    for (chip, backend, _), names in runs.RUNS.items():
        listed = {
            (each.op, each.name) for each in TABLE if each.backend.name == backend and each.serves(get_target(chip))
        }
        assert chip == "cpu" or {(op, name) for op in names for name in names[op]} <= listed


def test_a_wrong_kernel_is_set_aside_and_the_next_one_serves(planted):
    random_state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="faulty .* set aside: tile 32x64x64"), dispatch.record_kernels() as used:
        outputs = [nc.linear(X, W) for _ in range(3)]
    assert planted.checks == ["faulty", "sound"]
    assert {entry.name: calls for entry, calls in used.items()} == {"sound": 3}
    assert torch.equal(torch.get_rng_state(), random_state)
    found = nc.supports("linear", "nvfp4", target="cpu")
    assert found.kernel == "sound"
    assert "faulty failed its self-check" in found.reason
    assert all((y.float() - X.float() @ W_VALUES.T).abs().max() < 0.1 for y in outputs)


def test_only_the_variant_that_failed_is_set_aside(plant):
    state = plant("ragged", "sound")

    def kernel_for(k):
        x, w = randn(4, k), nc.quantize(randn(8, k), "nvfp4")
        with dispatch.record_kernels() as used:
            y = nc.linear(x, w)
        assert_linear_close(y, x, w)
        (entry,) = used
        return entry.name

    assert kernel_for(64) == "ragged"
    with pytest.warns(UserWarning, match="ragged .* set aside"):
        assert kernel_for(2056) == "sound"
    # 4104 needs the same binaries as 2056, and so no check of its own.
    assert [kernel_for(k) for k in (64, 128, 2056, 4104)] == ["ragged", "ragged", "sound", "sound"]
    assert state.checks == ["ragged", "ragged", "sound", "ragged"]
    assert "ragged failed its self-check on cpu for some calls" in nc.supports("linear", "nvfp4", target="cpu").reason
    assert nc.supports("grouped_linear", "nvfp4", target="cpu").kernel == "ragged"


def test_the_check_waits_until_a_graph_capture_is_over(planted):
    planted.capturing = True
    with pytest.warns(UserWarning, match="inside a graph capture"):
        nc.linear(X, W)
    assert planted.checks == []
    planted.capturing = False
    with pytest.warns(UserWarning, match="set aside"):
        nc.linear(X, W)


@needs_gpu
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("activations", "format"), [(None, "nvfp4"), (None, "mxfp8"), ("fp8_e4m3:row", "fp8_e5m2:row")]
)
def test_real_kernels_pass(activations, format, unchecked):
    x, w = randn(18, 512, device="cuda"), nc.prepare(nc.quantize(randn(144, 512, device="cuda"), format))
    x = nc.quantize(x, activations) if activations else x
    assert_linear_close(nc.linear(x, w), x, w)
    assert dispatch._trusted


@needs_gpu
@pytest.mark.parametrize("variant", COVERING, ids=str)
def test_every_check_of_the_doctor_passes(variant, cli, monkeypatch):
    monkeypatch.setattr(sys.modules["narrowcast.cli.doctor"], "COVERING", [variant])
    result = cli("doctor")
    assert result.code == 0, result.out
    assert "  ok " in result.out


def test_doctor(cli, monkeypatch):
    monkeypatch.setattr(sys.modules["narrowcast.cli.doctor"], "COVERING", COVERING[-1:])
    result = cli("doctor")
    assert result.code == 0
    assert f"torch: {torch.__version__}" in result.out
    assert "checks passed" in result.out
    assert ("no GPU" in result.out) != torch.cuda.is_available()
    assert "FAILED" not in result.out
