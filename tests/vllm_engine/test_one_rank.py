"""vLLM with the plugin gives the logits of narrowcast.load."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from checkpoint_helpers import CHECKPOINTS, QUANTIZED, copy_of, edit_tensors
from engine_helpers import (
    PROMPT,
    SMOLLM,
    TOLERANCE,
    assert_serves,
    centred,
    error_of,
    saved,
    saved_moe,
    served_logits,
    served_together,
    with_expert_adapter,
)
from helpers import GOLDEN, operand, relative_error
from peft import LoraConfig, get_peft_model
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.mamba.mamba_mixer2 import mamba_v2_sharded_weight_loader
from vllm_helpers import Linear

import narrowcast as nc
from narrowcast.integrations.vllm.adapter_hook import adapter_hook
from narrowcast.integrations.vllm.loader import adopt_loaders
from narrowcast.runtime.dispatch import record_kernels

FLOAT = {"dtype": torch.float32}
SAMPLES = torch.randint(48, (4, 16), generator=torch.Generator().manual_seed(0))
MOE = {"num_experts_per_tok": 2}
ROUTED = MOE | {"n_routed_experts": 4, "moe_intermediate_size": 64, "first_k_dense_replace": 0}
ROUTED |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
ARCHITECTURES = {
    "qwen2": {},  # biases
    "phi3": {},  # q, k and v are one matrix in the file
    "gemma2": {},  # a tied head
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen2_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "gpt_oss": MOE | {"num_local_experts": 4, "num_hidden_layers": 2, "sliding_window": 8},
    "granitemoe": MOE | {"num_local_experts": 4},  # stacks under other names
    "glm4_moe": ROUTED,
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128},  # vLLM reorders the rows of q and k
}


def formats_in(llm):
    def formats(model):
        methods = [getattr(module, "quant_method", None) for module in model.modules()]
        return {weight.format for method in methods for weight in getattr(method, "weights", [])}

    return llm.apply_model(formats)[0]


def assert_rounds_activations(engine, folder):
    with engine(folder, {"activations": "checkpoint"}) as llm:
        served = served_logits(llm)
    # A sum in another order can round an activation the other way.
    error = error_of(served, nc.load(folder, activations="checkpoint", **FLOAT))
    assert error < error_of(served, nc.load(folder, activations=None, **FLOAT)) / 4


# The first has heads too small for vLLM, and the second makes it round its cache. Each has a test below.
@pytest.mark.parametrize("name", sorted({*QUANTIZED} - {"gptoss_mxfp4", "modelopt_fp8_kv"}))
def test_every_dialect(engine, name):
    with engine(CHECKPOINTS / name) as llm:
        assert formats_in(llm)
        assert_serves(llm, nc.load(CHECKPOINTS / name, **FLOAT))


@pytest.mark.parametrize("name", ["auto_round_fp8_block", "auto_round_mx", "auto_round_nvfp4", "torchao_model"])
def test_other_writers(engine, name):
    with engine(folder := GOLDEN / "writers" / name) as llm:
        assert formats_in(llm)
        assert_serves(llm, nc.load(folder, **FLOAT))


def test_the_dialect_of_gpt_oss(engine, tmp_path):
    model = nc.load(saved(tmp_path / "dense", "gpt_oss", **ARCHITECTURES["gpt_oss"]))
    nc.save(nc.quantize_model(model, "mxfp4", skip=["self_attn", "lm_head"]), tmp_path / "packed", dialect="gpt-oss")
    with engine(tmp_path / "packed") as llm:
        assert formats_in(llm) == {"mxfp4"}
        assert_serves(llm, nc.load(tmp_path / "packed", **FLOAT))


def test_the_scales_of_an_fp8_cache(engine):
    folder = CHECKPOINTS / "modelopt_fp8_kv"
    # Without AVX-512, vLLM has no attention for this cache and would not start. The first engine never attends.
    with mock.patch("vllm.v1.attention.backends.cpu_attn._get_attn_isa", return_value="vec"), engine(folder) as llm:
        (attention,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.attn)
        assert attention.kv_cache_dtype.startswith("fp8")
        for part, scale in (("k", attention._k_scale), ("v", attention._v_scale)):
            assert scale == nc.load_tensors(folder)[f"model.layers.0.self_attn.{part}_scale"]
    with engine(folder, dtype="bfloat16", kv_cache_dtype="bfloat16") as llm:
        assert_serves(llm, nc.load(folder))


@pytest.mark.parametrize("name", ["ct_fp8_dynamic", "ct_nvfp4_qwen3moe"])
def test_activations_as_the_checkpoint_has_them(engine, name):
    assert_rounds_activations(engine, CHECKPOINTS / name)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures_dense_and_converted(engine, tmp_path, model_type):
    dense = saved(tmp_path / "dense", model_type, **ARCHITECTURES[model_type])
    model = nc.load(dense, format="nvfp4", **FLOAT)
    nc.save(model, tmp_path / "packed")
    for folder in (dense, tmp_path / "packed"):
        with engine(folder) as llm:
            assert formats_in(llm) == {"nvfp4"}
            assert_serves(llm, model)


def test_latent_attention(engine, tmp_path):
    """vLLM reads kv_b_proj back as a matrix. Its own logits are not transformers' here, so it is the reference."""
    sizes = {"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    settings = {"head_dim": 64, "num_key_value_heads": 4, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    model = nc.load(saved(tmp_path / "dense", "deepseek_v3", **ROUTED | sizes | settings), format="nvfp4", **FLOAT)
    nc.save(model, tmp_path / "packed")
    nc.dequantize_model(model).save_pretrained(tmp_path / "decoded")
    with engine(tmp_path / "decoded", quantization=None) as llm:
        expected = served_logits(llm)
    for name in ("dense", "packed"):
        with engine(tmp_path / name) as llm:
            assert formats_in(llm) == {"nvfp4", "unquantized"}  # kv_b_proj is decoded
            reload(llm, weights_path=str(tmp_path / name))
            sequence, _, values = served_logits(llm)
        assert sequence == expected[0]
        assert relative_error(centred(values), centred(expected[2])) < TOLERANCE[torch.float32]


def test_a_layer_may_be_decoded_on_request(engine):
    with engine(CHECKPOINTS / "ct_nvfp4", {"decode": ["k_proj"]}) as llm:
        (shape,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.qkv_proj.weight.shape)
        assert len(shape) == 2
        assert_serves(llm, nc.load(CHECKPOINTS / "ct_nvfp4", **FLOAT))


def test_smollm2(engine):
    with engine(SMOLLM) as llm:
        assert_serves(llm, nc.load(SMOLLM, format="nvfp4", **FLOAT))


def reload(llm, **arguments):
    llm.collective_rpc("reload_weights", kwargs=arguments)


def test_formats_by_layer_and_reloading(engine, tmp_path):
    """From files, and from tensors as a trainer sends them. The head is tied, and must follow the embedding."""
    settings = {"tie_word_embeddings": True, "attention_bias": True}
    folders = [saved(tmp_path / str(seed), "llama", seed, **settings) for seed in range(3)]
    options = {"format": "mxfp4", "formats": {"lm_head": "fp8_e4m3:row", "mlp": "nvfp4"}}
    models = [nc.load(folder, **options, **FLOAT) for folder in folders]
    with engine(folders[0], options) as llm:
        assert formats_in(llm) == {"mxfp4", "nvfp4", "fp8_e4m3:row"}
        with pytest.raises(nc.CheckpointError, match="cannot reload in place"):
            reload(llm, weights_path=str(CHECKPOINTS / "ct_nvfp4"))
        assert_serves(llm, models[0])
        reload(llm, weights_path=str(folders[1]))
        assert_serves(llm, models[1])
        reload(llm, weights_iterator=nc.load_tensors(folders[2]).items())
        assert_serves(llm, models[2])


def test_a_bf16_head_runs_on_our_kernel_and_follows_a_reload(engine, tmp_path):
    folders = [saved(tmp_path / str(seed), "llama", seed, tie_word_embeddings=True) for seed in range(2)]
    with engine(folders[0], dtype="bfloat16") as llm:
        for folder in folders:
            reload(llm, weights_path=str(folder))
            with record_kernels() as kernels:
                served = served_logits(llm, PROMPT[:6])  # a longer prompt's logits may be vLLM's own product
            assert [entry.is_reference for entry in kernels if entry.op == "plain_linear"] == [False]
            assert error_of(served, nc.load(folder, format="nvfp4")) < TOLERANCE[torch.bfloat16]


def test_a_calibrated_checkpoint_with_several_formats(engine, tmp_path):
    model = nc.calibrate(nc.load(saved(tmp_path / "dense", "llama")), "nvfp4", SAMPLES, bits=6)
    nc.save(model, tmp_path / "packed")
    with engine(tmp_path / "packed") as llm:
        assert len(formats_in(llm)) > 1
        assert_serves(llm, nc.load(tmp_path / "packed", **FLOAT))


def test_experts_calibrated_with_their_activations(engine, tmp_path):
    model = nc.calibrate(nc.load(saved_moe(tmp_path / "dense")), "nvfp4", SAMPLES, activations="nvfp4")
    nc.save(model, tmp_path / "packed")
    assert_rounds_activations(engine, tmp_path / "packed")


def test_a_smoothed_checkpoint_takes_no_adapters(engine, tmp_path):
    model = nc.calibrate(nc.load(saved(tmp_path / "dense", "llama")), "nvfp4", SAMPLES, smooth=True)
    nc.save(model, tmp_path / "packed")
    with pytest.raises(nc.UnsupportedError, match="smoothed"), engine(tmp_path / "packed", enable_lora=True):
        pass


def test_mamba_places_its_own_rows():
    """With one group and two ranks, each rank takes half of the heads' rows and all of the group's."""
    heads, group = (32, 0, False), (32, 16, True)
    layer, weight = Linear([32], 128), operand("nvfp4", 48, 128)
    layer.weight.weight_loader = mamba_v2_sharded_weight_loader([heads, group], 2, 1)
    adopt_loaders(layer)
    layer.weight.weight_loader(layer.weight, weight)
    layer.quant_method.process_weights_after_loading(layer)
    assert torch.equal(layer(torch.eye(128, dtype=torch.bfloat16)).T, weight.dequantize()[16:])


def test_reloading_quantized_experts(engine, tmp_path):
    for seed in "01":
        nc.save(nc.load(saved_moe(tmp_path / f"dense{seed}", int(seed)), format="nvfp4"), tmp_path / seed)
    with engine(tmp_path / "0") as llm:
        reload(llm, weights_path=str(tmp_path / "1"))
        assert_serves(llm, nc.load(tmp_path / "1", **FLOAT))


def test_compiled(engine, tmp_path):
    """vLLM caches graphs. The second engine may take the first one's, and the third must not."""
    folder = saved_moe(tmp_path)
    for format in ("nvfp4", "nvfp4", "mxfp8"):
        with engine(folder, {"format": format}, enforce_eager=False) as llm:
            assert_serves(llm, nc.load(folder, format=format, **FLOAT))


def test_lora(engine, tmp_path):
    folder = CHECKPOINTS / "modelopt_nvfp4_unshared"
    torch.manual_seed(0)
    adapter = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"])
    adapter.init_lora_weights = False
    model = get_peft_model(nc.load(folder), adapter).eval()
    model.save_pretrained(tmp_path)
    with engine(folder, enable_lora=True, dtype="bfloat16") as llm:
        assert_serves(llm, model, lora_request=LoRARequest("adapter", 1, str(tmp_path)))
        assert_serves(llm, nc.load(folder))
        assert error_of(served_logits(llm), model) > 0.2


def test_lora_on_experts_also_after_a_reload(engine, tmp_path):
    folders = [saved_moe(tmp_path / str(seed), seed) for seed in range(2)]
    with engine(folders[0], enable_lora=True, enable_mixed_moe_lora_format=True, max_loras=2) as llm:
        for number, folder in enumerate(folders, 1):
            model, request = with_expert_adapter(folder, tmp_path / f"adapter{number}", number)
            assert_serves(llm, model, lora_request=request)
            assert_serves(llm, nc.load(folder, format="nvfp4", **FLOAT))
            assert error_of(served_logits(llm), model) > 0.2
            reload(llm, weights_path=str(folders[1]))


def test_one_batch_with_two_adapters_on_experts_and_none(engine, tmp_path):
    folder = saved_moe(tmp_path / "model")
    cases = [with_expert_adapter(folder, tmp_path / f"adapter{number}", number) for number in (1, 2)]
    models, requests = zip(cases[0], (nc.load(folder, format="nvfp4", **FLOAT), None), cases[1], strict=True)
    lora = {"enable_lora": True, "enable_mixed_moe_lora_format": True, "max_loras": 2}
    # If the head may be adapted too, vLLM fails on the log-probabilities of several prompts.
    with engine(folder, lora_target_modules=["experts"], **lora) as llm:
        batch = served_together(llm, [PROMPT, PROMPT[3:], PROMPT[:5]], lora_request=list(requests))
    assert max(map(error_of, batch, models)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("is_mixed", [False, True], ids=["gate and up as one", "apart"])
def test_lora_on_the_interleaved_experts_of_gpt_oss(engine, tmp_path, is_mixed):
    folder = saved(tmp_path / "model", "gpt_oss", **ARCHITECTURES["gpt_oss"])
    model, request = with_expert_adapter(folder, tmp_path / "adapter")
    with engine(folder, enable_lora=True, enable_mixed_moe_lora_format=is_mixed) as llm:
        assert_serves(llm, model, lora_request=request)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"format": "mxfp4"}}, "already nvfp4"),
        ({"options": {"formats": {"embed_tokens": "mxfp8"}}}, "embed_tokens, but in vLLM that layer stays"),
        ({"load_format": "safetensors"}, "does not work with --load-format safetensors"),
    ],
)
def test_refusals(engine, arguments, message):
    with pytest.raises(nc.NarrowcastError, match=message), engine(CHECKPOINTS / "ct_nvfp4_qwen3moe", **arguments):
        pass


@pytest.mark.parametrize(
    ("parallel", "cause"), [({"tp_size": 2}, "--fully-sharded-loras"), ({"dp_size": 2}, "data, sequence or context")]
)
def test_experts_refuse_adapters_that_they_would_get_wrong(parallel, cause):
    sizes = {"tp_size": 1, "dp_size": 1, "pcp_size": 1} | parallel
    layer = SimpleNamespace(moe_config=SimpleNamespace(**sizes, is_sequence_parallel=False))
    method = SimpleNamespace(name="model.layers.0.mlp.experts")
    with pytest.raises(nc.UnsupportedError, match=f"{cause}.*--lora-target-modules"):
        adapter_hook(layer, method, LoRAConfig(fully_sharded_loras=True))
    assert adapter_hook(layer, method, LoRAConfig(fully_sharded_loras=True, target_modules=["o_proj"])) is None


def test_a_missing_tensor_is_named(engine, tmp_path):
    folder = copy_of("ct_nvfp4", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"model\.norm\.weight"), engine(folder):
        pass


def test_a_model_that_did_not_ask_is_left_alone(engine):
    """Even in a process in which another one has."""
    import narrowcast.integrations.vllm.plugin  # noqa: F401

    with engine(CHECKPOINTS / "base_bf16", quantization=None) as llm:
        assert not formats_in(llm)
        assert_serves(llm, nc.load(CHECKPOINTS / "base_bf16", **FLOAT))
