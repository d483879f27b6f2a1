"""Replay without a GPU: a planted back end whose kernel works on bare addresses, as compiled code does."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_linear_close, operand, randn

import narrowcast as nc
from narrowcast import stores
from narrowcast.formats import codec
from narrowcast.kernels.contract.entry import Entry, Tile, any_formats
from narrowcast.kernels.contract.observation import note_step
from narrowcast.kernels.reference.entries import REFERENCE
from narrowcast.runtime import dispatch, selection
from narrowcast.targets import having
from narrowcast.tensor import stored_parts

W = operand("nvfp4", 8, 32)
W_VALUES = codec.dequantize(stored_parts(W), torch.float32).numpy()


def at(address, *shape):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)


class AddressBackend:
    """Multiplies float32 rows by W."""

    name = "planted"

    def __init__(self):
        self.runs, self.notes_steps, self.then = 0, True, lambda call: None

    def version(self):
        return (1, 0)

    def why_unavailable(self, version):
        return None

    def compile(self, entry, call, target):
        pass

    def run(self, entry, call, target, tile):
        rows, used = call.rows, (call.x.data_ptr(), call.out.data_ptr())

        def kernel(x, out):
            at(out, rows, 8)[:] = at(x, rows, 32) @ W_VALUES.T

        def step(index_of):
            return lambda addresses, stream: kernel(*(addresses[index_of[each]] for each in used))

        self.runs += 1
        kernel(*used)
        if self.notes_steps:
            note_step(step)
        self.then(call)


@pytest.fixture
def backend(monkeypatch, fresh_stores):
    planted = AddressBackend()
    entry = Entry("planted", "linear", "", any_formats, "it is planted", planted, having(), (Tile(1, 8, 32),))
    monkeypatch.setattr(selection, "TABLE", (entry, *REFERENCE))
    monkeypatch.setattr(dispatch, "has_run", lambda *_: True)
    return planted


def rows(seed=0, count=3):
    return randn(count, 32, dtype=torch.float32, seed=seed)


def through_the_op(x, w):
    parts = (w._codes, w._scales, w._global_scale, w._format, w._layout, w.shape)
    return torch.ops.narrowcast.linear(x, None, None, None, *parts, None, x.dtype)


each_way_in = pytest.mark.parametrize("linear", [nc.linear, through_the_op])


@each_way_in
def test_the_third_call_is_replayed_and_still_counted(linear, backend):
    with dispatch.record_kernels() as used:
        results = [linear(rows(seed), W) for seed in range(5)]
    assert backend.runs == 2
    assert {entry.name: count for entry, count in used.items()} == {"planted": 5}
    for seed, y in enumerate(results):
        assert_linear_close(y, rows(seed), W)


@each_way_in
@pytest.mark.parametrize(
    "change",
    [
        torch._neg_view,
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: x.T.contiguous().T,
        lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),
        lambda x: x[:2],
    ],
    ids=["negated", "symbolic zeros", "strides", "alignment", "shape"],
)
def test_the_key_holds_whatever_changes_the_meaning_of_the_bytes(linear, change, backend):
    for _ in range(3):
        linear(rows(), W)
    for seed in range(3):
        x = change(rows(seed))
        torch.testing.assert_close(linear(x, W), torch.tensor(x.clone().tolist()) @ torch.from_numpy(W_VALUES).T)


def test_a_back_end_that_notes_no_steps_is_never_replayed(backend):
    backend.notes_steps = False
    for seed in range(4):
        assert_linear_close(nc.linear(rows(seed), W), rows(seed), W)
    assert backend.runs == 4


def add_x_through_a_temporary(call):
    temporary = torch.mul(call.x[:, :8], 2, out=torch.empty_like(call.out))
    torch.add(call.out, temporary, alpha=0.5, out=call.out)


@pytest.mark.parametrize(
    ("add_x", "runs"),
    [
        (add_x_through_a_temporary, 2),
        (lambda call: torch.add(call.out, call.x[:, :8].clone(), out=call.out), 5),
        (lambda call: torch.add(call.out, torch.cat([call.x[:, :8]], out=torch.empty(3, 8)), out=call.out), 5),
    ],
    ids=["known tensors", "a computed tensor", "tensors in a list"],
)
def test_an_op_that_writes_into_known_tensors_is_a_step(add_x, runs, backend):
    backend.then = add_x
    for seed in range(5):
        x = rows(seed)
        torch.testing.assert_close(nc.linear(x, W), x @ torch.from_numpy(W_VALUES).T + x[:, :8])
    assert backend.runs == runs


def test_an_op_on_a_tensor_from_elsewhere_is_not_replayed(backend):
    backend.then = lambda call: torch.add(call.out, extra, out=call.out)
    for value in range(5):
        extra = torch.full((3, 8), value)
        torch.testing.assert_close(nc.linear(rows(), W), rows() @ torch.from_numpy(W_VALUES).T + value)


def test_a_gradient_is_not_replayed_away(backend):
    for _ in range(3):
        nc.linear(rows(), W)
    assert nc.linear(rows().requires_grad_(), W).requires_grad


def test_one_reset_reaches_every_threads_replays(backend):
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            list(pool.map(nc.linear, [rows()] * 4, [W] * 4))
            stores.reset()
    assert backend.runs == 4
