import copy
import io

import pytest
import torch
from helpers import assert_equal, assert_same_parts, needs_gpu, needs_hopper, randn, relative_error
from torch import nn

import narrowcast as nc
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.tensor import stored_parts


def mlp(device="cpu", seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 48, bias=False)).to(device, dtype)


def quantized_names(model):
    return [name.removesuffix(".weight") for name, weight in model.named_parameters() if isinstance(weight, nc.QTensor)]


def dense_twin(quantized, original):
    original.load_state_dict(quantized.state_dict())
    return original


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_layers_become_linear_calls(activations, device):
    model, x = mlp(device), randn(5, 512, device=device)
    w, bias = nc.quantize(model[0].weight, "nvfp4"), model[0].bias
    assert nc.quantize_model(model, "nvfp4", activations) is model
    assert isinstance(model[0], nn.Linear)
    assert_same_parts(model[0].weight, w)
    assert_equal(model[0](x), nc.linear(x, nc.prepare(w), bias, activations))


def test_a_bare_layer_keeps_its_hooks():
    layer, seen = nn.Linear(32, 8), []
    layer.register_forward_hook(lambda *_: seen.append(1))
    nc.quantize_model(layer, "mxfp8")(torch.ones(32))
    assert isinstance(layer.weight, nc.QTensor)
    assert seen == [1]


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (["lm_head"], ["mlp.gate", "mlp.gate_proj"]),
        ("gate", ["lm_head", "mlp.gate_proj"]),
        (["mlp"], ["lm_head"]),
        (["mlp.*_proj", "lm_head"], ["mlp.gate"]),
        ([], ["lm_head", "mlp.gate", "mlp.gate_proj"]),
    ],
)
def test_skip(skip, expected):
    inner = nn.ModuleDict({"gate": nn.Linear(32, 8), "gate_proj": nn.Linear(32, 8)})
    model = nn.ModuleDict({"lm_head": nn.Linear(32, 8), "mlp": inner})
    assert quantized_names(nc.quantize_model(model, "mxfp4", skip=skip)) == expected


def test_a_skip_entry_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'lm_haed' matches no module"):
        nc.quantize_model(mlp(), "mxfp4", skip=["lm_haed"])


def test_an_error_leaves_the_model_whole():
    model = mlp()
    model[2].double()
    with pytest.raises(TypeError, match="weight of 2"):
        nc.quantize_model(model, "nvfp4")
    assert quantized_names(model) == []
    with pytest.raises(ValueError, match="round it twice"):
        nc.quantize_model(nc.quantize_model(mlp(), "mxfp8"), "nvfp4")


def test_shared_weights_stay_one_copy():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    nc.quantize_model(model, "nvfp4")
    assert model[0].weight.codes.data_ptr() == model[1].weight.codes.data_ptr()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_modules_that_use_a_childs_weight(mode):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    twin, x = copy.deepcopy(layer), randn(2, 5, 32, dtype=torch.float32)
    nc.quantize_model(layer, "nvfp4")
    assert quantized_names(layer) == ["self_attn.out_proj", "linear1", "linear2"]
    twin = dense_twin(layer, twin)
    with mode():
        assert relative_error(layer(x), twin(x)) < 1e-5


def test_gpt2_keeps_its_weights_transposed():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50)).eval()
    twin, ids = copy.deepcopy(model), torch.arange(8)[None]
    assert len(quantized_names(nc.quantize_model(model, "mxfp4"))) == 4
    assert relative_error(model(ids).logits, dense_twin(model, twin)(ids).logits) < 1e-5


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_e4m3:row"])
def test_casts_moves_and_saving_leave_the_parts_intact(format, device):
    model = nc.quantize_model(mlp(), format)
    original = model[0].weight.clone()
    for change in (lambda m: m.to(device), nn.Module.half, nn.Module.float, nn.Module.bfloat16, copy.deepcopy):
        model = change(model)
        assert_same_parts(model[0].weight, original)
        assert model[0].weight.dtype == model[0].bias.dtype
        assert not model[0].weight.requires_grad
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    x = randn(3, 512, device=device)
    for assign in (False, True):
        other = nc.quantize_model(mlp(device, seed=1), format)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
        assert_same_parts(other.state_dict()["0.weight"], original)
        assert_equal(other(x), model(x))
    assert_same_parts(model.cpu()[0].weight, original)


def test_a_model_made_on_meta_takes_saved_weights():
    saved, x = nc.quantize_model(mlp(), "nvfp4"), randn(3, 512)
    model = nc.quantize_model(mlp("meta"), "nvfp4").to_empty(device="cpu")
    model.load_state_dict(saved.state_dict())
    assert_equal(model(x), saved(x))


@pytest.mark.parametrize("activations", [None, "fp8_e4m3:row"])
def test_compiles_to_one_graph_before_any_eager_call(activations, device, fresh_dynamo):
    model = nc.quantize_model(mlp(device), "nvfp4", activations)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for m in (5, 37):
            x = randn(m, 512, device=device)
            assert_equal(compiled(x), model(x))
    model.half()  # Module._apply alone refuses a weight that dynamo has seen


def test_compiles_with_gradients(fresh_dynamo):
    model, x = nc.quantize_model(mlp(), "mxfp8", "mxfp8"), randn(5, 512).requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (compiled, model)))


@needs_gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
@torch.no_grad()
def test_a_captured_graph_sees_loaded_weights(format):
    model, other = (nc.quantize_model(mlp("cuda", seed), format) for seed in (0, 1))
    x, graph = randn(4, 512, device="cuda"), torch.cuda.CUDAGraph()
    expected = other(x)
    with torch.cuda.graph(graph):
        y = model(x)
    model.load_state_dict({name: value.cpu() for name, value in other.state_dict().items()})
    graph.replay()
    assert_equal(y, expected)


@needs_hopper
def test_layers_reach_the_tuned_kernel_with_one_copy_of_the_weight():
    before = torch.cuda.memory_allocated()
    layer = nc.quantize_model(nn.Linear(4096, 4096, bias=False, dtype=torch.bfloat16), "nvfp4").cuda()
    assert torch.cuda.memory_allocated() - before <= 4096 * 4096 * 9 // 16 + (1 << 20)
    assert stored_parts(layer.weight).nbytes == layer.weight.nbytes
    with record_kernels() as used:
        layer(randn(1, 4096, device="cuda"))
    assert [entry.name for entry in used] == ["hopper_gemv"]
