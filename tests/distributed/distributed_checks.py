"""What test_distributed.py runs on every rank: torchrun ... distributed_checks.py DEVICE [CHECK ...]"""

import copy
import sys

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import GOLDEN, TOLERANCE, assert_equal, assert_same_parts, randn, relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import narrowcast as nc

FORMATS = ["nvfp4", "mxfp4", "mxfp6_e2m3", "fp8_e4m3:tensor", "fp8_e4m3:row", "fp8_e4m3:1x128", "fp8_e4m3:128x128"]
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def formats_on(mesh):
    """A GPU compiles kernels for each format, and shards them all by the same code."""
    return FORMATS if mesh.device_type == "cpu" else FORMATS[:1]


def values(q):
    return q.dequantize(torch.float32)


def assert_close(actual, expected, mesh):
    """Ranks add up their parts in another order. A GPU's FP8 sums also keep fewer bits."""
    tolerance = TOLERANCE[torch.float32 if mesh.device_type == "cpu" else torch.float16]
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < tolerance


def mlp(mesh, width, hidden):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width)).to(mesh.device_type)


def inputs(mesh, *shape, seed=0):
    return randn(*shape, dtype=torch.float32, device=mesh.device_type, seed=seed)


def results(model, x):
    """The output, and the gradients of x and the trainable parameters."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    out = model(x)
    (out * randn(*out.shape, device=x.device)).sum().backward()
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    return [out.detach(), x.grad, *(each.full_tensor() if hasattr(each, "placements") else each for each in gradients)]


def assert_same_results(model, unsharded, x, mesh):
    for actual, expected in zip(results(model, x), results(unsharded, x), strict=True):
        assert_close(actual, expected, mesh)


def tensor_parallel(model, mesh, **options):
    return parallelize_module(copy.deepcopy(model), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, **options)


@check
def case_29_shards_hold_the_same_values(mesh):
    for format in formats_on(mesh):
        for shape, dim in [((97, 64), 0), ((97, 64), 1), ((300, 256), 0), ((300, 256), 1), ((1, 64), 0), ((5, 63), 1)]:
            q = nc.quantize(inputs(mesh, *shape), format)
            elsewhere = nc.quantize(inputs(mesh, *shape, seed=dist.get_rank()), format)
            pieces = values(q).chunk(mesh.size(), dim)
            for source, rank in [(elsewhere, 0), (q, None)]:
                sharded = distribute_tensor(source, mesh, [Shard(dim)], src_data_rank=rank)
                local = sharded.to_local()
                assert isinstance(local, nc.QTensor)
                assert_equal(values(local), pieces[dist.get_rank()] if dist.get_rank() < len(pieces) else pieces[0][:0])
                if shape[dim] >= 64 and "128x128" not in format:
                    assert local.format == format
                    assert local.nbytes < q.nbytes * (1 / mesh.size() + 0.1)
                whole = sharded.full_tensor()
                assert_equal(values(whole), values(q))
                assert_same_parts(torch.empty_like(q).copy_(whole), q)
            assert_same_parts(distribute_tensor(elsewhere, mesh, [Replicate()]).to_local(), q)


@check
def experts_shard_with_their_scales(mesh):
    experts = torch.stack([nc.quantize(inputs(mesh, 8, 32) * (1 + at), "nvfp4") for at in range(4)])
    sharded = distribute_tensor(experts, mesh, [Shard(0)])
    assert_same_parts(sharded.to_local(), experts.chunk(mesh.size())[dist.get_rank()])
    assert_equal(values(sharded.full_tensor()), values(experts))


@check
def torchs_own_linear_takes_sharded_weights(mesh):
    q, x = nc.quantize(inputs(mesh, 96, 64), "nvfp4"), inputs(mesh, 5, 64)
    for of_weight, of_x in [(Shard(0), Replicate()), (Shard(1), Shard(1))]:
        out = F.linear(distribute_tensor(x, mesh, [of_x]), distribute_tensor(q, mesh, [of_weight]))
        assert_close(out.full_tensor(), nc.linear(x, q), mesh)


@check
def fsdp_equals_unsharded(mesh):
    for format in formats_on(mesh):
        for hidden in (97, 300, 1):
            unsharded, x = nc.quantize_model(mlp(mesh, 64, hidden), format), inputs(mesh, 3, 5, 64)
            model = copy.deepcopy(unsharded)
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=mesh)
            for _ in range(2):  # the second gather fills the memory of the first
                assert_same_results(model, unsharded, x, mesh)
            local = model[2].weight.to_local()
            assert (type(local), local.shape[0]) == (nc.QTensor, 64 // mesh.size())


@check
def fsdp_frees_the_gathered_weight_and_loads_new_ones(mesh):
    for hidden in (96, 97):
        model, other = (nc.quantize_model(mlp(mesh, 64, hidden), "nvfp4", scale_rule=rule) for rule in (None, "mse"))
        for each in (model, other):
            fully_shard(each, mesh=mesh, reshard_after_forward=True, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        seen, x = [], inputs(mesh, 4, 64)
        model[0].register_forward_hook(lambda layer, *_, seen=seen: seen.append(layer.weight))
        with torch.no_grad():
            before = model(x)
            assert (seen[0].dtype, seen[0]._codes.untyped_storage().size()) == (torch.bfloat16, 0)
            model.load_state_dict(other.state_dict())
            assert_equal(model(x), other(x))
            assert not torch.equal(model(x), before)


@check
def fsdp_trains_adapters_on_a_mixture_of_experts(mesh):
    def adapted():
        base = nc.load(GOLDEN / "checkpoints" / "ct_nvfp4_qwen3moe", mesh.device_type, torch.float32, None)
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    unsharded, model, tokens = adapted(), adapted(), torch.arange(9, device=mesh.device_type)[None]
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    for each in (unsharded, model):
        each(tokens, labels=tokens).loss.backward()
    for ours, theirs in zip(model.parameters(), unsharded.parameters(), strict=True):
        if theirs.requires_grad:
            assert_close(ours.grad.full_tensor(), theirs.grad, mesh)


@check
def a_sharded_model_is_not_saved_in_pieces(mesh):
    with pytest.raises(nc.UnsupportedError, match="is sharded"):
        nc.save(fully_shard(nc.quantize_model(mlp(mesh, 64, 96), "nvfp4"), mesh=mesh), "never written")


@check
def fsdp_offloads_to_the_cpu(mesh):
    unsharded = nc.quantize_model(mlp(mesh, 64, 96), "nvfp4").requires_grad_(False)
    policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    model = fully_shard(copy.deepcopy(unsharded), mesh=mesh, offload_policy=policy)
    assert_same_results(model, unsharded, inputs(mesh, 4, 64), mesh)
    assert model[0].weight.to_local().codes.is_cpu


@check
def ddp_trains_beside_frozen_weights(mesh):
    unsharded = nc.quantize_model(mlp(mesh, 64, 96), "nvfp4")
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(unsharded), init_sync=False)
    assert_same_results(model, unsharded, inputs(mesh, 4, 64), mesh)


@check
def training_recipes_shard(mesh):
    x = inputs(mesh, 32, 64)
    for recipe in ("fp8_hybrid", "mxfp8"):
        unsharded = nc.convert_for_training(mlp(mesh, 64, 128), recipe)
        assert_same_results(fully_shard(copy.deepcopy(unsharded), mesh=mesh), unsharded, x, mesh)
    # Shards of whole MX blocks round as the whole does. A tensor's scale is each shard's own.
    assert_same_results(tensor_parallel(unsharded, mesh), unsharded, x, mesh)


@check
def case_29_tensor_parallel_equals_unsharded(mesh):
    for format in formats_on(mesh):
        for hidden in (97, 256, 400):  # uneven; whole blocks; cut inside a block of every format
            unsharded, x = nc.quantize_model(mlp(mesh, 64, hidden), format), inputs(mesh, 3, 5, 64)
            for rank in (0, None):
                model = tensor_parallel(unsharded, mesh, src_data_rank=rank)
                assert_same_results(model, unsharded, x, mesh)
            assert "format=" in repr(model)


@check
def tensor_parallel_keeps_the_activation_recipe(mesh):
    for format, scale in [
        ("fp8_e4m3", None),
        ("fp8_e4m3", 0.01),
        ("fp8_e4m3:row", None),
        ("nvfp4", None),
        ("mxfp8", None),
    ]:
        unsharded, x = nc.quantize_model(mlp(mesh, 64, 128), format, format), inputs(mesh, 3, 5, 64)
        if scale is not None:
            unsharded[2].activation_scale = x.new_tensor(scale)
        assert_same_results(tensor_parallel(unsharded, mesh), unsharded, x, mesh)


@check
def sharded_layers_move_load_and_compile(mesh):
    x = inputs(mesh, 6, 64)
    for hidden in (128, 400):
        first, second = (nc.quantize_model(mlp(mesh, 64, hidden), "nvfp4", scale_rule=rule) for rule in (None, "mse"))
        model = tensor_parallel(first, mesh).to(mesh.device_type)
        model.load_state_dict(tensor_parallel(second, mesh).state_dict())
        assert_close(model(model(x)), second(second(x)), mesh)
        assert_same_results(torch.compile(model, fullgraph=True, backend="aot_eager"), second, x, mesh)
    if mesh.size() > 1:
        with pytest.raises(nc.UnsupportedError, match="inside a block"):
            model[2].weight.full_tensor()
    model = fully_shard(copy.deepcopy(first), mesh=mesh).to(mesh.device_type)
    assert "format=nvfp4" in repr(model)
    with pytest.raises(TypeError, match="must all be DTensors"):
        model[0](x)
    assert_same_results(model, first, x, mesh)


@check
def fsdp_on_top_of_tensor_parallel(mesh):
    for shape in [(mesh.size(), 1), (1, mesh.size())]:
        both = init_device_mesh(mesh.device_type, shape, mesh_dim_names=("dp", "tp"))
        unsharded = nc.quantize_model(mlp(mesh, 64, 128), "nvfp4")
        model = fully_shard(tensor_parallel(unsharded, both["tp"]), mesh=both["dp"])
        for _ in range(2):
            assert_same_results(model, unsharded, inputs(mesh, 4, 64), mesh)


if __name__ == "__main__":
    device_type, *only = sys.argv[1:]
    dist.init_process_group("gloo" if device_type == "cpu" else "nccl")
    world = init_device_mesh(device_type, (dist.get_world_size(),))
    for name in only or CHECKS:
        CHECKS[name](world)
        print(f"passed: {name};", flush=True)
    dist.destroy_process_group()
