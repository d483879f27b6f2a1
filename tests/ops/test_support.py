"""The gate, and the dispatcher that shares its table."""

import contextlib
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import ALL_FORMATS, ROOT, assert_linear_close, needs_gpu, randn

import narrowcast as nc
from narrowcast import targets
from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.common.encoding import encoding_of
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.samples import sample_call
from narrowcast.proof.support_table import refreshed
from narrowcast.runtime import dispatch, runner, selection
from narrowcast.targets import TARGETS

VERSIONS = ["3.6", "3.7", "3.8"]


def native_on(x, w, triton="3.8"):
    return {name for name in TARGETS if nc.supports("linear", x, w, target=name, triton=triton).level == "native"}


BLACKWELL = {"sm_100", "sm_103", "sm_110", "sm_120", "sm_121"}


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [
        ("fp8_e4m3", "fp8_e4m3:128x128", {"sm_89", "sm_90", *BLACKWELL, "gfx942", "gfx950", "gfx1201"}),
        ("fp8_e5m2:row", "fp8_e4m3", {"sm_89", "sm_90", *BLACKWELL, "gfx942", "gfx950", "gfx1201"}),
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
    for name, triton, pair in itertools.product(TARGETS, VERSIONS, pairs):
        found = nc.supports("linear", *pair, target=name, triton=triton, rows=16)
        on_gpu = name != "cpu" and (name, triton) != ("sm_110", "3.6")
        assert found
        assert (found.level != "reference") == on_gpu
        assert name in found.reason
        assert (found.evidence == "run") == (name in ("cpu", "sm_90"))


@pytest.mark.parametrize(
    ("target", "formats", "level", "reason"),
    [
        ("sm_110", ("bf16", "nvfp4"), "reference", "needs Triton 3.7"),
        ("sm_121", ("nvfp4", "nvfp4"), "emulated", "needs Triton 3.8"),
        ("gfx942", ("fp8_e4m3fnuz", "fp8_e5m2fnuz"), "emulated", "3.7 (3.6 picks a wrong instruction)"),
        ("gfx942", ("fp8_e4m3fnuz", "fp8_e4m3fnuz"), "native", "FP8 matrix instruction"),
        ("sm_120", ("mxfp8", "mxfp4"), "emulated", "a Triton after 3.8"),
    ],
)
def test_the_reason_names_the_triton_that_can(target, formats, level, reason):
    found = nc.supports("linear", *formats, target=target, triton="3.6.0")
    assert found.level == level
    assert reason in found.reason


def test_an_unproven_triton_gets_the_reference():
    found = nc.supports("linear", "nvfp4", target="sm_90", triton="3.9")
    assert (found.level, found.kernel) == ("reference", "reference")
    assert "3.6 to 3.8" in found.reason


def test_a_meaningless_request_is_falsy():
    for request in [("linear", "nvfp4", "bf16"), ("quantize", "nvfp4", "mxfp8"), ("dequantize", "bf16")]:
        assert not nc.supports(*request)
        assert nc.supports(*request).level == "unsupported"


@pytest.mark.parametrize(
    ("request_", "options", "listed"),
    [
        (("linear", "bf16", "nvfp4"), {"target": "sm_91"}, "sm_75, .*gfx1201, cpu"),
        (("linear", "bf16", "fp4"), {}, "mxfp4, nvfp4, bf16"),
        (("matmul", "bf16", "nvfp4"), {}, "linear, quantize"),
    ],
)
def test_an_unknown_name_lists_the_valid_ones(request_, options, listed):
    with pytest.raises(ValueError, match=listed):
        nc.supports(*request_, **options)


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Devices cuda:0, cuda:1 and so on report these architectures."""

    def pretend(*names):
        def properties(index):
            digits = names[index].removeprefix("sm_")
            capability = {"major": digits[:-1], "minor": digits[-1]}
            return SimpleNamespace(**capability, gcnArchName=names[index], multi_processor_count=8)

        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.version, "hip", "7.0" if names[0].startswith("gfx") else None)
        return [targets.target_of(torch.device("cuda", index)) for index in range(len(names))]

    targets._gpu_target.cache_clear()
    yield pretend
    targets._gpu_target.cache_clear()


def test_a_newer_chip_inherits_nothing_and_still_works(pretend_gpus):
    (chip,) = pretend_gpus("sm_130")
    call = sample_call(Variant("linear", ("nvfp4", "nvfp4"), 64, 8), 3, torch.device("cpu"))
    entry = selection.serving_entries("linear", call.formats, chip)[0]
    runner.run_entry(entry, call, chip)
    assert entry.level == "reference"
    assert call.out.isfinite().all()


def test_sm_12x_is_not_a_superset_of_sm_100():
    assert {"sm_100", "sm_120"} & native_on("mxfp8", "mxfp4") == {"sm_100"}


def test_fnuz_is_chosen_by_the_device_and_on_gfx942_only(pretend_gpus):
    chips = pretend_gpus("gfx950:sramecc+:xnack-", "gfx942:sramecc+:xnack-", "gfx90a")
    assert [(chip.name, chip.fp8) for chip in chips] == [("gfx950", "ocp"), ("gfx942", "fnuz"), ("gfx90a", None)]
    assert [name for name, chip in TARGETS.items() if encoding_of(FORMATS["fp8_e4m3fnuz:row"], chip).hardware_type] == [
        "gfx942"
    ]
    assert not encoding_of(FORMATS["fp8_e4m3:row"], TARGETS["gfx942"]).hardware_type


def test_the_gate_and_the_launch_follow_the_tensors_device(pretend_gpus, monkeypatch):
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
    monkeypatch.setattr(runner, "_compiled", set())
    monkeypatch.setattr(runner, "compile_together", list)
    monkeypatch.setattr(Entry, "load", lambda _: SimpleNamespace(plan=plan, choose_tile=lambda *_: None))
    formats = ("fp8_e4m3:row", "fp8_e4m3:row")
    call = SimpleNamespace(
        op="linear",
        formats=formats,
        layout="canonical",
        variant=Variant("linear", formats),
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
assert nc.supports("linear", "nvfp4", target="cpu").level == "reference"
assert nc.supports("linear", "fp8_e4m3", "fp8_e4m3", target="sm_90").level == "native"
""")


def test_import_and_supports_load_no_kernel():
    run_python("""
import sys, torch, narrowcast as nc
assert "triton" not in sys.modules and "transformers" not in sys.modules
assert nc.supports("linear", "nvfp4", target="sm_90").kernel == "hopper_fp4"
assert not [name for name in sys.modules if ".kernels.hopper" in name or ".kernels.portable" in name]
assert not torch.cuda.is_initialized()
""")


def test_the_table_in_the_docs_is_current():
    page = (ROOT / "docs" / "support.md").read_text()
    assert "| sm_90 |" in page
    assert page == refreshed(page), "run `make docs`"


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
def test_the_gate_names_the_kernel_that_runs():
    x = randn(18, 512, device="cuda")
    for x_format, format in [(None, "nvfp4"), (None, "mxfp8"), ("fp8_e4m3:row", "fp8_e5m2:row")]:
        w = nc.prepare(nc.quantize(randn(144, 512, device="cuda"), format), x_format)
        with dispatch.record_kernels() as used:
            nc.linear(x, w, activations=x_format)
        assert [entry.name for entry in used if entry.op == "linear"] == [
            nc.supports("linear", x_format or "bf16", format).kernel
        ]
