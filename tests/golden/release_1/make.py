"""How this folder was made, with narrowcast at commit c838440. Its files never change: a new format gets a new one."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import narrowcast as nc

HERE = Path()  # run it in this folder: models remember the path they came from
IDS = torch.tensor([[3, 14, 15, 9, 26, 5]])
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32, "head_dim": 32}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
}
# By folder: architecture, weights, activations, dialect.
SAVED = {
    "llama_nvfp4": ("llama", "nvfp4", None, "compressed-tensors"),
    "llama_fp8": ("llama", "fp8_e4m3:row", "fp8_e4m3:row", "compressed-tensors"),
    "llama_mxfp6": ("llama", "mxfp6_e2m3", None, "compressed-tensors"),
    "qwen3_moe_nvfp4": ("qwen3_moe", "nvfp4", None, "compressed-tensors"),
    "llama_nvfp4_modelopt": ("llama", "nvfp4", None, "modelopt"),
    "llama_fp8_modelopt": ("llama", "fp8_e4m3:row", "fp8_e4m3:row", "modelopt"),
    "gpt_oss_mxfp4": ("gpt_oss", "mxfp4", None, "gpt-oss"),
}


def dense(model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | HEADS | EXPERTS.get(model_type, {}))
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.detach().normal_(std=0.1)
    return model.bfloat16()


def quantized(model_type, format, activations, **options):
    skip = ["lm_head", "self_attn"] if model_type == "gpt_oss" else ["lm_head"]
    return nc.quantize_model(dense(model_type), format, activations, skip, **options)


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 64))


def adapted(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))


@torch.no_grad()
def main():
    expected = {"ids": IDS, "x": torch.randn(3, 64, generator=torch.Generator().manual_seed(0))}
    for name, (model_type, format, activations, dialect) in SAVED.items():
        nc.save(quantized(model_type, format, activations), HERE / name, dialect)
        expected[name] = nc.load(HERE / name, "cpu", torch.float32, "checkpoint")(IDS).logits

    def base():
        return nc.load(HERE / "llama_nvfp4", "cpu", torch.float32)

    torch.save(base().state_dict(), HERE / "state_dict.pt")
    adapted(base()).save_pretrained(HERE / "adapter")
    (HERE / "adapter" / "README.md").unlink()
    expected["adapter"] = adapted(base())(IDS).logits

    models = {
        "fused": nc.load(HERE / "llama_nvfp4", "cpu", torch.float32, fuse=True),
        "experts": nc.load(HERE / "qwen3_moe_nvfp4", "cpu", torch.float32),
        "with_recipes": nc.load(HERE / "llama_fp8", "cpu", torch.float32, "checkpoint"),
    }
    with_factors = nc.quantize_model(layers(), "mxfp8").state_dict() | {"0.pre_quant_scale": torch.linspace(1, 2, 64)}
    modules = {"scaled": nc.load_into(layers(), with_factors), "training": nc.convert_for_training(layers(), "mxfp8")}
    expected |= {name: model(IDS).logits for name, model in models.items()}
    expected |= {name: module(expected["x"]) for name, module in modules.items()}
    torch.save({"models": models, "modules": modules}, HERE / "pickles.pt")
    save_file(expected, HERE / "expected.st")


if __name__ == "__main__":
    main()
