import peft
import torch
from checkpoint_helpers import tiny
from helpers import randn
from torch import nn

import narrowcast as nc

MIXTURES = ["ct_nvfp4_qwen3moe", "hf_fp8_ue8m0_qwen3moe", "gptoss_mxfp4"]
SAMPLES, HELD_OUT = torch.randint(48, (2, 24, 32), generator=torch.Generator().manual_seed(0))


def values(layer):
    return layer.weight.dequantize(torch.float32)


def with_adapter(format="nvfp4", size=0.05, device="cpu", bias=True, **config):
    """Two quantized layers and a dense one, each with a random adapter."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 48, bias), nn.Linear(48, 32), nn.Linear(32, 8)).to(device)
    nc.quantize_model(model, format, skip=["2"])
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=["0", "1", "2"], **config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data = randn(*parameter.shape, dtype=torch.float32, device=device) * size
    return model


def adapt(base, size, **config):
    """With a random LoRA, by default on every linear layer."""
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | config)
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.detach().normal_(std=size)
    return model


def with_expert_adapters(base, size=0.05, targets=("experts.gate_up_proj", "experts.down_proj")):
    return adapt(base, size, target_modules=[], target_parameters=list(targets))


def narrow_model(kind="llama", **settings):
    """Its inputs fill few directions, as a trained model's do. That is the room in which calibration works."""
    model = tiny(kind, **settings)
    table = model.get_input_embeddings().weight.detach()
    table.copy_(table[:, :6] @ torch.randn(6, table.shape[1]) * 10)
    return model
