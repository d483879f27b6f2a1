"""Generate with a Llama-3.1-8B-shaped model of random weights in NVFP4. Needs a GPU with 20 GB."""

import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import narrowcast as nc

NEW_TOKENS = 128

config = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
nc.optimize(nc.quantize_model(model, "nvfp4"))

packed = [weight for weight in model.parameters() if isinstance(weight, nc.QTensor)]
bits = 8 * sum(weight.nbytes for weight in packed) / sum(weight.numel() for weight in packed)
print(f"{len(packed)} layers at {bits:.2f} bits; {torch.cuda.memory_allocated() / 1e9:.2f} GB on the GPU")
print("kernel:", nc.supports("linear", "bf16", "nvfp4").kernel)

prompt = torch.arange(16, device="cuda")[None]
model.generate(prompt, max_new_tokens=3, do_sample=False)  # compiles the kernels and captures a step
started = time.perf_counter()
tokens = model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
print(f"{len(tokens) - prompt.numel()} tokens at {NEW_TOKENS / (time.perf_counter() - started):.1f} a second")
