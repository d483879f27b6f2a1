"""KL from the dense model after calibration, as docs/quality.md reports it.

python examples/calibration_quality.py calibration.txt test.txt [--format F] [--activations F] [--bits B]
"""

import argparse
import itertools
import time
from pathlib import Path

import torch

import narrowcast as nc
from narrowcast.calibration.tokenizing import token_rows
from narrowcast.checkpoints.files import locate
from narrowcast.integrations.transformers.tokenizer import load_tokenizer

parser = argparse.ArgumentParser()
parser.add_argument("calibration", type=Path)
parser.add_argument("tests", type=Path, nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--format", default="nvfp4")
parser.add_argument("--activations")
parser.add_argument("--bits", type=float)
parser.add_argument("--recipe", default="default", help="default, thorough, or none for plain rounding")
options = parser.parse_args()
tokenizer = load_tokenizer(locate(options.model))


def first_rows(path: Path, count: int) -> list[torch.Tensor]:
    return list(itertools.islice(token_rows(path, tokenizer, 512), count))


model, samples = nc.load(options.model), first_rows(options.calibration, 32)
started = time.perf_counter()
if options.recipe == "none":
    nc.quantize_model(model, options.format, options.activations)
else:
    nc.calibrate(model, options.format, samples, options.activations, options.bits, recipe=options.recipe)
print(f"quantized in {time.perf_counter() - started:.0f} s")
dense = nc.load(options.model, dtype=torch.float32)
for path in options.tests:
    print(path.name, nc.evaluate(model.float(), first_rows(path, 16), dense))
