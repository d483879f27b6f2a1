import copy
import json

import pytest
import torch
from checkpoint_helpers import packed
from helpers import assert_equal, assert_same_parts, randn, relative_error
from safetensors.torch import save_file

import narrowcast as nc
from narrowcast.integrations.transformers.converting import convert

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.usefixtures("registered")


def noise(*shape):
    return randn(*shape, dtype=torch.float32)


SIZES = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2}
TEXT = {"encoder_hidden_states": noise(1, 4, 32), "timestep": torch.ones(1)}
POOLED = {"pooled_projections": noise(1, 32)}
# By class: its settings and its inputs.
MODELS = {
    "FluxTransformer2DModel": (
        {"in_channels": 16, "num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32}
        | {"axes_dims_rope": [8, 12, 12]},
        {"hidden_states": noise(1, 4, 16), "img_ids": noise(4, 3), "txt_ids": noise(4, 3)} | POOLED,
    ),
    "SD3Transformer2DModel": (
        {"sample_size": 4, "in_channels": 4, "out_channels": 4, "joint_attention_dim": 32, "pos_embed_max_size": 4}
        | {"caption_projection_dim": 64, "pooled_projection_dim": 32},
        {"hidden_states": noise(1, 4, 4, 4)} | POOLED,
    ),
    "WanTransformer3DModel": (
        {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32},
        {"hidden_states": noise(1, 4, 1, 4, 4)},
    ),
    "QwenImageTransformer2DModel": (
        {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32, "axes_dims_rope": [8, 12, 12]},
        {"hidden_states": noise(1, 4, 16), "img_shapes": [(1, 2, 2)]},
    ),
}
FLUX, SD3 = "FluxTransformer2DModel", "SD3Transformer2DModel"


def build(name):
    torch.manual_seed(0)
    return getattr(diffusers, name)(**SIZES | MODELS[name][0]).eval()


@torch.no_grad()
def outputs(model):
    return model(**TEXT | MODELS[type(model).__name__][1])[0]


def assert_same_model(model, expected):
    assert packed(model.state_dict()).keys() == packed(expected.state_dict()).keys()
    assert_equal(outputs(model), outputs(expected))


@pytest.mark.parametrize("name", MODELS)
def test_every_way_to_save_and_open(name, tmp_path):
    model, kind, config = build(name), getattr(diffusers, name), nc.QuantizationConfig("nvfp4")
    dense = str(tmp_path / "dense")
    model.save_pretrained(dense)
    nc.quantize_model(model, "nvfp4")
    assert relative_error(outputs(model), outputs(nc.dequantize_model(copy.deepcopy(model)))) < 1e-4
    on_load = kind.from_pretrained(dense, quantization_config=config)
    assert on_load.get_memory_footprint(return_buffers=False) == sum(weight.nbytes for weight in model.parameters())
    on_load.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    copy.deepcopy(model).save_pretrained(tmp_path / "whole")
    convert(dense, tmp_path / "converted", "nvfp4", device="cpu")
    for folder in ("sharded", "whole", "converted"):
        assert_same_model(kind.from_pretrained(tmp_path / folder), model)
        assert_same_model(nc.load(tmp_path / folder, "cpu"), model)
    nc.save(model, tmp_path / "one.safetensors", "comfyui")
    assert_same_model(kind.from_single_file(str(tmp_path / "one.safetensors"), config=dense), model)
    dense_file = f"{dense}/diffusion_pytorch_model.safetensors"
    assert_same_model(kind.from_single_file(dense_file, config=dense, quantization_config=config), model)


def test_a_quantized_file_whose_header_was_not_read_is_refused(tmp_path, monkeypatch):
    """So it comes at a config's first use, when nothing has been registered."""
    model = nc.quantize_model(build(SD3), "fp8_e4m3")
    model.save_config(tmp_path)
    nc.save(model, tmp_path / "one.safetensors", "comfyui")
    monkeypatch.setattr("narrowcast.integrations.config.is_registered", False)
    unhooked, config = type(model).from_single_file.__wrapped__, nc.QuantizationConfig()
    with pytest.raises(ValueError, match=r"call narrowcast\.register"):
        unhooked(type(model), str(tmp_path / "one.safetensors"), config=str(tmp_path), quantization_config=config)


def sd3_as_published():
    """Stability's names: q, k and v are one matrix, and shift and scale lie the other way round."""
    shapes = {"t_embedder.mlp.0": (64, 256), "y_embedder.mlp.0": (64, 32), "context_embedder": (64, 32)}
    shapes |= {"t_embedder.mlp.2": (64, 64), "y_embedder.mlp.2": (64, 64), "x_embedder.proj": (64, 4, 2, 2)}
    shapes |= {"final_layer.linear": (16, 64), "final_layer.adaLN_modulation.1": (128, 64)}
    block = {"x_block.attn.qkv": (192, 64), "context_block.attn.qkv": (192, 64), "x_block.attn.proj": (64, 64)}
    block |= {"x_block.mlp.fc1": (256, 64), "x_block.mlp.fc2": (64, 256), "x_block.adaLN_modulation.1": (384, 64)}
    block |= {"context_block.adaLN_modulation.1": (128, 64)}
    shapes |= {f"joint_blocks.0.{name}": shape for name, shape in block.items()}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(shape) / 8 for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items()}
    return {f"model.diffusion_model.{name}": t for name, t in (tensors | {"pos_embed": noise(1, 16, 64)}).items()}


def test_a_single_file_under_its_authors_names(tmp_path):
    build(SD3).save_config(tmp_path / "config")
    tensors, rounded = sd3_as_published(), sd3_as_published()
    layers = [name.removesuffix(".weight") for name in tensors if "joint_blocks" in name and name.endswith("weight")]
    for at, layer in enumerate(layers, 1):
        weight = nc.quantize(tensors[f"{layer}.weight"], "fp8_e4m3")
        rounded[f"{layer}.weight"] = weight.dequantize()
        tensors[f"{layer}.weight"] = weight.codes.view(torch.float8_e4m3fn)
        tensors |= {f"{layer}.weight_scale": weight.scales, f"{layer}.input_scale": torch.tensor(at / 16)}

    def opened(**options):
        settings = {"layers": {layer: {"format": "float8_e4m3fn"} for layer in layers}}
        save_file(tensors, tmp_path / "sd3.safetensors", {"_quantization_metadata": json.dumps(settings)})
        return kind.from_single_file(str(tmp_path / "sd3.safetensors"), config=str(tmp_path / "config"), **options)

    kind = getattr(diffusers, SD3)
    expected = kind.from_single_file(rounded, config=str(tmp_path / "config"))
    assert len(packed(opened().state_dict())) == len(layers) + 4
    assert relative_error(outputs(opened()), outputs(expected)) < 1e-5
    attention = opened(quantization_config=nc.QuantizationConfig(None, "checkpoint")).transformer_blocks[0].attn
    assert [layer.activation_scale * 16 for layer in (attention.to_v, attention.add_q_proj)] == [1, 2]

    raw = {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale")}
    from_a_pipeline = kind.from_single_file(raw, config=str(tmp_path / "config"))
    assert packed(from_a_pipeline.state_dict()).keys() == packed(opened().state_dict()).keys()

    extra = layers[0].replace("qkv", "rotation")
    tensors |= {name.replace(layers[0], extra): t.clone() for name, t in tensors.items() if layers[0] in name}
    layers.append(extra)
    with pytest.raises(nc.CheckpointError, match=r"attn\.rotation\.weight is in the file"):
        opened()


WAN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "model.scale_shift_table": "model.head.modulation",
    **{"scale_shift_table": "modulation", "proj_out": "head.head", "net.0.proj": "0", "net.2": "2", "norm2": "norm3"},
    **{"attn1": "self_attn", "attn2": "cross_attn", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "o"},
}


@pytest.mark.parametrize(
    ("name", "renames"), [("WanTransformer3DModel", WAN_NAMES), ("QwenImageTransformer2DModel", {})]
)
def test_a_single_file_that_is_a_plain_cast_to_fp8(name, renames, tmp_path):
    model, tensors = build(name), {}
    model.save_config(tmp_path / "config")
    for key, tensor in model.state_dict().items():
        key = f"model.diffusion_model.{key}"
        for ours, theirs in renames.items():
            key = key.replace(ours, theirs)
        tensors[key] = tensor.to(torch.float8_e4m3fn)
        tensor.copy_(tensors[key])
    save_file(tensors, tmp_path / "cast.safetensors")
    opened = type(model).from_single_file(str(tmp_path / "cast.safetensors"), config=str(tmp_path / "config"))
    assert len(packed(opened.state_dict())) == sum(isinstance(each, torch.nn.Linear) for each in model.modules())
    assert relative_error(outputs(opened), outputs(model)) < 1e-5


def test_a_pipeline(tmp_path):
    def latents(pipe):
        prompt = {"prompt_embeds": TEXT["encoder_hidden_states"], "pooled_prompt_embeds": noise(1, 32)}
        return pipe(**prompt, height=32, width=32, num_inference_steps=2, latents=noise(1, 4, 16), output_type="latent")

    absent = dict.fromkeys(["vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=build(FLUX), **absent)
    pipe.save_pretrained(tmp_path / "dense")
    nc.quantize_model(pipe.transformer, "mxfp8")
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": nc.QuantizationConfig("mxfp8")})
    type(pipe).from_pretrained(tmp_path / "dense", quantization_config=config, **absent).save_pretrained(tmp_path / "q")
    again = type(pipe).from_pretrained(tmp_path / "q", **absent).to("cpu")
    assert_same_model(again.transformer, pipe.transformer)
    assert_equal(latents(again).images, latents(pipe).images)
    assert_same_model(nc.load(tmp_path / "q", "cpu", subfolder="transformer"), pipe.transformer)


@pytest.mark.filterwarnings("ignore:too few samples")
def test_calibrating_on_what_a_pipeline_gives_its_transformer(tmp_path):
    absent = dict.fromkeys(["vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=build(FLUX), **absent)
    prompt, calls = {"prompt_embeds": noise(4, 4, 32), "pooled_prompt_embeds": noise(4, 32)}, []
    with pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True):
        pipe(**prompt, height=32, width=32, num_inference_steps=2, latents=noise(4, 4, 16), output_type="latent")
    nc.calibrate(pipe.transformer, "nvfp4", calls, "nvfp4", skip=None).save_pretrained(tmp_path)
    config = nc.QuantizationConfig(None, "checkpoint")
    again, report = type(pipe.transformer).from_pretrained(
        tmp_path, quantization_config=config, output_loading_info=True
    )
    assert report["missing_keys"] == []
    assert_same_model(again, pipe.transformer)


def test_offloading_and_fused_projections(tmp_path):
    import accelerate

    model, cpu = nc.quantize_model(build(FLUX), "nvfp4"), torch.device("cpu")
    model.save_pretrained(tmp_path)
    for change in (
        lambda each: accelerate.cpu_offload(each, cpu),
        lambda each: accelerate.disk_offload(each, tmp_path / "dense", cpu),
        lambda each: each.enable_group_offload(cpu, offload_type="leaf_level"),
        lambda each: each.fuse_qkv_projections(),
    ):
        change(changed := copy.deepcopy(model))
        assert relative_error(outputs(changed), outputs(model)) < 1e-5
    places = {name: "disk" if "blocks" in name else "cpu" for name, _ in model.named_children()}
    assert_same_model(type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk"), model)


def test_an_added_adapter_merges(tmp_path):
    import peft

    model = nc.quantize_model(build(FLUX), "nvfp4", skip="to_k")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k"], init_lora_weights=False))
    expected = outputs(model)
    nc.merge_lora(model, dense=True)[0].save_pretrained(tmp_path)
    assert relative_error(outputs(nc.load(tmp_path, "cpu")), expected) < 1e-5


def test_plain_diffusers_refuses_a_folder_of_comfyuis_fp8(tmp_path, monkeypatch):
    """It would take the codes for the weights."""
    monkeypatch.setattr("narrowcast.integrations.config.is_registered", False)
    model = nc.quantize_model(build(SD3), "fp8")
    nc.save(model, tmp_path, "comfyui")
    with pytest.raises(ValueError, match=r"only after narrowcast\.register"):
        type(model).from_pretrained(tmp_path)
    nc.register()
    for again in (nc.load(tmp_path, "cpu"), type(model).from_pretrained(tmp_path, torch_dtype=torch.float32)):
        assert_same_parts(again.proj_out.weight, model.proj_out.weight)
