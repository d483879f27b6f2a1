"""Time and peak GPU memory of calibration, on the first blocks of a Llama-3.1-8B shape with random weights.

python examples/calibrate_8b_shape.py [--blocks 2] [--device cpu --shrink 32]
"""

import argparse
import time

import torch
import transformers

import narrowcast as nc

BLOCKS, LAYERS_A_BLOCK = 32, 7
ROWS = 112  # what `narrowcast convert --calibrate` takes for this width

parser = argparse.ArgumentParser()
parser.add_argument("--blocks", type=int, default=2, help="the first also pays for compiling")
parser.add_argument("--device", type=torch.device, default="cuda")
parser.add_argument("--shrink", type=int, default=1, help="divide the widths and rows by this, for a quick trial")
options = parser.parse_args()
is_gpu = options.device.type == "cuda"

config = transformers.LlamaConfig(
    vocab_size=128256 // options.shrink,
    hidden_size=4096 // options.shrink,
    intermediate_size=14336 // options.shrink,
    num_hidden_layers=options.blocks,
    num_key_value_heads=8,
)
with options.device:  # a GPU draws random weights faster
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu()
samples = torch.randint(config.vocab_size, (ROWS // options.shrink, 512))
if is_gpu:
    torch.cuda.reset_peak_memory_stats(options.device)
ends = [time.perf_counter()]  # the start, then the end of each block


def report(done: int, total: int) -> None:
    peak = ""
    if is_gpu:
        torch.cuda.synchronize(options.device)
        peak = f", peak {torch.cuda.max_memory_allocated(options.device) / 1e9:.1f} GB"
    print(f"layer {done} of {total}: {time.perf_counter() - ends[0]:.1f} s{peak}", flush=True)
    if done % LAYERS_A_BLOCK == 0:
        ends.append(time.perf_counter())
        seconds = ends[-1] - ends[-2]
        minutes = (ends[-1] - ends[0] + seconds * (BLOCKS - len(ends) + 1)) / 60
        print(f"block {len(ends) - 1}: {seconds:.1f} s; {BLOCKS} extrapolate to {minutes:.1f} minutes", flush=True)


nc.calibrate(model, "nvfp4", samples, device=options.device, progress=report)
