"""`supports`, and the dispatcher that shares its table."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import ALL_FORMATS, assert_linear_close, needs_gpu, randn

import narrowcast as nc
from narrowcast import targets
from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels import triton_backend
from narrowcast.kernels.common.encoding import convert_method, encoding_of
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.ops.supports import answer
from narrowcast.runtime import dispatch, selection
from narrowcast.targets import GPU_TARGETS, TARGETS

VERSIONS = ["3.6", "3.7", "3.8", "3.9"]


def native_on(x, w, triton="3.8"):
    return {name for name in TARGETS if nc.supports("linear", x, w, target=name, triton=triton).level == "native"}


BLACKWELL = {"sm_100", "sm_103", "sm_110", "sm_120", "sm_121"}


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [
        ("fp8_e4m3", "fp8_e4m3:128x128", {"sm_89", "sm_90", *BLACKWELL, "gfx942", "gfx950", "gfx1200", "gfx1201"}),
        ("fp8_e5m2:row", "fp8_e4m3", {"sm_89", "sm_90", *BLACKWELL, "gfx942", "gfx950", "gfx1200", "gfx1201"}),
        ("fp8_e4m3fnuz", "fp8_e5m2fnuz", {"gfx942"}),
        ("fp8_e4m3fnuz:row", "fp8_e4m3:row", {"gfx942"}),
        ("fp8_e4m3:row", "mxfp4", set()),
        ("mxfp8", "mxfp8", {*BLACKWELL, "gfx950"}),
        ("mxfp4", "mxfp4", {*BLACKWELL, "gfx950"}),
        ("mxfp8", "mxfp4", {"sm_100", "sm_103", "sm_110", "gfx950"}),
        ("nvfp4", "nvfp4", BLACKWELL),
        ("bf16", "nvfp4", set()),
        ("mxfp4", "nvfp4", set()),
    ],
)
def test_where_a_pair_is_native(x, w, expected):
    assert native_on(x, w) == expected


def test_every_request_has_an_answer_on_every_chip():
    pairs = list(itertools.product(["bf16", "fp16", "fp32", *ALL_FORMATS], ALL_FORMATS))
    for name, triton, pair in itertools.product(GPU_TARGETS, VERSIONS, pairs):
        found = nc.supports("linear", *pair, target=name, triton=triton, rows=16)
        on_gpu = (name, triton) != ("sm_110", "3.6")
        assert found
        assert (found.level != "reference") == on_gpu
        assert name in found.reason
        assert (found.evidence == "run") == (name == "sm_90")


@pytest.mark.parametrize(
    ("target", "formats", "level", "reason"),
    [
        ("sm_110", ("bf16", "nvfp4"), "reference", "needs Triton 3.7"),
        ("sm_121", ("nvfp4", "nvfp4"), "emulated", "needs Triton 3.8"),
        ("gfx942", ("fp8_e4m3fnuz", "fp8_e5m2fnuz"), "emulated", "3.7 (3.6 picks a wrong instruction)"),
        ("gfx942", ("fp8_e4m3fnuz", "fp8_e4m3fnuz"), "native", "FP8 matrix instruction"),
        ("sm_120", ("mxfp8", "mxfp4"), "emulated", "a later Triton"),
    ],
)
def test_the_reason_names_the_triton_that_can(target, formats, level, reason):
    found = nc.supports("linear", *formats, target=target, triton="3.6.0")
    assert found.level == level
    assert reason in found.reason


def test_an_unproven_triton_gets_the_reference():
    found = nc.supports("linear", "nvfp4", target="sm_90", triton="3.10")
    assert (found.level, found.kernel) == ("reference", "reference")
    assert "3.6 to 3.9" in found.reason


def test_a_meaningless_request_is_falsy():
    for request in [("linear", "nvfp4", "bf16"), ("quantize", "nvfp4", "mxfp8"), ("dequantize", "bf16")]:
        assert not nc.supports(*request)
        assert nc.supports(*request).level == "unsupported"


@pytest.mark.parametrize(
    ("request_", "options", "listed"),
    [
        (("linear", "bf16", "nvfp4"), {"target": "sm_91"}, "sm_75, .*gfx1201, .*cpu"),
        (("linear", "bf16", "fp4"), {}, "mxfp4, nvfp4, bf16"),
        (("matmul", "bf16", "nvfp4"), {}, "linear, quantize"),
    ],
)
def test_an_unknown_name_lists_the_valid_ones(request_, options, listed):
    with pytest.raises(ValueError, match=listed):
        nc.supports(*request_, **options)


@pytest.fixture
def pretend_gpus(monkeypatch, fresh_stores):
    """Devices cuda:0, cuda:1 and so on report these architectures."""

    def pretend(*names):
        def properties(index):
            digits = names[index].removeprefix("sm_")
            capability = {"major": digits[:-1], "minor": digits[-1]}
            return SimpleNamespace(
                **capability, gcnArchName=names[index], multi_processor_count=8, shared_memory_per_block_optin=99 << 10
            )

        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.version, "hip", "7.0" if names[0].startswith("gfx") else None)
        return [targets.target_of(torch.device("cuda", index)) for index in range(len(names))]

    monkeypatch.setattr(
        os, "environ", {name: value for name, value in os.environ.items() if name != "NARROWCAST_TARGET"}
    )
    return pretend


@pytest.mark.parametrize(
    ("name", "alike"),
    [
        ("sm_88", "sm_87"),
        ("sm_101", "sm_100"),
        ("sm_130", "sm_86"),
        ("gfx1102", "gfx1101"),
        ("gfx1150", "gfx1151"),
        ("gfx941", "gfx942"),
    ],
)
def test_an_unlisted_chip_takes_its_familys_kernels_on_trial(name, alike, pretend_gpus):
    (chip,) = pretend_gpus(name)
    assert (chip.name, chip.features) == (name, TARGETS[alike].features)
    assert chip.shared_kib <= 99
    found = answer("linear", ("bf16", "nvfp4"), chip)
    assert (found.level, found.evidence) == ("emulated", None)
    assert f"takes {alike}'s kernels" in found.reason


@pytest.mark.parametrize("name", ["sm_70", "gfx906", "gfx90c"])
def test_a_chip_without_a_family_still_works_and_warns_once(name, pretend_gpus, monkeypatch):
    (chip,) = pretend_gpus(name)
    x, w = randn(3, 64), nc.quantize(randn(8, 64), "nvfp4")
    monkeypatch.setattr(dispatch, "target_of", lambda device: chip)
    with pytest.warns(UserWarning, match=f"plain PyTorch .* {name} is not a listed target") as caught:
        y, _ = nc.linear(x, w), nc.linear(x, w, activations="mxfp8")
        assert_linear_close(y, x, w)
    assert len(caught) == 1


def test_a_gpu_runs_a_lesser_chips_entries(pretend_gpus):
    os.environ["NARROWCAST_TARGET"] = "SM_86"
    (chip,) = pretend_gpus("sm_90")
    assert (chip.name, chip.shared_kib, chip.processors, chip.overlaps_launches) == ("sm_86", 99, 8, False)
    assert os.environ["DISABLE_MMA_V3"] == "1"
    assert selection.serving_entries("linear", ("bf16", "nvfp4"), chip) == selection.serving_entries(
        "linear", ("bf16", "nvfp4"), TARGETS["sm_86"]
    )
    assert "this sm_90 stands in for sm_86" in answer("linear", ("bf16", "nvfp4"), chip).reason


@pytest.mark.parametrize(
    ("real", "asked", "message"),
    [
        ("sm_86", "sm_80", "has 99 KiB of shared memory, not 163"),
        ("sm_80", "sm_89", "lacks fp8"),
        ("sm_90", "sm_120", "lacks block scales"),
        ("sm_100", "sm_90", "lacks wgmma"),
        ("sm_90", "gfx942", "lacks hip"),
        ("sm_90", "a100", "must name one of sm_75"),
        ("sm_90", "Ampere", "must name one of"),
        ("sm_90", "cpu", "must name one of"),
    ],
)
def test_a_gpu_refuses_what_it_cannot_run(real, asked, message, pretend_gpus):
    os.environ["NARROWCAST_TARGET"] = asked
    with pytest.raises(nc.NarrowcastError, match=f"NARROWCAST_TARGET={asked} .*{message}"):
        pretend_gpus(real)
    assert "DISABLE_MMA_V5" not in os.environ


def test_an_epilogue_converts_as_the_cast_does():
    for name, format in itertools.product(GPU_TARGETS, FORMATS.values()):
        cast = selection.entries_for("quantize", ("bf16", format.name), TARGETS[name])[0]
        assert convert_method(format, TARGETS[name]) == cast.method


def test_sm_12x_is_not_a_superset_of_sm_100():
    assert {"sm_100", "sm_120"} & native_on("mxfp8", "mxfp4") == {"sm_100"}


def test_fnuz_is_chosen_by_the_device_and_on_gfx942_only(pretend_gpus):
    chips = pretend_gpus("gfx950:sramecc+:xnack-", "gfx942:sramecc+:xnack-", "gfx90a")
    assert [(chip.name, chip.fp8) for chip in chips] == [("gfx950", "ocp"), ("gfx942", "fnuz"), ("gfx90a", None)]
    assert [name for name, chip in TARGETS.items() if encoding_of(FORMATS["fp8_e4m3fnuz:row"], chip).hardware_type] == [
        "gfx942"
    ]
    assert not encoding_of(FORMATS["fp8_e4m3:row"], TARGETS["gfx942"]).hardware_type


def test_the_choice_and_the_launch_follow_the_tensors_device(pretend_gpus, monkeypatch):
    pretend_gpus("sm_80", "sm_90")
    current, launched = [0], []

    @contextlib.contextmanager
    def on_device(device):
        current.append(device.index)
        yield
        current.pop()

    def plan(call, entry, target, tile):
        return [SimpleNamespace(run=lambda: launched.append((entry.name, current[-1])))]

    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(dispatch, "_is_trusted", lambda *_: True)
    monkeypatch.setattr(triton_backend, "compile_together", list)
    monkeypatch.setattr(Entry, "load", lambda _: SimpleNamespace(plan=plan, choose_tile=lambda *_: None))
    formats = ("fp8_e4m3:row", "fp8_e4m3:row")
    call = SimpleNamespace(
        op="linear",
        formats=formats,
        layout="canonical",
        variant=LinearVariant("linear", formats),
        device=torch.device("cuda:1"),
    )
    call.rows = 1
    dispatch.run(call)
    assert launched == [("hopper_fp8", 1)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_operands_on_a_gpu_that_is_not_current():
    x, w = randn(4, 512, device="cuda:1"), nc.prepare(nc.quantize(randn(144, 512, device="cuda:1"), "nvfp4"))
    with torch.cuda.device(0):
        assert_linear_close(nc.linear(x, w), x, w)
        with pytest.raises(ValueError, match="x is on cuda:0, but w is on cuda:1"):
            nc.linear(x.to("cuda:0"), w)


@pytest.mark.parametrize("format", ["fp8_e4m3:row", "mxfp8", "nvfp4"])
def test_a_compiled_layer_holds_no_float8_tensor(format, fresh_dynamo):
    """Inductor could not build a kernel that touches one below sm_89."""
    from torch._dynamo.backends.common import aot_autograd

    dtypes = set()

    def inspect(graph, inputs):
        values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
        dtypes.update(value.dtype for value in values if isinstance(value, torch.Tensor))
        return graph.forward

    layer = nc.quantize_model(torch.nn.Linear(64, 8, dtype=torch.bfloat16), format, format)
    with torch.no_grad():
        torch.compile(lambda x: layer(x * 2).relu(), backend=aot_autograd(fw_compiler=inspect), fullgraph=True)(
            randn(3, 64)
        )
    assert torch.uint8 in dtypes
    assert dtypes <= {torch.uint8, torch.bfloat16, torch.float32}


def run_python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_op_works_on_cpu_and_meta_without_triton():
    run_python("""
import sys
sys.modules["triton"] = None
import torch, narrowcast as nc
from narrowcast.formats.catalog import FORMATS
for device in ("cpu", "meta"):
    for format in FORMATS:
        x = torch.ones(3, 40, device=device)
        w = nc.prepare(nc.quantize(x, format))
        rows, _ = nc.quantize_both(x, format)
        normed, gated = nc.rms_norm_quantize(x, x[0], format, eps=0), nc.silu_mul_quantize(x * 32, format, up=x / 32)
        products = [nc.linear(each, w) for each in (x, rows, normed, gated)]
        for y in (*products, nc.linear(x, w, activations=format), x @ w.dequantize().T):
            assert y.shape == (3, 3) and (y.is_meta or torch.allclose(y, torch.tensor(40.0)))
assert nc.supports("linear", "nvfp4", target="avx2").level == "emulated"
assert nc.supports("linear", "fp8_e4m3", "fp8_e4m3", target="sm_90").level == "native"
""")


def test_import_and_supports_load_no_kernel():
    run_python("""
import sys, torch, narrowcast as nc
assert "triton" not in sys.modules and "transformers" not in sys.modules
assert nc.supports("linear", "nvfp4", target="sm_90").kernel == "hopper_gemv"
assert not [name for name, module in sys.modules.items() if "narrowcast" in name and {"tl", "gl"} & set(vars(module))]
assert not torch.cuda.is_initialized()
""")


def test_the_support_command(cli):
    records = json.loads(cli("support", "--target", "GFX942", "--triton", "3.7", "--json").out)
    assert [record["formats"][1] for record in records if record["level"] == "native"][:4] == [
        "fp8_e4m3",
        "fp8_e5m2",
        "fp8_e4m3fnuz",
        "fp8_e5m2fnuz",
    ]
    assert all(name in cli("support").out for name in TARGETS)
    assert "hopper_fp8" in cli("support", "--target", "sm_90").out
    assert "the targets are sm_75" in cli("support", "--target", "h100").err


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("sm_90", ["sm_90"]),
        ("Ampere", ["sm_80", "sm_86"]),
        (">=sm_89, <sm_103", ["sm_89", "sm_90", "sm_100"]),
        (">12.0", ["sm_121"]),
        (">gfx90a,<=gfx1100", ["gfx942", "gfx950", "gfx1100"]),
    ],
)
def test_architecture_predicates(spec, expected):
    assert [name for name in TARGETS if nc.is_arch(spec, target=name)] == expected


def test_a_typo_in_a_predicate_shows_on_every_chip():
    for spec in ("sm90x", ">=sm_89,sm_90"):
        with pytest.raises(ValueError, match="is not a"):
            nc.is_arch("cpu", spec, target="cpu")


@needs_gpu
def test_supports_names_the_kernel_that_runs():
    x = randn(18, 512, device="cuda")
    for x_format, format in [(None, "nvfp4"), (None, "mxfp8"), ("fp8_e4m3:row", "fp8_e5m2:row")]:
        w = nc.prepare(nc.quantize(randn(144, 512, device="cuda"), format), x_format)
        with dispatch.record_kernels() as used:
            nc.linear(x, w, activations=x_format)
        assert [entry.name for entry in used if entry.op == "linear"] == [
            nc.supports("linear", x_format or "bf16", format, rows=len(x)).kernel
        ]
