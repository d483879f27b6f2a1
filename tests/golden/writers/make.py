"""Have torchao, AutoRound and ModelOpt write tiny checkpoints: `python make.py torchao auto_round modelopt`.

Each folder's expected.st has every 16th row of each quantized weight, as the tool itself dequantizes it.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent


def llama(width=64):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=48, initializer_range=0.1)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


def keep(name, folder, weights):
    shutil.rmtree(HERE / name, ignore_errors=True)
    (HERE / name).mkdir()
    for path in [*Path(folder).rglob("*.safetensors"), *Path(folder).rglob("config.json")]:
        shutil.copyfile(path, HERE / name / path.name)
    rows = {key: weight.detach()[..., ::16, :].bfloat16().contiguous() for key, weight in weights.items()}
    save_file(rows, HERE / name / "expected.st")


def torchao(folder):
    from torchao import quantization as q
    from torchao.prototype.mx_formats import mx_tensor as mx
    from torchao.prototype.mx_formats import nvfp4_tensor as nv
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs as Inputs

    llama().save_pretrained(f"{folder}/dense")
    config = transformers.TorchAoConfig(q.Float8WeightOnlyConfig())
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/dense", quantization_config=config)
    model.save_pretrained(f"{folder}/model")
    weights = {key: each.dequantize() for key, each in model.named_parameters() if isinstance(each, q.Float8Tensor)}
    keep("torchao_model", f"{folder}/model", weights)

    # Its configs for these want a GPU, but its tensors do not.
    w, stack = torch.randn(128, 128).bfloat16(), torch.randn(2, 32, 64).bfloat16()
    small, fp8, fp4 = w[:48, :96].contiguous(), q.Float8Tensor.from_hp, torch.float4_e2m1fn_x2
    scale = nv.per_tensor_amax_to_scale(w.abs().max())
    tensors = {
        "tensor": fp8(small, granularity=q.PerTensor(), act_quant_kwargs=Inputs(granularity=q.PerTensor())),
        "row": fp8(small, act_quant_kwargs=Inputs(granularity=q.PerRow())),
        "bounded": fp8(small, act_quant_kwargs=Inputs(granularity=q.PerRow(), hp_value_ub=1200.0)),
        "e5m2": fp8(small, torch.float8_e5m2),
        "block": fp8(w, granularity=q.PerBlock([128, 128])),
        "mxfp8": mx.MXTensor.to_mx(small, torch.float8_e4m3fn, act_quant_kwargs=mx.QuantizeTensorToMXKwargs()),
        "mxfp6": mx.MXTensor.to_mx(small, "fp6_e3m2"),
        "mxfp4_swizzled": mx.MXTensor.to_mx(small, fp4, is_swizzled_scales=True),
        "nvfp4": nv.NVFP4Tensor.to_nvfp4(small),
        "nvfp4_swizzled": nv.NVFP4Tensor.to_nvfp4(
            w,
            per_tensor_scale=scale,
            act_per_tensor_scale=torch.tensor(0.01),
            is_swizzled_scales=True,
            act_quant_kwargs=nv.QuantizeTensorToNVFP4Kwargs(),
        ),
    }
    tensors = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    for name, each in {"gate_up_proj": stack, "down_proj": stack[..., :32].contiguous()}.items():  # [E, K, N]
        tensors[f"experts.{name}"] = fp8(each, granularity=q.PerRow(1))
    stored, metadata = flatten_tensor_state_dict(tensors)
    Path(folder, "layers").mkdir()
    save_file(
        {name: each.contiguous() for name, each in stored.items()}, f"{folder}/layers/model.safetensors", metadata
    )
    weights = {name: each.dequantize(torch.float32) for name, each in tensors.items()}
    keep("torchao_layers", f"{folder}/layers", {name: w.mT if w.ndim == 3 else w for name, w in weights.items()})


def auto_round(folder):
    from auto_round import AutoRound
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(48)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    for name, scheme, options in [
        ("fp8_static", "FP8_STATIC", {}),
        ("fp8_tensor", "FPW8A16", {}),
        ("fp8_block", "FP8_BLOCK", {}),
        ("mx", "MXFP4", {"layer_config": {"down_proj": {"bits": 8, "act_bits": 8}}}),
        ("nvfp4", "NVFP4", {}),
        ("rotated", "MXFP8", {"rotation_config": "default"}),
    ]:
        llama(128 if "block" in name else 64).save_pretrained(f"{folder}/dense")
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/dense")
        samples = {"dataset": list(torch.randint(48, (2, 1, 32))), "nsamples": 2, "seqlen": 32, "batch_size": 1}
        tool = AutoRound(model, tokenizer, scheme=scheme, iters=0, enable_torch_compile=False, **samples, **options)
        model, _ = tool.quantize()
        weights = {key.replace(".orig_layer", ""): each.clone() for key, each in model.named_parameters()}
        tool.save_quantized(f"{folder}/{name}", format="auto_round")
        keep(f"auto_round_{name}", f"{folder}/{name}", {k: w for k, w in weights.items() if k.endswith("proj.weight")})


def modelopt(folder):
    import modelopt.torch.quantization as mtq
    from diffusers import FluxTransformer2DModel
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.diffusers_utils import generate_diffusion_dummy_forward_fn

    marked = {"enable_layerwise_quant_metadata": True}
    for name, config, options in [
        ("nvfp4", mtq.NVFP4_DEFAULT_CFG, {}),
        ("nvfp4_marked", mtq.NVFP4_DEFAULT_CFG, marked),
        ("nvfp4_swizzled", mtq.NVFP4_DEFAULT_CFG, marked | {"enable_swizzle_layout": True, "padding_strategy": "row"}),
        ("fp8_marked", mtq.FP8_DEFAULT_CFG, marked),
    ]:
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 4, 8), "in_channels": 16}
        model = FluxTransformer2DModel(
            num_layers=0, num_single_layers=1, joint_attention_dim=32, pooled_projection_dim=32, **sizes
        ).bfloat16()
        mtq.quantize(model, config, lambda model: generate_diffusion_dummy_forward_fn(model)())
        export_hf_checkpoint(model, export_dir=f"{folder}/{name}", **options)
        keep(f"modelopt_{name}", f"{folder}/{name}", dict(dequantized_by_modelopt(model)))


def dequantized_by_modelopt(model):
    """Exporting has packed the model's own layers, with their scales still row by row."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale_2"):
            packed = NVFP4QTensor((len(layer.weight), layer.in_features), torch.float32, layer.weight)
            scales = {"scale": layer.weight_scale, "double_scale": layer.weight_scale_2}
            yield f"{name}.weight", packed.dequantize(**scales, block_sizes={-1: 16})
        elif hasattr(layer, "weight_scale"):
            yield f"{name}.weight", layer.weight.float() * layer.weight_scale


if __name__ == "__main__":
    for tool in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            {"torchao": torchao, "auto_round": auto_round, "modelopt": modelopt}[tool](scratch)
