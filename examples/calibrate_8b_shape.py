"""Time and peak GPU memory of calibration, on two blocks of a Llama-3.1-8B shape with random weights."""

import time

import torch
import transformers

import narrowcast as nc

ROWS = 112  # what `narrowcast convert --calibrate` takes for this width

config = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=2, num_key_value_heads=8
)
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu()
torch.cuda.reset_peak_memory_stats()
started = time.perf_counter()


def report(done: int, total: int) -> None:
    torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - started, torch.cuda.max_memory_allocated() / 1e9
    print(f"layer {done} of {total}: {seconds:.1f} s, peak {peak:.1f} GB")


nc.calibrate(model, "nvfp4", torch.randint(config.vocab_size, (ROWS, 512)), device="cuda", progress=report)
