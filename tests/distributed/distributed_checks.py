"""What test_distributed.py runs on every rank: torchrun ... distributed_checks.py DEVICE [CHECK ...]"""

import copy
import itertools
import shutil
import sys
import tempfile

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from helpers import GOLDEN, TOLERANCE, assert_equal, assert_same_parts, randn, relative_error
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import narrowcast as nc

FORMATS = ["nvfp4", "mxfp4", "mxfp6_e2m3", "fp8_e4m3:tensor", "fp8_e4m3:row", "fp8_e4m3:1x128", "fp8_e4m3:128x128"]
SHARING_SCALES = ["nvfp4", "mxfp6_e2m3", "fp8_e4m3:tensor", "fp8_e4m3:128x128"]  # each in its own way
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


def seeded(mesh, format, seed, hidden=97, device=None):
    """In NVFP4, with scales that rounding its values again would not find."""
    torch.manual_seed(seed)
    with torch.device(device or mesh.device_type):
        model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 64))
    return nc.quantize_model(model, format, scale_rule="mse" if format == "nvfp4" else None)


def assert_holds(model, expected):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert state.keys() == expected.state_dict().keys()
    for key, tensor in expected.state_dict().items():
        assert type(state[key]) is type(tensor)
        assert_equal(*(values(each) if isinstance(each, nc.QTensor) else each for each in (state[key], tensor)))


PLACEMENTS = {
    "whole": lambda model, mesh: model,
    "fsdp": lambda model, mesh: fully_shard(model, mesh=mesh),
    "tensor parallel": lambda model, mesh: tensor_parallel(model, mesh, src_data_rank=None),
}


@check
def ddp_gives_every_rank_the_first_ones_weights(mesh):
    for format in formats_on(mesh):
        first = seeded(mesh, format, 0)
        model = nn.parallel.DistributedDataParallel(seeded(mesh, format, dist.get_rank()))
        assert_holds(model, first)
        assert_same_results(model, first, inputs(mesh, 4, 64), mesh)
    first, own = seeded(mesh, "nvfp4", 0), seeded(mesh, "nvfp4", dist.get_rank())
    for model in (first, own):  # a dtype of its own gives a weight a bucket of its own
        model[0].weight = nn.Parameter(model[0].weight.half(), requires_grad=False)
    assert_holds(nn.parallel.DistributedDataParallel(own), first)


@check
def a_full_state_dict_loads_from_rank_0_or_from_all(mesh):
    x = inputs(mesh, 4, 64)
    for format, (kind, placed), device, from_rank_0 in itertools.product(
        SHARING_SCALES if mesh.device_type == "cpu" else FORMATS[:1], PLACEMENTS.items(), (None, "meta"), (True, False)
    ):
        hidden = 256 if kind == "tensor parallel" else 97
        source, model = seeded(mesh, format, 0, hidden), placed(seeded(mesh, format, 1, hidden, device), mesh)
        state = {} if from_rank_0 and dist.get_rank() else source.state_dict()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=from_rank_0)
        set_model_state_dict(model, state, options=options)
        assert_holds(model, source)
        assert_close(model(x), source(x), mesh)


@check
def a_broadcast_keeps_dense_and_packed_apart(mesh):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for device in (None, "meta"):
        model, dense = fully_shard(seeded(mesh, "nvfp4", 1, device=device), mesh=mesh), mlp(mesh, 64, 97)
        with pytest.raises(nc.UnsupportedError, match="quantize"):
            set_model_state_dict(model, {} if dist.get_rank() else dense.state_dict(), options=options)
    model, source = fully_shard(mlp(mesh, 64, 97), mesh=mesh), seeded(mesh, "nvfp4", 1)
    set_model_state_dict(model, {} if dist.get_rank() else source.state_dict(), options=options)
    assert_holds(model, nc.dequantize_model(source))


@check
def a_distributed_checkpoint_loads_sharded_or_whole(mesh):
    folders = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folders)
    for format, saved_as, loaded_as in itertools.product(SHARING_SCALES, PLACEMENTS, PLACEMENTS):
        source, path = seeded(mesh, format, 0, 256), f"{folders[0]}/{format.replace(':', '_')}{saved_as}{loaded_as}"
        dcp.save(get_model_state_dict(PLACEMENTS[saved_as](copy.deepcopy(source), mesh)), checkpoint_id=path)
        model = PLACEMENTS[loaded_as](seeded(mesh, format, 1, 256), mesh)
        state = get_model_state_dict(model)
        dcp.load(state, checkpoint_id=path)  # in place, as for a dense model
        assert_holds(model, source)
    halves = [nc.quantize(inputs(mesh, 8, 32) * size, "nvfp4") for size in (1, 3)]
    dcp.save({"weight": torch.cat(halves)}, checkpoint_id=f"{folders[0]}/two global scales")
    with pytest.raises(dcp.CheckpointException, match="scales do not fit"):
        dcp.load(
            {"weight": nc.quantize(inputs(mesh, 16, 32), "nvfp4")}, checkpoint_id=f"{folders[0]}/two global scales"
        )
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folders[0])


@check
def an_asynchronous_checkpoint_holds_the_weights_as_they_were(mesh):
    folders, group = [tempfile.mkdtemp() if dist.get_rank() == 0 else None], dist.new_group(backend="gloo")
    dist.broadcast_object_list(folders)
    for at, (format, kind, has_writer) in enumerate(itertools.product(SHARING_SCALES[::3], PLACEMENTS, (False, True))):
        source, path = seeded(mesh, format, 0, 256), f"{folders[0]}/{at}"
        model = PLACEMENTS[kind](copy.deepcopy(source), mesh)
        state = get_model_state_dict(model)
        # A writer brings a stager of its own.
        where = {"storage_writer": dcp.FileSystemWriter(path)} if has_writer else {"checkpoint_id": path}
        saving = dcp.async_save(state, process_group=group, **where)
        model.load_state_dict(PLACEMENTS[kind](seeded(mesh, format, 1, 256), mesh).state_dict())
        saving.result()
        dcp.load(get_model_state_dict(model), checkpoint_id=path)
        assert_holds(model, source)
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folders[0])


@check
def training_recipes_shard(mesh):
    x = inputs(mesh, 32, 64)
    for recipe in ("fp8_hybrid", "mxfp8"):
        unsharded = nc.convert_for_training(mlp(mesh, 64, 128), recipe)
        assert_same_results(fully_shard(copy.deepcopy(unsharded), mesh=mesh), unsharded, x, mesh)
    # Shards of whole MX blocks round as the whole does. A tensor's scale is each shard's own.
    assert_same_results(tensor_parallel(unsharded, mesh), unsharded, x, mesh)


@check
def training_recipes_shard_with_experts(mesh):
    tokens = torch.arange(9, device=mesh.device_type)[None]
    dense = nc.dequantize_model(nc.load(GOLDEN / "checkpoints" / "ct_nvfp4_qwen3moe", mesh.device_type, torch.float32))
    for recipe in ("fp8_row", "fp8_block", "nvfp4"):
        unsharded, model = (nc.convert_for_training(copy.deepcopy(dense).requires_grad_(), recipe) for _ in range(2))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        for each in (unsharded, model):
            torch.manual_seed(0)
            each(tokens, labels=tokens).loss.backward()
        for ours, theirs in zip(model.parameters(), unsharded.parameters(), strict=True):
            assert_close(ours.grad.full_tensor(), theirs.grad, mesh)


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
