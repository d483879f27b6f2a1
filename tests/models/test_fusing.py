import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoint_helpers import CHECKPOINTS, logits, packed, saved_in, tiny
from helpers import assert_equal, randn, relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel

import narrowcast as nc
from narrowcast.formats.layouts import in_layout
from narrowcast.models import fusing
from narrowcast.models import packed as packed_module
from narrowcast.models.linear import KNOWN_OUTPUTS
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.tensor import stored_parts, wrap

UNSHARED = CHECKPOINTS / "modelopt_nvfp4_unshared"


def matmuls(model):
    with record_kernels() as used:
        logits(model)
    return sum(count for entry, count in used.items() if entry.op == "linear")


def held_bytes(model):
    weights = [
        *packed(model.state_dict()).values(),
        *(each.joined for each in model.modules() if hasattr(each, "joined")),
    ]
    storages = [part.untyped_storage() for weight in weights for part in stored_parts(weight).tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def through_half(model):
    model.model.layers.half().float()  # not the rotary frequencies, which would stay rounded
    return model


def llama(format="nvfp4", fuse=True, device="cpu", seed=0, **settings):
    model = tiny("llama", seed, hidden_size=128, intermediate_size=128, head_dim=64, **settings)
    return nc.quantize_model(model, format, device=device, fuse=fuse)


@pytest.mark.parametrize("activations", [None, "checkpoint"])
@pytest.mark.parametrize("name", ["modelopt_nvfp4_unshared", "ct_fp8_static_kv", "hf_fp8_block", "ct_mxfp4"])
@pytest.mark.filterwarnings("ignore:.*different NVFP4 global scales")
def test_fused_equals_separate_and_saves_the_same_file(name, activations, device, tmp_path):
    fused, apart = (nc.load(CHECKPOINTS / name, device, torch.float32, activations, fuse=on) for on in (True, False))
    assert (matmuls(fused), matmuls(apart)) == (4 * len(apart.model.layers), 7 * len(apart.model.layers))
    assert fused.state_dict().keys() == apart.state_dict().keys()
    for key, weight in packed(apart.state_dict()).items():
        assert_equal(fused.get_parameter(key).codes, weight.codes)
        assert_equal(fused.get_parameter(key).dequantize(), weight.dequantize())
    x, parent = randn(5, 128, dtype=torch.float32, device=device), fused.model.layers[0].mlp
    separate = apart.model.layers[0].mlp
    assert relative_error(parent.multiply(x), torch.cat([separate.gate_proj(x), separate.up_proj(x)], 1)) < 1e-5
    if activations is None:  # else a last bit can flip the rounding of a later input
        assert relative_error(logits(fused), logits(apart)) < 1e-5
    for label, model in (("fused", fused), ("apart", apart)):
        nc.save(model, tmp_path / label)
    assert saved_in(tmp_path / "fused") == saved_in(tmp_path / "apart")


def test_gate_and_up_with_global_scales_1_and_2_14(device):
    model, x = llama(fuse=False, device=device), randn(3, 128, dtype=torch.float32, device=device)
    mlp = model.model.layers[0].mlp
    for layer, scale in ((mlp.gate_proj, 1.0), (mlp.up_proj, 2.14)):
        layer.weight.copy_(nc.quantize(100 * layer.weight.dequantize(), "nvfp4", scale=scale))
    up, expected = mlp.up_proj.weight.clone(), mlp(x)
    fusing.fuse_layers(model)
    assert_equal(mlp.joined.codes[128:], up.codes)
    assert_equal(mlp.joined.dequantize()[128:], up.dequantize())
    assert relative_error(mlp(x), expected) < 1e-5


@pytest.fixture(params=["usual", "fragments"])
def order(request, monkeypatch):
    """Hopper's order of storage, on any machine. The reference reads it too."""

    def prepare(w, activations):
        parts = stored_parts(w)
        return w if parts.layout == "fragments" else wrap(in_layout(parts, "fragments"), -1, w.dtype)

    if request.param == "fragments":
        for module in (fusing, packed_module):
            monkeypatch.setattr(module, "prepare", prepare)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_weights_exist_once_through_moves_copies_and_loads(format, order, device):
    model, other = (
        llama(format, device=device, attention_bias=True, mlp_bias=True),
        llama(format, False, device, 1, attention_bias=True, mlp_bias=True),
    )
    size = held_bytes(model)
    assert size < 1.1 * held_bytes(other)
    for change in (through_half, copy.deepcopy, lambda m: m.cpu().to(device)):
        model = change(model)
        assert (matmuls(model), held_bytes(model)) == (4, size)
    joined = model.model.layers[0].self_attn.joined
    for assign in (False, True):
        model.load_state_dict(other.state_dict(), assign=assign)
        assert (model.model.layers[0].self_attn.joined is joined) != assign  # a captured graph sees the new weights
        assert (matmuls(model), held_bytes(model)) == (4, size)
        assert relative_error(logits(model), logits(other)) < 1e-5


def test_hooks_and_replaced_weights_take_effect():
    def shift(x):
        x += 1

    models, other = (llama(), llama(fuse=False)), llama(fuse=False, seed=1).model.layers[0]
    changes = [
        lambda layer: layer.mlp.up_proj.register_forward_hook(lambda module, args, out: out * 2),
        lambda layer: layer.self_attn.v_proj.register_forward_pre_hook(lambda module, args: args[0] + 1),
        lambda layer: layer.self_attn.k_proj.register_forward_pre_hook(lambda module, args: args[0].mul_(2)),
        lambda layer: layer.self_attn.q_proj.register_forward_hook(lambda module, args, out: shift(args[0].data)),
        lambda layer: layer.self_attn.q_proj.weight.copy_(other.self_attn.q_proj.weight),
        lambda layer: setattr(layer.self_attn.k_proj, "weight", other.self_attn.k_proj.weight),
    ]
    for change in changes:
        before = logits(models[0])
        for model in models:
            change(model.model.layers[0])
        assert relative_error(*map(logits, models)) < 1e-5 < relative_error(logits(models[0]), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.self_attn.v_proj, "activation_scale", torch.tensor(1e-4)),
        lambda layer: layer.self_attn.v_proj.activation_scale.fill_(1e-4),
        lambda layer: setattr(layer.mlp.up_proj, "activations", "nvfp4"),
        lambda layer: setattr(layer.mlp.up_proj, "bias", torch.nn.Parameter(torch.ones(128))),
        lambda layer: setattr(layer.self_attn.q_proj, "bias", torch.nn.Parameter(torch.ones(256))),
        lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
        lambda layer: setattr(layer.mlp.up_proj, "forward", torch.tanh),
    ],
)
def test_a_fused_layer_does_not_go_stale(change):
    fused, apart = models = [nc.quantize_model(llama(fuse=False), "nvfp4", "fp8_e4m3") for _ in range(2)]
    for model in models:
        for layer in model.model.layers.modules():
            if hasattr(layer, "activation_scale"):
                layer.activation_scale = torch.tensor(0.05)
    fusing.fuse_layers(fused)
    before = logits(fused)
    assert matmuls(fused) == 4
    for model in models:
        change(model.model.layers[0])
    assert relative_error(logits(fused), logits(apart)) < 1e-5 < relative_error(logits(fused), before)


def test_threads_do_not_see_each_others_results():
    model, both_inside = llama().requires_grad_(False), threading.Barrier(2)
    inputs = [torch.arange(8)[None], torch.arange(8, 16)[None]]
    expected = [model(ids).logits for ids in inputs]
    layer, handed_back = model.model.layers[0].self_attn.k_proj, []

    def wait(module, args):
        both_inside.wait(60)
        handed_back.append(module in dict(getattr(args[0], KNOWN_OUTPUTS)))

    layer.register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        for found, wanted in zip(pool.map(lambda ids: model(ids).logits, inputs), expected, strict=True):
            assert_equal(found, wanted)
    assert handed_back == [True, True]


@pytest.mark.parametrize(
    ("model_type", "is_inside"),
    [
        ("olmo2", True),
        ("granite", True),
        ("gemma2", False),  # GELU
        ("seed_oss", False),  # dropout follows
        ("bitnet", False),  # a norm comes before down_proj
    ],
)
def test_any_mlp_with_the_usual_formula_has_its_gate_inside_the_matmul(model_type, is_inside, monkeypatch):
    fused, apart = (nc.quantize_model(tiny(model_type), "nvfp4", fuse=on) for on in (True, False))
    epilogues, multiply = [], fusing.multiply
    monkeypatch.setattr(fusing, "multiply", lambda *args: epilogues.append(args[2]) or multiply(*args))
    assert relative_error(logits(fused), logits(apart)) < 1e-5
    assert epilogues == [None, "silu_mul" if is_inside else None]


def test_layers_that_differ_stay_apart():
    model = tiny("llama")
    nc.quantize_model(model.model.layers[0].self_attn.k_proj, "mxfp8")
    nc.quantize_model(model, "nvfp4", skip=["lm_head", "k_proj"], fuse=True)
    assert matmuls(model) == 6


def test_lora_on_fused_layers(device):
    import peft

    results = []
    for fuse in (True, False):
        settings = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(llama(fuse=fuse, device=device), settings)
        out = model(torch.arange(8, device=device)[None]).logits
        gradients = torch.autograd.grad(out.square().sum(), [each for each in model.parameters() if each.requires_grad])
        assert matmuls(model) == (4 if fuse else 7)
        results.append([out, *gradients, logits(nc.merge_lora(model, dense=True)[0])])
    assert max(map(relative_error, *results)) < 1e-4


def test_a_fused_model_compiles_to_one_graph(device, fresh_dynamo):
    model = llama(device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with sdpa_kernel(SDPBackend.MATH):  # under the compiler transformers makes a mask, which may pick another kernel
        assert_equal(logits(compiled), logits(model))
        assert matmuls(compiled) == 4
