import copy
import threading
import warnings

import pytest
import torch
from checkpoint_helpers import packed, tiny
from helpers import needs_gpu
from model_sweep import build
from torch import nn

import narrowcast as nc
from narrowcast.calibration import calibrate as calibrating

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def ids(seed=0, count=16, length=32):
    return torch.randint(48, (count, length), generator=torch.Generator().manual_seed(seed))


def kl(model, dense):
    return nc.evaluate(model, ids(1, 8), dense).kl


def values(model):
    state = model.state_dict()
    return {
        name: each.cpu().clone()
        for name, each in (state | {n: q.dequantize() for n, q in packed(state).items()}).items()
    }


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def bits_of(model):
    weights = packed(model.state_dict()).values()
    return 8 * sum(each.nbytes for each in weights) / sum(each.numel() for each in weights)


@pytest.mark.parametrize(
    ("kind", "settings", "format", "activations"),
    [
        ("llama", {}, "nvfp4", None),
        ("llama", {}, "mxfp4", None),
        ("llama", {}, "mxfp6_e2m3", None),
        ("llama", {}, "fp8_e4m3:row", None),
        ("llama", {}, "nvfp4", "nvfp4"),
        ("gpt2", {}, "nvfp4", None),
        ("qwen3_moe", MOE, "nvfp4", None),
        ("gpt_oss", GPT_OSS, "mxfp4", None),
    ],
)
def test_it_is_closer_to_the_dense_model_than_plain_rounding(kind, settings, format, activations, device):
    dense = tiny(kind, **settings).to(device)
    plain, model = nc.quantize_model(copy.deepcopy(dense), format, activations), copy.deepcopy(dense)
    assert nc.calibrate(model, format, ids(), activations) is model
    assert {n: q.format for n, q in packed(model.state_dict()).items()} == {
        n: q.format for n, q in packed(plain.state_dict()).items()
    }
    assert kl(model, dense) < 0.85 * kl(plain, dense)


def test_the_thorough_recipe_is_closer_still():
    dense = tiny("llama")
    usual, thorough = (nc.calibrate(copy.deepcopy(dense), "nvfp4", ids(), recipe=r) for r in ("default", "thorough"))
    assert kl(thorough, dense) < 0.95 * kl(usual, dense)
    assert all(each.grad is None for each in thorough.parameters())


@pytest.mark.parametrize(
    ("kind", "settings", "format", "options"),
    [
        ("llama", {}, "nvfp4", {"activations": "nvfp4", "kv_cache": "fp8_e4m3"}),
        ("llama", {}, "fp8_e4m3", {"activations": "fp8_e4m3"}),
        ("llama", {}, "nvfp4", {"activations": "nvfp4", "bits": 6}),
        ("qwen3_moe", MOE, "nvfp4", {"activations": "nvfp4"}),
        ("qwen3_moe", MOE, "mxfp4", {"bits": 6}),
    ],
)
def test_it_saves_as_an_ordinary_checkpoint(kind, settings, format, options, tmp_path):
    model = nc.calibrate(tiny(kind, **settings), format, ids(), **options)
    with warnings.catch_warnings(action="error"):  # such as of scales that vLLM would misread
        nc.save(model, tmp_path / "saved")
    loaded = nc.load(tmp_path / "saved", "cpu", activations="checkpoint")
    torch.testing.assert_close(values(loaded), values(model))
    assert nc.evaluate(loaded, ids(1, 2), model).kl < 1e-4


def test_static_scales_cover_what_the_dense_model_shows():
    model, seen = tiny("llama"), []
    attention = model.model.layers[0].self_attn
    handle = attention.q_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0].abs().max()))
    with torch.no_grad():
        cache = model(ids()).past_key_values.layers[0]
    handle.remove()
    nc.calibrate(model, "fp8_e4m3", ids(), "fp8_e4m3", kv_cache="fp8_e4m3")
    for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
        assert float(layer.activation_scale) == pytest.approx(float(seen[0]) / 448)
        assert layer.weight.scales == attention.q_proj.weight.scales
    for name, states in (("k_scale", cache.keys), ("v_scale", cache.values)):
        assert float(attention.kv_scales[name]) == pytest.approx(float(states.abs().max()) / 448, rel=0.05)


def test_cache_scales_for_latent_attention_and_a_refusal_for_a_richer_cache():
    model = nc.calibrate(build("longcat_flash"), "nvfp4", ids(), kv_cache="fp8_e4m3")
    assert model.model.layers[0].self_attn[1].kv_scales.keys() == {"k_scale", "v_scale"}
    with pytest.raises(nc.UnsupportedError, match="cache of plain keys and values"):
        nc.calibrate(build("deepseek_v4"), "nvfp4", ids(), kv_cache="fp8_e4m3")


def test_an_expert_that_no_token_reached_is_still_right():
    model = tiny("gpt_oss", **GPT_OSS)
    model.model.layers[0].mlp.router.bias.detach()[3] = -1e4
    dense = copy.deepcopy(model).model.layers[0].mlp.experts
    experts = nc.calibrate(model, "fp8_e4m3", ids(), "fp8_e4m3").model.layers[0].mlp.experts
    for scales in (experts.gate_up_proj_activation_scale, experts.down_proj_activation_scale):
        assert scales[3] > 0.3 * scales.max()
    call = (torch.randn(20, 64) * 0.8, torch.full((20, 1), 3), torch.ones(20, 1))
    with torch.no_grad():
        assert (experts(*call) - dense(*call)).norm() < 0.1 * dense(*call).norm()


def test_experts_that_run_their_own_way_get_a_stated_fallback():
    dense = tiny("llama4_text", intermediate_size_mlp=64, num_local_experts=2)
    with pytest.warns(UserWarning, match="experts and its like are rounded by their weights alone"):
        model = nc.calibrate(copy.deepcopy(dense), "nvfp4", ids(), bits=4.6)
    assert model.model.layers[0].feed_forward.experts.down_proj.format == "nvfp4"
    assert kl(model, dense) < kl(nc.quantize_model(copy.deepcopy(dense), "nvfp4"), dense)


def test_bits_go_to_the_layers_that_matter_and_fused_groups_stay_together():
    dense = tiny("llama", num_hidden_layers=2)
    for layer in (dense.model.layers[0].mlp.down_proj, dense.model.layers[0].self_attn.o_proj):
        layer.weight.detach().mul_(0.01)  # nothing in the first block matters now
    usual, mixed = (nc.calibrate(copy.deepcopy(dense), "nvfp4", ids(), bits=bits) for bits in (None, 6))
    assert 5.7 < bits_of(mixed) <= 6
    assert kl(mixed, dense) < 0.6 * kl(usual, dense)
    assert {each.format for each in packed(mixed.model.layers[0].state_dict()).values()} == {"nvfp4"}
    attention, mlp = mixed.model.layers[1].self_attn, mixed.model.layers[1].mlp
    assert attention.q_proj.weight.format == attention.k_proj.weight.format == attention.v_proj.weight.format
    assert mlp.gate_proj.weight.format == mlp.up_proj.weight.format
    six = nc.calibrate(copy.deepcopy(dense), "nvfp4", ids(), bits=5, wider=["mxfp6_e2m3"])
    assert {each.format for each in packed(six.state_dict()).values()} == {"nvfp4", "mxfp6_e2m3"}


@pytest.mark.parametrize(("activations", "wider"), [(None, "mxfp8"), ("nvfp4", "fp8_e4m3:row")])
def test_wider_experts_get_a_format_that_vllm_has(activations, wider):
    model = nc.calibrate(tiny("qwen3_moe", **MOE), "nvfp4", ids(), activations, bits=9)
    assert model.model.layers[0].mlp.experts.down_proj.format == wider


class Denoiser(nn.Module):
    """A diffusion transformer in small: a modulated stream, a long skip, separate experts and a layer never used."""

    def __init__(self):
        super().__init__()
        self.modulation, self.unused = nn.Linear(32, 32), nn.Linear(32, 32)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(2))
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
        self.dropout, self.out = nn.Dropout(0.5), nn.Linear(64, 32)

    def forward(self, latents, timestep, extras):
        x = latents * (1 + self.modulation(input=(timestep[:, None] * extras["frequencies"]).sin())[:, None])
        for block in self.blocks:
            x = x + self.dropout(block(x))
        x = x + self.experts[int(timestep[0] > 0.5)](x)
        return (self.out(torch.cat([x, latents], -1)),)


def denoiser_calls(count):
    mixing = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
    for _ in range(count):
        extras = {"frequencies": torch.linspace(0, 3, 32)}
        yield {"latents": torch.randn(16, 8, 6) @ mixing, "timestep": torch.rand(16), "extras": extras}


@pytest.mark.parametrize("options", [{}, {"recipe": "thorough", "bits": 5, "smooth": True}])
def test_any_model_through_keyword_dictionaries(options):
    torch.manual_seed(0)
    dense = Denoiser()
    model, plain = copy.deepcopy(dense), nc.quantize_model(copy.deepcopy(dense), "nvfp4")
    with pytest.warns(UserWarning, match="never reached 1 layers, such as unused"):
        nc.calibrate(model, "nvfp4", denoiser_calls(8), **options)
    assert model.training
    assert (model.unused.weight.dequantize() - dense.unused.weight).norm() < 0.1 * dense.unused.weight.norm()
    (call,) = denoiser_calls(1)
    exact, ours, theirs = (each.eval()(**call)[0] for each in (dense, model, plain))
    assert (ours - exact).norm() < 0.6 * (theirs - exact).norm()


def test_a_diffusion_transformer_with_two_kinds_of_block():
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    sizes = {"in_channels": 32, "attention_head_dim": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    dense = FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=2, axes_dims_rope=(4, 4, 8), **sizes
    )

    def call():
        positions = {"img_ids": torch.arange(48.0).view(16, 3), "txt_ids": torch.zeros(4, 3)}
        states = {"hidden_states": torch.randn(32, 16, 32), "encoder_hidden_states": torch.randn(32, 4, 32)}
        return positions | states | {"pooled_projections": torch.randn(32, 32), "timestep": torch.rand(32)}

    model = nc.calibrate(copy.deepcopy(dense), "nvfp4", [call() for _ in range(8)], recipe="thorough")
    plain, held_out = nc.quantize_model(copy.deepcopy(dense), "nvfp4"), call()
    exact, ours, theirs = (each(**held_out).sample for each in (dense, model, plain))
    assert (ours - exact).norm() < 0.9 * (theirs - exact).norm()


@pytest.mark.parametrize("smooth", [False, True])
def test_padded_tokens_change_nothing(smooth):
    mask = (torch.arange(32) < 20).long().expand(16, 32)
    batches = ({"input_ids": ids().where(mask == 1, pad), "attention_mask": mask} for pad in (0, 7))
    first, second = (
        nc.calibrate(tiny("llama"), "nvfp4", [batch], "nvfp4", smooth=smooth, kv_cache="fp8_e4m3") for batch in batches
    )
    assert_same(values(first), values(second))
    assert_same(*(each.model.layers[0].self_attn.kv_scales for each in (first, second)))


def test_a_loud_padding_token_sets_no_scale():
    model, mask = tiny("llama"), (torch.arange(32) < 20).long().expand(16, 32)
    attention = model.model.layers[0].self_attn
    model.model.layers[0].input_layernorm = nn.Identity()
    model.model.embed_tokens.weight.detach()[47] *= 100
    short = ids()[:, :20].clamp(max=46)
    padded = {"input_ids": nn.functional.pad(short, (0, 12), value=47), "attention_mask": mask}
    plain = nc.calibrate(copy.deepcopy(model), "fp8_e4m3", short, "fp8_e4m3", kv_cache="fp8_e4m3").model.layers[0]
    nc.calibrate(model, "fp8_e4m3", [padded], "fp8_e4m3", kv_cache="fp8_e4m3")
    torch.testing.assert_close(attention.kv_scales, plain.self_attn.kv_scales, rtol=0.02, atol=0)
    assert attention.q_proj.activation_scale == plain.self_attn.q_proj.activation_scale


def test_samples_take_no_threads_and_a_models_own_autocast_stays_its_own():
    class Casting(nn.Sequential):
        def forward(self, x):
            assert not torch.is_autocast_enabled("cpu")
            with torch.autocast("cpu", torch.bfloat16):
                x = self[0](x)
                assert torch.is_autocast_enabled("cpu")
            return self[1](x.float())

    model, counts, before = Casting(nn.Linear(32, 32), nn.Linear(32, 32)), [], threading.active_count()
    samples = [{"x": torch.randn(4, 32)} for _ in range(64)]
    nc.calibrate(model, "nvfp4", samples, progress=lambda *_: counts.append(threading.active_count()))
    assert counts == [before] * 2


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [("llama", {}, {"bits": 6, "kv_cache": "fp8_e4m3", "smooth": True}), ("qwen3_moe", MOE, {"activations": "nvfp4"})],
)
def test_an_interrupted_run_leaves_the_model_alone_and_resumes_to_the_same_bytes(kind, settings, options, tmp_path):
    model, steps = tiny(kind, **settings), []
    before = values(model)

    def interrupt(done, total):
        if done == total - 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nc.calibrate(model, "nvfp4", ids(), resume=tmp_path, progress=interrupt, **options)
    assert_same(values(model), before)
    layer = min(path for path in tmp_path.iterdir() if b".codes" in path.read_bytes())
    layer.write_bytes(layer.read_bytes()[:-5])
    nc.calibrate(model, "nvfp4", ids(), resume=tmp_path, progress=lambda *step: steps.append(step), **options)
    assert len(steps) == 3
    assert steps[-1][0] == steps[-1][1]
    assert_same(values(model), values(nc.calibrate(tiny(kind, **settings), "nvfp4", ids(), **options)))


def test_work_on_other_weights_or_samples_is_not_resumed(tmp_path):
    nc.calibrate(tiny("llama"), "nvfp4", ids(), resume=tmp_path)
    for seed, samples in ((1, ids()), (0, ids(2))):
        resumed = nc.calibrate(tiny("llama", seed), "nvfp4", samples, resume=tmp_path)
        assert_same(values(resumed), values(nc.calibrate(tiny("llama", seed), "nvfp4", samples)))


@pytest.mark.parametrize("change", ["setting", "buffer", "hook"])
def test_work_on_a_model_that_now_runs_otherwise_is_not_resumed(change, tmp_path):
    nc.calibrate(tiny("llama"), "nvfp4", ids(), resume=tmp_path)
    model = tiny("llama")
    if change == "setting":
        model.model.layers[0].self_attn.scaling *= 1.0001
    elif change == "buffer":
        model.model.rotary_emb.inv_freq *= 1.0001
    else:
        model.model.embed_tokens.register_forward_hook(lambda _, __, output: output.flip(-1))
    steps = []
    nc.calibrate(model, "nvfp4", ids(), resume=tmp_path, progress=lambda *step: steps.append(step))
    assert len(steps) == 7


@pytest.mark.parametrize("recipe", ["default", "thorough"])
def test_too_little_text_is_said_and_does_no_harm(recipe):
    dense = tiny("llama")
    with pytest.warns(UserWarning, match=r"too few samples: 7 layers .*q_proj \(3 for 64\)"):
        model = nc.calibrate(copy.deepcopy(dense), "nvfp4", ids(count=1, length=3), recipe=recipe)
    assert kl(model, dense) < 1.2 * kl(nc.quantize_model(copy.deepcopy(dense), "nvfp4"), dense)


@pytest.mark.parametrize("options", [{}, {"bits": 5}, {"smooth": True}])
def test_activations_that_are_not_finite_are_named_and_the_model_stays(options):
    model = tiny("llama")
    model.model.layers[0].post_attention_layernorm.weight.detach()[0] = torch.inf
    before = values(model)
    with pytest.raises(ValueError, match=r"input of model.layers.0.mlp.gate_proj holds a NaN or an infinity"):
        nc.calibrate(model, "nvfp4", ids(), **options)
    assert_same(values(model), before)


def test_a_failure_at_the_very_end_is_undone(monkeypatch):
    model, install = tiny("llama"), calibrating.install
    before = values(model)

    def failing(layer, *rest):
        install(layer, *rest)
        if layer is model.model.layers[0].mlp.up_proj:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(calibrating, "install", failing)
    with pytest.raises(torch.OutOfMemoryError):
        nc.calibrate(model, "nvfp4", ids(), smooth=True)
    assert_same(values(model), before)
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": []}, "samples is empty"),
        ({"samples": ids()[:0]}, "samples is empty"),
        ({"samples": ids()[0]}, r"shape is \(32,\)"),
        ({"samples": ids().float()}, "integers"),
        ({"samples": ids() + 1}, "token id 48"),
        ({"samples": "some text"}, "not str"),
        ({"samples": ["some text"]}, "give tokenizer="),
        ({"samples": [{"input_ids": ids()}, [1, 2]]}, "mixes keyword dictionaries"),
        ({"samples": ids(length=3000)}, "context holds 2048"),
        ({"bits": 4}, "nvfp4 alone takes 4.51 bits"),
        ({"bits": float("nan")}, "positive number"),
        ({"recipe": "best"}, "one of default, thorough, distill"),
        ({"kv_cache": "nvfp4"}, "kv_cache must be fp8_e4m3"),
        ({"skip": ["model", "lm_head"]}, "no linear layer"),
        ({"model": nc.quantize_model(nn.Sequential(nn.Linear(32, 32)), "nvfp4")}, "already nvfp4"),
        ({"model": nn.Sequential(nn.Linear(32, 32, device="meta"))}, "meta device"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.calibrate(**{"model": tiny("llama"), "format": "nvfp4", "samples": ids()} | arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_under_inference_mode(dtype):
    dense = tiny("llama").to(dtype)
    model, plain = copy.deepcopy(dense), nc.quantize_model(copy.deepcopy(dense), "nvfp4")
    with torch.inference_mode():
        nc.calibrate(model, "nvfp4", ids(), recipe="thorough")
    assert model.model.layers[0].mlp.up_proj.weight.dtype == dtype
    assert kl(model, dense) < 0.85 * kl(plain, dense)


@needs_gpu
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("qwen3_moe", MOE)])
def test_the_work_is_on_the_gpu_and_the_model_stays_on_the_cpu(kind, settings):
    dense = tiny(kind, **settings)
    model = nc.calibrate(copy.deepcopy(dense), "nvfp4", ids(), device="cuda", recipe="thorough", bits=5)
    assert {each.device.type for each in model.state_dict().values()} == {"cpu"}
    assert kl(model, dense) < 0.85 * kl(nc.quantize_model(copy.deepcopy(dense), "nvfp4"), dense)
