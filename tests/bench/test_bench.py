import itertools
import json
import os
import statistics
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

import narrowcast as nc
from narrowcast.bench import experts, linear, scaled_mm
from narrowcast.bench.case import ExpertShape, Settings
from narrowcast.bench.catalog import CASES, WHOLE_CASES
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.contenders import activations_for
from narrowcast.bench.limits import Limits
from narrowcast.bench.report import Report, load, write_whole
from narrowcast.bench.timing import calls_filling_a_graph, medians

# These take longest to compile or build, so only `make test-bench` runs them.
SLOW = () if os.environ.get("ALL_CASES") == "1" else ("train-experts", "train-fp8-row", "lora-step-moe")
TINY = ("--shapes", "256x512", "--rows", "1,4", "--experts", "4x2x256x256", "--tokens", "1,5")
LIMITS = Limits(2.0, {"bf16": 500.0, "fp8": 1000.0})


def cell(n, m, ours, **rivals):
    peers = [name for name in rivals if name != "dense"]
    times = {OURS: ours, **rivals}
    return Cell(case="pair", title="A x B", format="nvfp4", n=n, k=64, m=m, microseconds=times, peers=peers)


def save(path, cells, device="a card"):
    path.write_text(json.dumps(Report({"device": device}, LIMITS, cells).as_json()))
    return path


@pytest.fixture
def saved(tmp_path):
    """Ratios of 4 and 1 at M = 1, and of 0.5 at M = 16."""
    cells = [cell(8, 1, 1, a=4, b=9, dense=2), cell(16, 1, 2, a=3, b=2, dense=16), cell(8, 16, 4, a=2, dense=4)]
    return save(tmp_path / "run.json", cells)


@pytest.mark.parametrize("name", CASES)
def test_every_case_is_checked_and_timed(name, device):
    settings = Settings(device, torch.bfloat16, [(256, 512)], [1, 4], [ExpertShape(4, 2, 256, 256)], [1, 5])
    cells = list(CASES[name].measure(CASES[name], settings))
    assert [each.m for each in cells] == {"moe": [1, 5], "host": [1]}.get(name.split("-")[0], [1, 4])
    for each in cells:
        assert each.case == name
        assert each.errors.keys() == each.microseconds.keys()
        assert 0 < each.errors[OURS] < 3e-3
        assert not each.wrong
        assert min(each.microseconds.values()) > 0
        assert name.startswith("host") or each.share_of_limit > 0


def test_the_default_run_has_every_case(cli, tmp_path):
    result = cli("bench", *TINY, "--device", "cpu", "--json", "--out", tmp_path / "run.json")
    document = json.loads(result.out)
    assert document == json.loads((tmp_path / "run.json").read_text())
    assert document["finished"]
    assert list(dict.fromkeys(each["case"] for each in document["results"])) == list(CASES)
    assert result.err.count(" us; ratio ") == len(document["results"])


@pytest.mark.parametrize("name", [name for name in WHOLE_CASES if name not in SLOW])
def test_whole_cases_run_when_named(name, cli, fresh_dynamo):
    results = json.loads(cli("bench", "--cases", name, "--device", "cpu", "--json").out)["results"]
    assert {each["case"] for each in results} == {name}
    assert all(list(each["microseconds"]).count(OURS) == 1 and each["speedup"] > 0 for each in results)


def test_shapes_alone_choose_the_dense_cases(cli):
    results = json.loads(cli("bench", "--shapes", "40x72", "--rows", "3", "--device", "cpu", "--json").out)["results"]
    assert [each["case"] for each in results] == [name for name in CASES if not name.startswith(("moe", "host"))]


@pytest.mark.parametrize(("flags", "prepared_for"), [((), ["fp8_e4m3:row"]), (("--unprepared",), [])])
def test_weights_are_prepared_for_their_activations_unless_told_not_to(cli, monkeypatch, flags, prepared_for):
    seen = []
    monkeypatch.setattr("narrowcast.bench.contenders.prepare", lambda w, activations: seen.append(activations) or w)
    assert cli("bench", "--cases", "mxfp4-fp8", *TINY, "--device", "cpu", *flags).code == 0
    assert seen == prepared_for


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_wrong_values_fail_the_run_and_earn_no_ratio(cli, monkeypatch, factor):
    monkeypatch.setattr(linear, "linear", lambda *args, **kwargs: nc.linear(*args, **kwargs) * factor)
    result = cli("bench", "--cases", "mxfp4-fp8", *TINY, "--device", "cpu", "--json")
    assert result.code == 1
    assert "narrowcast is wrong for mxfp4-fp8 256x512 M=1" in result.err
    assert "NaN" not in result.out
    assert [each["speedup"] for each in json.loads(result.out)["results"]] == [None, None]


def test_a_stopped_run_keeps_its_finished_cells(cli, monkeypatch, tmp_path):
    def fail_at_four_rows(x, *args, **kwargs):
        if len(x) == 4:
            raise torch.OutOfMemoryError("full")
        return nc.linear(x, *args, **kwargs)

    monkeypatch.setattr(linear, "linear", fail_at_four_rows)
    assert cli("bench", "--cases", "nvfp4", *TINY, "--device", "cpu", "--out", tmp_path / "run.json").code == 1
    assert [each.m for each in load([tmp_path / "run.json"]).cells] == [1]
    assert "stopped before its end" in cli("bench", "--from", tmp_path / "run.json").err


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "run.json"
    write_whole(path, b"old")
    with pytest.raises(TypeError):
        write_whole(path, None)
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"old")]


def test_means_and_losses_are_against_the_fastest_peer(cli, saved):
    document = json.loads(cli("bench", "--from", saved, "--json").out)
    assert [each["speedup"] for each in document["means"]] == pytest.approx([2, 0.5])
    over = {"a": statistics.geometric_mean([4, 1.5]), "b": 3, "dense": 4}
    assert document["means"][0]["over"] == pytest.approx(over)
    assert document["losses"] == {"pair 8x64 M=16": 0.5}
    means, losses = cli("bench", "--from", saved).out.split("Where we lose")
    assert "pair the faster 2.00 0.50 1.26" in " ".join(means.split())
    assert losses.split()[-4:] == ["pair", "8x64", "16", "0.50"]


def test_runs_join_only_on_one_kind_of_card(cli, saved, tmp_path):
    again = save(tmp_path / "again.json", [cell(8, 16, 1, a=3), replace(cell(8, 1, 1, a=5), case="other")])
    assert [each.speedup() for each in load([saved, again]).cells] == [4, 1, 3, 5]
    elsewhere = save(tmp_path / "elsewhere.json", [cell(8, 1, 1, a=1)], "another card")
    assert "differ in their device" in cli("bench", "--from", saved, "--from", elsewhere).err


def test_the_chart_shows_wins_and_losses(cli, saved, tmp_path):
    for name in ("chart.svg", "chart.png"):
        assert cli("bench", "--from", saved, "--chart", tmp_path / name).code == 0
    texts = {each.text for each in ElementTree.parse(tmp_path / "chart.svg").iterfind(".//{*}text")}
    assert {"a card", "A x B", "a and b", "M = 1", "M = 16", "2.00", "1.00 to 4.00", "0.50"} <= texts
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    alone = save(tmp_path / "alone.json", [cell(8, 1, 1)])
    assert "nothing to draw" in cli("bench", "--from", alone, "--chart", tmp_path / "chart.svg").err


def test_the_floor_is_set_by_the_slower_ceiling():
    assert LIMITS.floor(8_000_000, 10**9, torch.bfloat16, None) == (4, "memory")
    assert LIMITS.floor(8_000_000, 10**10, torch.bfloat16, "mxfp8") == (20, "bf16")
    assert LIMITS.floor(8_000_000, 10**10, torch.bfloat16, "fp8_e4m3:row") == (10, "fp8")


def test_only_long_calls_get_short_graphs():
    assert calls_filling_a_graph(50) > 24
    assert calls_filling_a_graph(10_000) == 2


@pytest.mark.parametrize("names", ["ab", "abc", "abcd"])
def test_no_contender_always_follows_the_same_one(names):
    turns = []
    medians({name: lambda name=name: turns.append(name) or 0.0 for name in names})
    rounds = [turns[start : start + len(names)] for start in range(0, len(turns), len(names))]
    pairs = Counter(pair for each in rounds for pair in itertools.pairwise(each))
    assert pairs == dict.fromkeys(itertools.permutations(names, 2), len(rounds) // len(names))


def test_routing_is_seeded_and_a_token_picks_different_experts():
    counts = experts.route(16, 128, 8)
    assert counts.sum() == 128
    assert counts.min() == 0
    assert torch.equal(counts, experts.route(16, 128, 8))
    assert experts.route(5, 4, 4).tolist() == [5] * 4


def test_a_timed_cast_gives_the_same_codes_however_it_divides():
    torch.manual_seed(0)
    _, x, values = activations_for(CASES["mxfp4-fp8"], torch.randn(64, 4096, dtype=torch.bfloat16))
    amax = x.float().abs().amax(-1, keepdim=True)
    theirs = (x.float() * (448 / amax)).to(torch.float8_e4m3fn).float() * (amax / 448)
    torch.testing.assert_close(theirs, values, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "x_strides", "w_strides"),
    [("fp8-mixed", (), ()), ("fp8-row", (1, 1), (1, 1)), ("fp8-block", (1, 8), (1, 4))],
)
def test_scaled_mm_gets_its_operands_in_its_own_order(name, x_strides, w_strides):
    x, w = (
        nc.quantize(torch.randn(8, 512), CASES[name].activations),
        nc.quantize(torch.randn(256, 512), CASES[name].format),
    )
    a, b, a_scales, b_scales = scaled_mm.product(x, w).args
    assert (a.stride(), b.stride(), a_scales.stride(), b_scales.stride()) == ((512, 1), (1, 512), x_strides, w_strides)
    for codes, scales, expected in [(a, a_scales, x.dequantize()), (b, b_scales, w.dequantize().T)]:
        spread = torch.nn.functional.interpolate(torch.atleast_2d(scales)[None, None], codes.shape)[0, 0]
        assert torch.equal(codes.float() * spread, expected)
    assert scaled_mm.takes_rows(w.format, 1) == (name != "fp8-block")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--cases", "fp9"), "the cases are nvfp4, "),
        (("--experts", "8x256x256"), "--experts takes a list"),
        (("--experts", "2x4x256x256"), "more experts than there are"),
        (("--tokens", "0"), "--tokens takes a list"),
        (("--chart", "chart.jpg"), "must end in .svg or .png"),
        (("--out", "absent/run.json"), "a folder that exists"),
        (("--casts", "--chart", "chart.svg"), "--casts does not go with --chart"),
        (("--from", "run.json", "--rows", "1"), "--from does not go with --rows"),
        (("--from", "absent.json"), "absent.json"),
    ],
)
def test_bad_options_are_refused_before_any_timing(cli, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli("bench", *arguments)
    assert result.code == 1
    assert result.err.startswith("error: ")
    assert message in result.err


@pytest.mark.parametrize("text", ["", "[]", '{"cells": []}', '{"results": [{"case": "nvfp4"}]}'])
def test_other_files_are_refused(cli, tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    assert "is not a matmul report" in cli("bench", "--from", tmp_path / "run.json").err
