"""What the plugin decides before vLLM builds a model, and the tensors that it then gives it."""

import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
from checkpoint_helpers import CHECKPOINTS
from helpers import ROOT, assert_equal, exact_values, operand

import narrowcast as nc
from narrowcast.checkpoints import dialects
from narrowcast.checkpoints.contents import Contents
from narrowcast.integrations.vllm import checkpoint, hooks
from narrowcast.integrations.vllm.plan import LayerPlan

QKV = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
DOWN, EXPERTS, ROUTER = (f"model.layers.0.mlp.{name}" for name in ("down_proj", "experts", "gate"))


def plan(name, **options):
    return LayerPlan(dialects.read(CHECKPOINTS / name, headers_only=True), options)


def test_a_dense_model_becomes_nvfp4_but_for_its_head_and_routers():
    dense = plan("base_bf16")
    assert [dense.format_of(names) for names in (QKV, [EXPERTS], ["lm_head"], [ROUTER])] == [*["nvfp4"] * 2, None, None]


def test_formats_wins_over_skip():
    dense = plan("base_bf16", format="MXFP4", skip=["layers.0"], formats={"mlp": "mxfp8", "lm_head": "fp8_e4m3"})
    layers = (QKV, [DOWN], [ROUTER], ["lm_head"], ["model.layers.1.self_attn.o_proj"])
    assert [dense.format_of(names) for names in layers] == [None, "mxfp8", None, "fp8_e4m3:tensor", "mxfp4"]
    assert not dense.runs(QKV, None)


def test_a_dense_model_may_quantize_its_activations():
    chooser = plan("base_bf16", activations="FP8_e4m3:row").chooser
    assert chooser.running(None, "linear", "nvfp4", torch.device("cpu")) == ("fp8_e4m3:row", None)


def test_a_quantized_checkpoint_keeps_its_unquantized_layers():
    packed = plan("ct_nvfp4_qwen3moe", format="nvfp4")
    assert packed.format_of([ROUTER]) is packed.format_of(QKV) is None
    assert [packed.runs(names, None) for names in (QKV, [EXPERTS], [ROUTER])] == [True, True, False]
    assert not packed.runs_head("lm_head", None)
    assert packed.runs([f"text.{ROUTER}"], None)  # a name that it does not know
    packed.rename(lambda names: [f"text.{name}" for name in names])
    assert not packed.runs([f"text.{ROUTER}"], None)


def test_a_head_tied_to_a_quantized_embedding_is_packed():
    assert LayerPlan(Contents({"model.embed_tokens.weight": operand("mxfp8", 8, 32)}), {}).runs_head("lm_head", None)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("base_bf16", {"fromat": "nvfp4"}, "no option 'fromat'"),
        ("base_bf16", {"format": "int4"}, "unknown format 'int4'"),
        ("base_bf16", {"activations": "int8"}, "unknown format 'int8'"),
        ("ct_nvfp4", {"activations": "mxfp8"}, "activations must be"),
        ("base_bf16", {"skip": 3}, "skip must be a list"),
        ("base_bf16", {"skip": "qkv_proj"}, "'qkv_proj', in skip or formats, matches no layer"),
        ("base_bf16", {"formats": ["lm_head"]}, "formats must map"),
        ("base_bf16", {"skip": ["k_proj"]}, "vLLM runs these as one layer"),
        ("ct_nvfp4", {"format": "mxfp4"}, "already nvfp4"),
        ("ct_nvfp4", {"formats": {"mlp": "mxfp8"}}, "already nvfp4"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        plan(name, **options).format_of(QKV)


def test_options_must_be_a_mapping():
    with pytest.raises(TypeError, match="must be like"):
        LayerPlan(None, "nvfp4")


@pytest.mark.parametrize("name", ["ct_fp8_static_kv", "modelopt_nvfp4", "ct_nvfp4_qwen3moe"])
def test_every_tensor_is_fed_and_keeps_its_recipe_through_views(name):
    contents = dialects.read(CHECKPOINTS / name)
    streamed = dict(checkpoint.named_weights(contents))
    assert streamed.keys() == contents.tensors.keys() | contents.kv_scales.keys()
    assert contents.recipes
    for key, recipe in contents.recipes.items():
        assert checkpoint.inputs_of(streamed[key].chunk(2)[1].unsqueeze(0).unbind()[0]).recipe is recipe


@pytest.mark.parametrize("name", ["ct_fp8_static_kv", "modelopt_nvfp4", "ct_fp8_block"])
def test_rows_that_a_model_reorders_keep_their_values_and_recipe(name):
    def interleave_q(key, matrix):
        return key, matrix.view(2, -1, matrix.shape[1]).transpose(0, 1).reshape(matrix.shape) if QKV[
            0
        ] in key else matrix

    contents = dialects.read(CHECKPOINTS / name)
    streamed = dict(checkpoint.named_weights(contents))
    q, k = (f"{layer}.weight" for layer in QKV[:2])
    _, moved = checkpoint.with_rows_moved(interleave_q, q, streamed[q])
    assert_equal(exact_values(moved), interleave_q(q, exact_values(streamed[q]))[1])
    assert checkpoint.inputs_of(moved).recipe is contents.recipes[q]
    assert checkpoint.with_rows_moved(interleave_q, k, streamed[k])[1] is streamed[k]


def test_stacks_are_fed_one_matrix_at_a_time():
    stack = operand("nvfp4", 2, 64, 32)
    streamed = dict(checkpoint.named_weights(Contents({f"{EXPERTS}.gate_up_proj": stack})))
    assert list(streamed) == [f"{EXPERTS}.{index}.{part}_proj.weight" for index in range(2) for part in ("gate", "up")]
    assert_equal(torch.cat([*map(exact_values, streamed.values())]), exact_values(stack).flatten(0, 1))
    gpt_oss = dict(checkpoint.named_weights(dialects.read(CHECKPOINTS / "gptoss_mxfp4")))
    assert (gpt_oss[f"{EXPERTS}.3.w13_weight"].shape, gpt_oss[f"{EXPERTS}.3.w2_bias"].shape) == ((192, 64), (64,))


@pytest.mark.parametrize(
    ("name", "message"), [("ct_mxfp4", "is mxfp4"), ("ct_nvfp4a16", "model's is nvfp4 .* with static nvfp4 act")]
)
def test_a_checkpoint_that_cannot_replace_the_running_one_is_refused(name, message):
    old, new = (checkpoint.outline(dialects.read(CHECKPOINTS / each)) for each in ("ct_nvfp4", name))
    checkpoint.check_can_replace(old, checkpoint.outline(dialects.read(CHECKPOINTS / "modelopt_nvfp4")))
    with pytest.raises(nc.CheckpointError, match=message):
        checkpoint.check_can_replace(old, new)


@pytest.fixture
def fake_vllm(monkeypatch):
    """Modules with the methods that the plugin overrides, and a plugin that needs nothing more."""
    modules = {"vllm": SimpleNamespace(__version__="0.99.0")}
    for place, methods in hooks.OVERRIDDEN.items():
        module, _, name = place.partition(":")
        functions = {key: eval(f"lambda self, {', '.join(each.split())}, **more: 0") for key, each in methods.items()}
        modules[module] = SimpleNamespace(**{name: type(name, (), functions)})
    modules["narrowcast.integrations.vllm.plugin"] = SimpleNamespace(NarrowcastConfig=lambda: "the config")
    monkeypatch.setattr(hooks, "import_module", modules.__getitem__)
    return modules


@pytest.mark.parametrize("version", ["0.32.0+cpu", "0.36.1rc1.dev4+g1234", "0.37.0", "1.2.0", "dev"])
def test_a_version_with_our_hooks_is_tried(version, fake_vllm):
    fake_vllm["vllm"].__version__ = version
    assert hooks.load_plugin() == "the config"


@pytest.mark.parametrize("version", ["0.31.9", "0.4.0"])
def test_older_versions_are_refused(version, fake_vllm):
    fake_vllm["vllm"].__version__ = version
    with pytest.raises(nc.UnsupportedError, match=f"needs vLLM 0.32 or later, but this is {version}"):
        hooks.load_plugin()


def test_a_changed_or_missing_hook_is_named(fake_vllm):
    method = fake_vllm["vllm.model_executor.layers.linear"].LinearMethodBase
    method.apply = lambda self, layer, x, bias, residual: 0
    with pytest.raises(nc.UnsupportedError, match=r"0\.99\.0 has changed.*apply takes \(layer, x, bias, residual\)"):
        hooks.load_plugin()
    del method.tie_weights
    with pytest.raises(nc.UnsupportedError, match=r"0\.99\.0 has changed.*tie_weights"):
        hooks.load_plugin()


def test_layers_that_vllm_reads_itself_are_decoded():
    plan = LayerPlan(None, {"decode": ["o_proj"]})
    names = ["kv_b_proj", "wo_a", "o_proj", "q_proj"]
    assert [plan.decodes([f"model.layers.0.self_attn.{name}"]) for name in names] == [True, True, True, False]


def test_loading_the_entry_point_imports_nothing():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    module, function = points["vllm.general_plugins"]["narrowcast"].split(":")
    code = f"import sys; from {module} import {function}; assert not {{'torch', 'narrowcast'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rotations_are_refused_by_name():
    with pytest.raises(nc.UnsupportedError, match=r"up_proj\.input_rotation is a rotation"):
        LayerPlan(Contents({"mlp.up_proj.input_rotation": torch.eye(16)}), {})
