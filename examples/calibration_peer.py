"""llm-compressor's checkpoint from the samples of docs/quality.md. It needs llmcompressor, and not narrowcast.

python examples/calibration_peer.py calibration.txt DST [--scheme NVFP4] [--first smoothquant]
narrowcast eval DST --reference MODEL --text test.txt --samples 16 --dtype fp32
"""

import argparse
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform import SmoothQuantModifier, SpinQuantModifier

ROWS, LENGTH = 32, 512

parser = argparse.ArgumentParser()
parser.add_argument("calibration", type=Path)
parser.add_argument("destination")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--scheme", default="NVFP4", help="such as NVFP4, or MXFP4A16 for weights alone")
parser.add_argument("--first", choices=["smoothquant", "spinquant"], help="a modifier to run before GPTQ")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
ids = tokenizer(options.calibration.read_text("utf-8"), add_special_tokens=False, return_tensors="pt").input_ids
rows = [{"input_ids": row} for row in ids[0, : ROWS * LENGTH].view(ROWS, LENGTH)]

scheme = preset_name_to_scheme(options.scheme, ["Linear"])
scheme.weights.observer = "nvfp4_expanded_imatrix"  # its search by the inputs' sizes; it serves MX scales too
scheme.weights.observer_kwargs = {"grid": 40}
recipe = [GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])]
if options.first == "smoothquant":
    recipe.insert(0, SmoothQuantModifier())
if options.first == "spinquant":  # the two rotations that go into the weights, so that nothing is added at run time
    recipe.insert(0, SpinQuantModifier(rotations=["R1", "R2"], transform_block_size=32))

model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
dataset = torch.utils.data.DataLoader(rows)
oneshot(model, processor=tokenizer, dataset=dataset, recipe=recipe, pipeline="independent")  # one after the other
model.save_pretrained(options.destination)
tokenizer.save_pretrained(options.destination)
