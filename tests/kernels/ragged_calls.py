"""Run every tile of one kernel on ragged shapes and bad offsets. test_sanitizer.py watches this."""

import sys

import torch

from narrowcast.kernels.contract.specs import sample_call
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS, target_of

ROW = "fp8_e4m3:row"
CASES = [
    ("hopper_fp4", LinearVariant("linear", ("bf16", "nvfp4"), 1001, 333)),
    ("hopper_fp4", LinearVariant("linear", ("mxfp8", "mxfp4"), 2304, 70)),
    ("hopper_gemv", LinearVariant("linear", ("bf16", "nvfp4"), 1002, 333)),
    ("hopper_gemv", LinearVariant("grouped_linear", ("fp16", "mxfp4"), 2114, 384, experts=3, epilogue="silu_mul")),
    ("hopper_fp4_fp8", LinearVariant("grouped_linear", (ROW, "mxfp4"), 1001, 133, experts=3, out_format="nvfp4")),
    ("hopper_widened", LinearVariant("grouped_linear", ("bf16", "mxfp8"), 384, 150, experts=3, epilogue="silu_mul")),
    ("hopper_widened", LinearVariant("linear", ("bf16", "nvfp4"), 1216, 5)),
    ("hopper_mxfp8", LinearVariant("linear", ("bf16", "mxfp8"), 1001, 333)),
    ("mma_fp4", LinearVariant("grouped_linear", ("bf16", "nvfp4"), 1001, 333, experts=3)),
    ("mma_widened", LinearVariant("linear", ("bf16", "mxfp6_e2m3"), 1152, 133)),
    ("mma_widened", LinearVariant("linear", (ROW, "fp8_e4m3:128x128"), 1168, 150, epilogue="silu_mul")),
    ("widened_dot", LinearVariant("linear", ("bf16", "fp8_e5m2:1x128"), 2700, 133)),
    ("hopper_fp8", LinearVariant("linear", ("fp8_e4m3:1x128", "fp8_e4m3:128x128"), 1168, 133)),
    (
        "fp8_dot",
        LinearVariant("grouped_linear", (ROW, ROW), 261, 134, experts=3, epilogue="silu_mul", out_format="mxfp8"),
    ),
    ("widened_dot", LinearVariant("grouped_linear", ("nvfp4", "mxfp6_e2m3"), 261, 133, experts=3)),
    ("widened_dot", LinearVariant("grouped_input_gradient", ("bf16", "nvfp4"), 261, 133, experts=3)),
]

if __name__ == "__main__":
    name, variant = CASES[int(sys.argv[1])]
    device = torch.device("cuda", 0)
    chip = TARGETS["sm_86" if name.startswith("mma") else "sm_90"]
    entry = next(each for each in entries_for(variant.op, variant.formats, chip) if each.name == name)
    for rows in (1, 7, 1301):
        call = sample_call(variant, rows, device, entry.layout)
        for tile in entry.tiles_for(variant, target_of(device)):
            run_entry(entry, call, target_of(device), tile)
        if variant.experts:
            for given in [(rows + 9, -4, 2**31 - 1), (-(2**31), 0, -1), (5, 2, 4)]:
                call.offsets.copy_(torch.tensor(given))
                run_entry(entry, call, target_of(device))
    torch.cuda.synchronize()
