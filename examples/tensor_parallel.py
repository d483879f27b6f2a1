"""Split an MLP with NVFP4 weights over GPUs, or over CPU processes, by torch's own tensor-parallel plans.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import narrowcast as nc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
mesh = init_device_mesh(args.device, (dist.get_world_size(),))  # this also picks each rank's GPU

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(args.width, 4 * args.width), nn.GELU(), nn.Linear(4 * args.width, args.width))
nc.quantize_model(model.bfloat16(), "nvfp4", device=args.device)
x = torch.randn(16, args.width, dtype=torch.bfloat16).to(args.device)

with torch.no_grad():
    expected = model(x)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    error = (model(x) - expected).norm() / expected.norm()
print(f"rank {dist.get_rank()} holds {model[0].weight.to_local()}; relative difference from unsharded {error:.4f}")
dist.destroy_process_group()
