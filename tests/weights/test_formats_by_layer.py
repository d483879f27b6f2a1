import copy
import gc
import io
import weakref

import pytest
import torch
from checkpoint_helpers import dense_twin, logits, packed, tiny
from helpers import ALL_FORMATS, assert_equal, assert_same_parts, randn, relative_error
from torch import nn

import narrowcast as nc

ENDS = {"lm_head": "fp8_e4m3:row", "embed_tokens": "fp8_e4m3:row"}


def formats_of(model):
    return {name.split(".")[-2]: weight.format for name, weight in packed(model.state_dict()).items()}


def test_formats_win_over_skip_and_later_entries_over_earlier():
    formats = {"model": "mxfp8", "mlp.*": "MXFP4", "down_proj": None, "lm_head": "fp8_e4m3"}
    model = nc.quantize_model(tiny("llama"), "nvfp4", skip=["lm_head", "self_attn"], formats=formats)
    attention = dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj"], "mxfp8")
    assert formats_of(model) == attention | {"gate_proj": "mxfp4", "up_proj": "mxfp4", "lm_head": "fp8_e4m3:tensor"}


@pytest.mark.parametrize(
    ("formats", "message"),
    [({"lm_haed": "mxfp8"}, "'lm_haed' matches no"), ({"lm_head": "int3"}, "unknown format"), (["a"], "must map")],
)
def test_bad_formats(formats, message):
    model = tiny("llama")
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize_model(model, "nvfp4", formats=formats)
    assert not formats_of(model)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_an_embedding_gives_its_dequantized_rows(format, device):
    table = nc.quantize_model(nn.Sequential(nn.Embedding(200, 70)), None, formats={"0": format}, device=device)[0]
    ids = torch.tensor([[0, 199, 130], [7, 7, 128]], device=device)
    assert_equal(table(ids), table.weight.dequantize()[ids])
    assert_equal(table.weight[-ids], table.weight.dequantize()[-ids])


def test_tied_ends_stay_one_weight():
    model = nc.quantize_model(tiny("gemma2", tie_word_embeddings=True), "nvfp4", formats=ENDS)
    assert relative_error(logits(model), logits(dense_twin(model))) < 1e-5
    for change in (nn.Module.half, copy.deepcopy, nc.dequantize_model):
        model = change(model)
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("end", ENDS)
def test_quantizing_one_tied_end_leaves_the_other(end):
    model = tiny("llama", tie_word_embeddings=True)
    original = model.lm_head.weight
    nc.quantize_model(model, None, formats={end: "mxfp4"})
    assert formats_of(model) == {end: "mxfp4"}
    assert any(each is original for each in model.parameters())


def test_a_quantized_embedding_compiles(fresh_dynamo):
    model = nc.quantize_model(tiny("llama"), None, formats={"embed_tokens": "nvfp4"}).model.embed_tokens
    assert_equal(torch.compile(model, fullgraph=True, backend="aot_eager")(torch.arange(5)), model(torch.arange(5)))


def test_layers_that_vllm_fuses_share_a_global_scale():
    dense = tiny("llama").model.layers[0]
    layer = nc.quantize_model(copy.deepcopy(dense), "nvfp4")
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"], ["mlp.down"]):
        keys = [f"{name}_proj.weight" for name in group]
        whole = nc.quantize(torch.cat([dense.get_parameter(key) for key in keys]), "nvfp4")
        assert_same_parts(torch.cat([layer.get_parameter(key) for key in keys]), whole)


def test_errors_leave_the_model_whole():
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    model = tiny("llama")
    with pytest.raises(KeyboardInterrupt):
        nc.quantize_model(model, "nvfp4", progress=interrupt)
    model.model.layers[0].mlp.down_proj.to("meta")
    with pytest.raises(ValueError, match=r"down_proj\.weight is on the meta device"):
        nc.quantize_model(model, "nvfp4", device="cpu")
    assert not formats_of(model)


def test_a_refused_cast_leaves_the_model_whole():
    model, file = nc.quantize_model(tiny("llama"), "nvfp4"), io.BytesIO()
    torch.save(model, file)
    for each in (model.model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with pytest.raises(nc.UnsupportedError, match="dequantize_model"):
            each.double()
        assert {weight.dtype for weight in each.parameters()} == {torch.float32}
        assert each.half().dtype == torch.float16


def test_a_model_is_freed_without_the_garbage_collector():
    model = nc.quantize_model(tiny("llama"), "nvfp4", fuse=True)
    gc.collect()
    alive = weakref.ref(model.model.layers[0].mlp)
    del model
    assert alive() is None


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gpt2"])
def test_dequantize_model_gives_the_plain_model_back(model_type):
    plain = tiny(model_type)
    model = nc.quantize_model(copy.deepcopy(plain), "nvfp4", formats={"*": "mxfp8"}, fuse=True)
    expected = logits(model)
    assert nc.dequantize_model(model) is model
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert all(type(each) is nn.Parameter and each.requires_grad for each in model.parameters())
    assert relative_error(logits(model), expected) < 1e-5
    model.double()


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(("model_type", "format"), [("llama", "nvfp4"), ("mixtral", "fp8_e4m3"), ("gpt2", "mxfp4")])
def test_dense_weights_load_into_a_quantized_model(model_type, format, fuse):
    rule = None if "fp8" in format else "mse"
    live, trained = nc.quantize_model(tiny(model_type), format, scale_rule=rule, fuse=fuse), tiny(model_type, 1)
    live.load_state_dict(trained.state_dict())
    assert_equal(logits(live), logits(nc.quantize_model(trained, format, scale_rule=rule, fuse=fuse)))


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize(
    ("w_shape", "x_shape"),
    [((48, 32), (32,)), ((48, 32), (3, 32, 5)), ((3, 48, 32), (3, 32, 5)), ((3, 48, 32), (32, 5))],
)
def test_matmul_in_every_arrangement(w_shape, x_shape, dim, device):
    w = nc.quantize(randn(*w_shape, dtype=torch.float32, device=device), "nvfp4", dim)
    x = randn(*x_shape, dtype=torch.float32, device=device).requires_grad_()
    for product in (torch.matmul, lambda w, x: (x.mT if x.ndim > 1 else x) @ w.mT):
        ours, theirs = product(w, x), product(w.dequantize(), x)
        assert relative_error(ours, theirs) < 1e-5
        assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs))) < 1e-5


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_quantized_activations(strict, tmp_path):
    layers = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 16))
    model, x = nc.quantize_model(layers, "nvfp4", "fp8_e4m3:row"), randn(4, 64, dtype=torch.float32)
    program = torch.export.export(model, (x,), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    for each in (torch.export.load(tmp_path / "model.pt2"), program.run_decompositions()):
        assert_equal(each.module()(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accelerates_disk_offload(dtype, tmp_path):
    import accelerate

    model = nc.quantize_model(tiny("mixtral").to(dtype), "mxfp4")  # whose values bf16 holds exactly
    expected = model(ids := torch.arange(8)[None]).logits
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert relative_error(model(ids).logits, expected) < (1e-5 if dtype == torch.float32 else 0.02)


def test_a_layer_that_accelerate_has_hooked_follows_its_class():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    plain, x = nn.Linear(32, 8), randn(3, 32, dtype=torch.float32)
    hooked = add_hook_to_module(copy.deepcopy(plain), AlignDevicesHook("cpu"))
    for change in (lambda layer: nc.quantize_model(layer, "mxfp8", "mxfp4"), nc.dequantize_model):
        assert_equal(change(hooked)(x), change(plain)(x))
