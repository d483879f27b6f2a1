"""Kernels that we have only compiled check themselves on first use."""

import contextlib
import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_linear_close, needs_gpu, randn

import narrowcast as nc
from narrowcast.kernels.contract.entry import Entry, Tile, any_formats
from narrowcast.kernels.reference import linear as reference
from narrowcast.proof.coverage import COVERING
from narrowcast.runtime import dispatch, runner, selection, self_check
from narrowcast.targets import TARGETS

X, W = randn(4, 64), nc.quantize(randn(8, 64), "nvfp4")
W_VALUES = W.dequantize(torch.float32)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(dispatch, "RUN_ON", {})
    monkeypatch.setattr(dispatch, "_checked", set())
    yield
    selection.set_aside.clear()
    selection.candidates.cache_clear()


@pytest.fixture
def planted(monkeypatch, unchecked):
    """The CPU poses as an sm_80 with two kernels. The first is wrong in one output of one tile."""
    tiles = (Tile(16, 64, 64, 4, 2), Tile(32, 64, 64, 4, 2))
    faulty = Entry("faulty", "linear", "faulty", any_formats, "it is planted", ("sm_80",), tiles)
    state = SimpleNamespace(capturing=False, checks=[])
    load, find_fault = Entry.load, self_check.find_fault

    def plan(call, entry, target, tile):
        def run():
            reference.run(call)
            if entry is faulty and tile is tiles[1]:
                call.out[-1, -1] += call.out.abs().max() / 4

        return [SimpleNamespace(run=run)]

    module = SimpleNamespace(plan=plan, choose_tile=lambda *_: tiles[1])
    monkeypatch.setattr(selection, "TABLE", (faulty, dataclasses.replace(faulty, name="sound"), *selection.TABLE))
    monkeypatch.setattr(Entry, "load", lambda entry: module if entry.targets else load(entry))
    monkeypatch.setattr(dispatch, "target_of", lambda device: TARGETS["sm_80"])
    monkeypatch.setattr(runner, "_compiled", set())
    monkeypatch.setattr(runner, "compile_together", list)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    monkeypatch.setattr(self_check, "find_fault", lambda *args: state.checks.append(args[0].name) or find_fault(*args))
    selection.candidates.cache_clear()
    return state


def test_a_wrong_kernel_is_set_aside_and_the_next_one_serves(planted):
    random_state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="faulty .* set aside: tile 32x64x64"), dispatch.record_kernels() as used:
        outputs = [nc.linear(X, W) for _ in range(3)]
    assert planted.checks == ["faulty", "sound"]
    assert {entry.name: calls for entry, calls in used.items()} == {"sound": 3}
    assert torch.equal(torch.get_rng_state(), random_state)
    found = nc.supports("linear", "nvfp4", target="sm_80")
    assert found.kernel == "sound"
    assert "faulty failed its self-check" in found.reason
    assert all((y.float() - X.float() @ W_VALUES.T).abs().max() < 0.1 for y in outputs)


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
    assert dispatch._checked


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
    assert ("checks passed" if torch.cuda.is_available() else "no GPU") in result.out
    assert "FAILED" not in result.out
