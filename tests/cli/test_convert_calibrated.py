import json

import pytest
import torch
from checkpoint_helpers import packed, with_tokenizer
from helpers import relative_error

import narrowcast as nc
from narrowcast.calibration.journal import Journal

IDS = torch.randint(48, (8, 32), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def command(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{each}" for each in IDS.flatten().tolist()))
    source = with_tokenizer("base_bf16", tmp_path)
    return ("convert", source, tmp_path / "out", "--calibrate", tmp_path / "text", "--length", 32, "--device", "cpu")


def test_a_stopped_conversion_resumes_and_writes_what_the_function_makes(cli, command, tmp_path, monkeypatch):
    write, written = Journal.write_fit, []

    def stopping(journal, layer, fit):
        write(journal, layer, fit)
        written.append(layer)
        if len(written) == 5:
            raise SystemExit(143)

    monkeypatch.setattr(Journal, "write_fit", stopping)
    command += ("--format", "NVFP4", "--activations", "nvfp4", "--bits", 5.5, "--kv-cache", "fp8_e4m3")
    assert cli(*command).code == 143
    assert not (tmp_path / "out").exists()
    result = cli(*command)
    assert result.code == 0, result.err
    assert "resuming: 5 of 14" in result.err
    assert "only 256 of the 1024 tokens" in result.err
    assert len(written) == 14
    assert not (tmp_path / "out.calibrating").exists()
    assert (tmp_path / "out" / "tokenizer.json").exists()
    settings = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert (settings["format"], settings["kv_cache_scheme"]["num_bits"]) == ("mixed-precision", 8)
    wanted = packed(nc.calibrate(nc.load(command[1], "cpu"), "nvfp4", IDS, "nvfp4", 5.5).state_dict())
    found = packed(nc.load(tmp_path / "out", "cpu").state_dict())
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name].codes, wanted[name].codes) for name in wanted)


def test_transformers_opens_the_result_on_its_own(cli, command, tmp_path):
    from transformers import AutoModelForCausalLM

    result = cli(*command, "--format", "nvfp4", "--skip", "layers.0", "--formats", "down_proj=fp8_e4m3:row")
    assert result.code == 0, result.err
    assert (result.out.count("nvfp4"), result.out.count("fp8_e4m3:row")) == (6, 2)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert nc.evaluate(theirs, IDS, nc.load(tmp_path / "out", "cpu")).kl < 1e-3


@pytest.mark.parametrize("options", [(), ("--activations", "nvfp4")])
@torch.no_grad()
def test_transformers_runs_each_mixed_and_smoothed_layer_as_we_do(cli, command, options, tmp_path):
    """Layer by layer, since 4-bit activations blow up the smallest difference between whole models."""
    from transformers import AutoModelForCausalLM

    assert cli(*command, "--format", "nvfp4", "--bits", 5.5, "--smooth", *options).code == 0
    theirs, errors = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), []
    theirs(IDS)  # its first call unpacks the weights, to bf16
    torch.nn.Module.float(theirs)
    ours = nc.load(tmp_path / "out", "cpu", torch.float32, activations="checkpoint")
    for name, layer in ours.named_modules():
        if hasattr(layer, "weight"):
            twin = theirs.get_submodule(name)
            layer.register_forward_hook(lambda _, args, y, twin=twin: errors.append(relative_error(twin(*args), y)))
    ours(IDS)
    assert len(errors) == 21
    assert max(errors) < 0.01  # FP4 inputs with another scale, or not rounded, are 0.1 off


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "needs a --format"),
        (("--format", "nvfp4", "--bits", 3), "nvfp4 alone takes"),
        (("--format", "nvfp4", "--scale-rule", "mse"), "leave --scale-rule out"),
        (("--format", "nvfp4", "--calibrate", "absent.txt"), "not a file"),
        (("--format", "nvfp4", "--recipe", "best"), "one of default, thorough, distill"),
        (("--format", "mxfp6_e3m2"), "holds only"),
    ],
)
def test_bad_options_leave_nothing_behind(cli, command, options, message, tmp_path):
    result = cli(*command, *options)
    assert result.code == 1
    assert message in result.err
    assert not list(tmp_path.glob("out*"))


def test_bits_needs_calibration(cli, command):
    assert "--bits needs --calibrate" in cli(*command[:3], "--format", "nvfp4", "--bits", 5).err


def test_rotations_are_written_and_run_on_the_fast_path(cli, command, tmp_path):
    result = cli(*command, "--format", "mxfp4", "--rotate")
    assert result.code == 0, result.err
    wanted, found = (
        nc.calibrate(nc.load(command[1], "cpu"), "mxfp4", IDS, rotate=True),
        nc.load(tmp_path / "out", "cpu"),
    )
    assert torch.equal(found(IDS).logits, wanted(IDS).logits)
    greedy = {"inputs": IDS[:1, :8], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(nc.optimize(found.float()).generate(**greedy), wanted.float().generate(**greedy))
