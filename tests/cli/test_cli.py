import json

import narrowcast as nc


def test_version(cli):
    assert cli("--version") == (0, f"narrowcast {nc.__version__}\n", "")


def test_a_usage_error_is_one_line(cli):
    assert cli("generate", "model") == (2, "", "error: Missing option '--prompt'.\n")


def test_bench(cli, device):
    command = ("bench", "--format", "nvfp4", "--shapes", "256x512", "--rows", "1,3", "--device", device)
    cells = json.loads(cli(*command, "--json").out)["results"]
    assert [(cell["n"], cell["k"], cell["m"]) for cell in cells] == [(256, 512, 1), (256, 512, 3)]
    assert all(len(cell["microseconds"]) >= 2 and min(cell["microseconds"].values()) > 0 for cell in cells)
    assert "256x512" in cli(*command).out
    assert "--shapes takes a list" in cli("bench", "--shapes", "256").err


def test_bench_of_the_casts(cli, device):
    command = ("bench", "--casts", "--format", "fp8_e4m3", "--shapes", "32x256", "--device", device)
    assert [line.split()[0] for line in cli(*command).out.splitlines() if "32x256" in line] == ["rows", "silu_mul"]
    assert "covers fp8_e4m3" in cli("bench", "--casts", "--format", "mxfp6_e2m3").err
