"""Small random models of many architectures, and what each must survive. `make test-models` runs them all.

python tests/model_sweep.py [PAGE.md | MODEL_TYPE ...]: with a page, its list is written anew.
"""

import copy
import re
import sys
import tempfile
import textwrap
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from helpers import assert_equal, relative_error
from transformers import AutoConfig

import narrowcast as nc
from narrowcast.integrations.transformers.converting import convert

START = "<!-- sweep -->"
FORMAT = "nvfp4"
# Each is set wherever a config, or a part of one, has a setting of that name.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "dim", "projection_dim"], 64),
    **dict.fromkeys(["out_hidden_size", "word_embed_proj_dim", "pooler_hidden_size", "lru_width"], 64),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 96),
    **dict.fromkeys(["intermediate_size_mlp", "ffn_hidden_size", "dense_intermediate_size"], 96),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 48),
    **dict.fromkeys(["expert_ffn_hidden_size", "moe_shared_expert_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers", "depth"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "kv_channels", "kv_lora_rank", "q_lora_rank", "v_head_dim"], 32),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "moe_top_k"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "bos_token_id", "decoder_start_token_id"], 1),
    **dict.fromkeys(["mamba_d_state", "state_size", "ssm_state_size", "mamba_chunk_size", "chunk_size"], 16),
    **dict.fromkeys(["mamba_dt_rank", "time_step_rank"], 16),
    **{"vocab_size": 80, "pad_token_id": 0, "eos_token_id": 2, "image_size": 16, "patch_size": 8},
    **dict.fromkeys(["image_token_id", "image_token_index"], 70),
}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32}
LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
MULTIMODAL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}}
LATENT = {"head_dim": 16}
QWEN3_VL = {
    "text_config": MULTIMODAL_ROPE,
    "vision_config": {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}

# By kind: the Auto class that builds it, and each model type's own settings.
KINDS = {
    "Dense": (
        "AutoModelForCausalLM",
        {
            **{name: {} for name in ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi"]},
            **{name: {} for name in ["phi3", "granite", "olmo2", "cohere2", "starcoder2", "stablelm", "glm4"]},
            **{name: {} for name in ["smollm3", "gpt2", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon"]},
            "gptj": {"rotary_dim": 16},
        },
    ),
    "Mixture of experts": (
        "AutoModelForCausalLM",
        {
            **{name: {} for name in ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "phimoe", "gpt_oss", "glm4_moe"]},
            **{name: {} for name in ["granitemoe", "granitemoeshared", "llama4_text", "jetmoe", "aria_text"]},
            **{name: {} for name in ["ernie4_5_moe", "hunyuan_v1_moe", "minimax_m2", "param2moe"]},
            "inkling_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 32},
            "deepseek_v2": LATENT,
            "deepseek_v3": LATENT,
            "deepseek_v4": {"o_groups": 2, "o_lora_rank": 32, "index_n_heads": 2, "index_head_dim": 32},
            "longcat_flash": LATENT | {"zero_expert_num": 2, "num_layers": 1},
            "dbrx": {
                "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
                "ffn_config": {"hidden_size": 64},
            },
        },
    ),
    "Hybrid and state-space": (
        "AutoModelForCausalLM",
        {
            "mamba": {"intermediate_size": 128},
            "falcon_mamba": {"intermediate_size": 128},
            "mamba2": {"num_heads": 4, "n_groups": 1},
            "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
            "bamba": MAMBA2 | {"attn_layer_indices": [1]},
            "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128},
            "granitemoehybrid": MAMBA2 | {"layer_types": ["mamba", "attention"]},
            "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention"], "mamba_num_heads": 4, "n_groups": 1},
            "qwen3_next": LINEAR_THEN_FULL,
            "qwen3_5_moe_text": LINEAR_THEN_FULL,
            "lfm2": {"layer_types": ["conv", "full_attention"]},
            "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
        },
    ),
    "Vision and language": (
        "AutoModelForImageTextToText",
        {
            "llava": {},
            "gemma3": {"mm_tokens_per_image": 4},
            "mistral3": {"spatial_merge_size": 1},
            "qwen2_vl": {"text_config": MULTIMODAL_ROPE},
            "qwen2_5_vl": {"text_config": MULTIMODAL_ROPE, "vision_config": {"fullatt_block_indexes": [1]}},
            "qwen3_vl": QWEN3_VL,
            "qwen3_vl_moe": QWEN3_VL,
        },
    ),
    "Text encoder": (
        "AutoModelForMaskedLM",
        {name: {} for name in ["bert", "roberta", "distilbert", "electra", "deberta-v2", "modernbert"]},
    ),
    "Image encoder": (
        "AutoModel",
        {name: {} for name in ["vit", "dinov2", "clip_vision_model", "siglip_vision_model"]},
    ),
    "Encoder-decoder": (
        "AutoModelForSeq2SeqLM",
        {
            **{name: {"decoder_start_token_id": 1} for name in ["t5", "mt5", "bart", "m2m_100"]},
            "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        },
    ),
    "Speech": ("AutoModelForSpeechSeq2Seq", {"whisper": {"max_source_positions": 8, "begin_suppress_tokens": None}}),
}
KIND_OF = {name: kind for kind, (_, models) in KINDS.items() for name in models}


def small_settings(config, own):
    settings = {name: value for name, value in SMALL.items() if name in config.to_dict()}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = {"model_type": part.model_type} | small_settings(part, own.get(name, {}))
    return settings | {name: value for name, value in own.items() if name not in config.sub_configs}


def build(model_type):
    auto, models = KINDS[KIND_OF[model_type]]
    config = AutoConfig.for_model(model_type, **small_settings(AutoConfig.for_model(model_type), models[model_type]))
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config).eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.detach().normal_(std=0.1)
    return model


def inputs(model):
    """With an image or a sound, for the models that take one."""
    model_type, random = model.config.model_type, torch.Generator().manual_seed(0)
    ids, image = torch.tensor([[3, 14, 15, 9, 26, 5]]), torch.randn(1, 3, 16, 16, generator=random)
    kind = KIND_OF[model_type]
    if kind == "Image encoder":
        return {"pixel_values": image}
    if kind == "Speech":
        return {"input_features": torch.randn(1, 80, 16, generator=random), "decoder_input_ids": ids}
    if kind != "Vision and language":
        return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    ids = torch.tensor([[3, 70, 70, 70, 70, 5]])
    if model_type.startswith("qwen"):
        patches = {"pixel_values": torch.randn(16, 384, generator=random), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        return {"input_ids": ids, "mm_token_type_ids": (ids == 70).int()} | patches
    sizes = {"image_sizes": torch.tensor([[16, 16]])} if model_type == "mistral3" else {}
    return {"input_ids": ids, "pixel_values": image} | sizes


def outputs(model):
    return model(**inputs(model))[0]


def packed_keys(model):
    return {key for key, weight in model.state_dict().items() if isinstance(weight, nc.QTensor)}


@torch.no_grad()
def check(model_type, folder):
    """Returns the quantized model. The caller has called nc.register()."""
    model, auto = build(model_type), getattr(transformers, KINDS[KIND_OF[model_type]][0])
    model.save_pretrained(folder / "dense")
    tied = set(model.all_tied_weights_keys)
    expected = outputs(nc.quantize_model(model, FORMAT))
    assert expected.isfinite().all()
    assert relative_error(expected, outputs(nc.dequantize_model(copy.deepcopy(model)))) < 1e-4
    experts = {key for key, weight in model.state_dict().items() if "expert" in key and weight.ndim > 1}
    assert {key for key in experts - packed_keys(model) if not re.search("bias|router|expert_gate", key)} == set()
    if model.can_generate():
        prompt = {name: value for name, value in inputs(model).items() if name != "decoder_input_ids"}
        assert model.generate(**prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False).shape[1] >= 3

    model.save_pretrained(folder / "save_pretrained")
    nc.save(model, folder / "save")
    convert(folder / "dense", folder / "convert", FORMAT, device="cpu")
    for name in ("dense", "save_pretrained", "save", "convert"):
        config = nc.QuantizationConfig(FORMAT) if name == "dense" else None
        if name == "convert" and tied & packed_keys(model):  # it leaves a tied head dense under any name
            skip = [key.removesuffix(".weight") for key in tied & packed_keys(model)]
            expected = outputs(model := nc.quantize_model(build(model_type), FORMAT, skip=["lm_head", *skip]))
        for again in (
            nc.load(folder / name, "cpu", quantization_config=config),
            auto.from_pretrained(folder / name, quantization_config=config),
        ):
            assert packed_keys(again) == packed_keys(model), name
            # A copy, since the last bits of torch's own sums depend on how a tensor mapped from a file is aligned.
            assert_equal(outputs(copy.deepcopy(again)), expected)
    return model


def listing(model_types, version):
    rows = [f"- {kind}: {', '.join(each for each in model_types if KIND_OF[each] == kind)}" for kind in KINDS]
    summary = f"{len(model_types)} architectures pass, on a CPU with transformers {version}."
    return "\n".join([START, summary, "", *(textwrap.fill(row, 120, subsequent_indent="  ") for row in rows), ""])


def main(arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    nc.register()
    page = Path(arguments.pop()) if arguments and arguments[-1].endswith(".md") else None
    passed, failed = [], []
    for model_type in arguments or KIND_OF:
        try:
            with tempfile.TemporaryDirectory() as folder:
                check(model_type, Path(folder))
        except Exception:
            failed.append(model_type)
            print(model_type, "FAILED", traceback.format_exc(limit=-3), flush=True)
            continue
        passed.append(model_type)
    print(f"{len(passed)} passed on transformers {transformers.__version__}; failed: {', '.join(failed) or 'none'}")
    if page and not failed:
        page.write_text(page.read_text().partition(START)[0] + listing(passed, transformers.__version__))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
