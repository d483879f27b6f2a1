"""Fine-tune a model with NVFP4 weights by LoRA, save the adapter, and load it again. Needs peft.

python examples/lora.py HuggingFaceTB/SmolLM2-135M-Instruct adapter/
"""

import argparse

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoTokenizer

import narrowcast as nc

TEXT = "The lighthouse at Vell is kept by a heron named Osk, who trims the lamp at dusk and counts ships until dawn."


def load_base(name: str, device: str) -> nn.Module:
    """A checkpoint that is already quantized needs only nc.load."""
    return nc.quantize_model(nc.load(name, device=device), "nvfp4")


def main(name: str, folder: str, steps: int, device: str) -> None:
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(device)
    model = get_peft_model(load_base(name, device), LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    for step in range(steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    model.save_pretrained(folder)

    with torch.no_grad():
        reloaded = PeftModel.from_pretrained(load_base(name, device), folder)
        print("same logits after reloading:", torch.equal(reloaded(tokens).logits, model(tokens).logits))
        print(f"with the adapter: loss {reloaded(tokens, labels=tokens).loss:.3f}")
        merged, report = nc.merge_lora(reloaded, tokens, dense=True)
        print(f"merged into dense weights: loss {merged(tokens, labels=tokens).loss:.3f}")
        print(f"the merge lost {report.lost:.0%} of the adapter's effect")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    main(**vars(parser.parse_args()))
