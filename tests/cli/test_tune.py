"""narrowcast tune, on a planted back end whose tiles take made-up times."""

import json

import pytest
import torch
from helpers import GOLDEN, assert_linear_close, needs_gpu, operand, randn

import narrowcast as nc
from narrowcast import stores
from narrowcast.bench import tuning
from narrowcast.kernels.contract.entry import Entry, Tile, any_formats
from narrowcast.kernels.reference import linear as reference
from narrowcast.kernels.reference.entries import REFERENCE
from narrowcast.runtime import dispatch, selection, tuned
from narrowcast.targets import having

SLOW, FAST, WRONG = Tile(8, 8, 8), Tile(16, 8, 8), Tile(32, 8, 8)
W = operand("nvfp4", 16, 64)
COMMAND = ("tune", "--shapes", "16X64", "--format", "NVFP4", "--rows", "1, 8", "--device", "cpu")


class TiledBackend:
    name = "planted"

    def __init__(self):
        self.installed, self.last_tile, self.has_fault = (1, 0), None, False

    def version(self):
        return self.installed

    def why_unavailable(self, version):
        return None

    def compile(self, entry, call, target):
        pass

    def run(self, entry, call, target, tile):
        reference.linear(call)
        self.last_tile, self.last_rows = tile, call.rows
        if tile == WRONG and self.has_fault:
            call.out.neg_()

    def microseconds(self, calls):
        """FAST wins from two rows on, and by too little before. WRONG is the fastest while it is wrong."""
        calls[0]()
        times = {None: 10, SLOW: 20, FAST: 5 if self.last_rows > 1 else 9.9, WRONG: 1 if self.has_fault else 30}
        return times[self.last_tile]


@pytest.fixture
def store(monkeypatch, tmp_path, fresh_stores):
    monkeypatch.setenv(tuned.VARIABLE, str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture
def backend(monkeypatch, store):
    planted = TiledBackend()
    entry = Entry("planted", "linear", "", any_formats, "it is planted", planted, having(), (SLOW, FAST, WRONG))
    monkeypatch.setattr(selection, "TABLE", (entry, *REFERENCE))
    monkeypatch.setattr(dispatch, "has_run", lambda *_: True)
    monkeypatch.setattr(
        tuning, "time_side_by_side", lambda field, _: {k: planted.microseconds(field[k]) for k in field}
    )
    return planted


def tile_used(backend, rows, w=W, **options):
    x = randn(rows, 64)
    assert_linear_close(nc.linear(x, w, **options), x, w)
    return backend.last_tile


@pytest.mark.filterwarnings("error")
def test_later_calls_take_the_stored_tile(backend, cli, store):
    assert tile_used(backend, 8) is None
    assert not store.exists()
    result = cli(*COMMAND)
    assert result.code == 0
    assert "faster in 1 of 2 cases" in result.out
    assert [tile_used(backend, rows) for rows in (1, 4, 5, 8, 9)] == [None, None, FAST, FAST, None]
    assert tile_used(backend, 8, batch_invariant=True) is None
    assert tile_used(backend, 8, operand("nvfp4", 32, 64)) is None


def test_with_compute_many_rows_are_tuned_as_they_are_multiplied(backend, cli):
    assert cli(*COMMAND, "--rows", "8,128", "--compute", "fp8").code == 0
    assert [tile_used(backend, rows) for rows in (8, 128)] == [FAST, None]
    nc.linear(randn(128, 64), W, compute="fp8")
    assert backend.last_tile == FAST


def test_a_tile_with_wrong_values_is_reported_and_never_stored(backend, cli):
    backend.has_fault = True
    result = cli(*COMMAND)
    assert result.code == 1
    assert "tile 32x8x8 is off by" in result.err
    assert tile_used(backend, 8) == FAST


def test_a_store_of_another_version_is_set_aside_and_kept(backend, cli):
    cli(*COMMAND)
    backend.installed = (1, 1)
    stores.reset()
    with pytest.warns(UserWarning, match="other versions .* set aside") as caught:
        assert [tile_used(backend, rows) for rows in (7, 8)] == [None, None]
    assert len(caught) == 1
    cli(*COMMAND)
    for backend.installed in [(1, 0), (1, 1)]:
        stores.reset()
        assert tile_used(backend, 8) == FAST


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "",
        lambda text: "[" * 100_000,
        lambda text: "[1]",
        lambda text: json.dumps(dict.fromkeys(json.loads(text), 3)),
        lambda text: text.replace("[16,", "[17,"),
    ],
)
def test_a_damaged_store_is_set_aside_until_the_next_tuning(damage, backend, cli, store):
    cli(*COMMAND)
    (path,) = store.iterdir()
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match="set aside"):
        assert tile_used(backend, 8) is None
    cli(*COMMAND)
    assert tile_used(backend, 8) == FAST


def test_a_models_shapes_are_those_that_it_runs(backend, cli):
    folder = GOLDEN / "checkpoints" / "ct_nvfp4_qwen3moe"
    assert cli("tune", folder, "--rows", "4,8", "--device", "cpu").code == 0
    backend.last_tile, used, run = None, set(), backend.run
    backend.run = lambda entry, call, target, tile: used.add((call.op, tile)) or run(entry, call, target, tile)
    with torch.no_grad():
        nc.load(folder, "cpu", fuse=True)(torch.arange(4)[None])
    assert used == {("linear", FAST), ("grouped_linear", FAST)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "name a model or give --shapes"),
        (("--shapes", "8x64"), "needs the weights' --format"),
        (("--shapes", "8x0", "--format", "nvfp4"), "is not a shape"),
        (("--shapes", "900000x900000", "--format", "nvfp4"), "has more than"),
        (("--shapes", "8x64", "--format", "nvfp4", "--rows", "0"), "--rows must be"),
        ((GOLDEN / "checkpoints" / "base_bf16",), "no quantized layers"),
    ],
)
def test_user_errors(arguments, message, cli, store):
    assert message in cli("tune", *arguments).err
    assert not store.exists()


@needs_gpu
def test_on_this_gpu(cli, store):
    result = cli("tune", "--shapes", "512x1024", "--format", "nvfp4", "--rows", "16")
    assert result.code == 0, result.err
    assert "of 1 cases" in result.out
    x, w = randn(16, 1024, device="cuda"), nc.prepare(operand("nvfp4", 512, 1024, device="cuda"))
    assert_linear_close(nc.linear(x, w), x, w)
