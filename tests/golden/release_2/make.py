"""How this folder was made, with narrowcast at commit 20e1f08. Its files never change: a new format gets a new one."""

import runpy
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import narrowcast as nc

FIRST = runpy.run_path(Path(__file__).resolve().parents[1] / "release_1/make.py")
dense, quantized, layers, adapted, IDS = (FIRST[name] for name in ("dense", "quantized", "layers", "adapted", "IDS"))
HERE = Path()  # run it in this folder: models remember the path they came from
SAMPLES = torch.randint(32, (8, 32), generator=torch.Generator().manual_seed(0))
GREEDY = {"do_sample": False, "min_new_tokens": 8, "max_new_tokens": 8}
# By folder: what makes the model, and the dialect.
SAVED = {
    "llama_nvfp4": (lambda: quantized("llama", "nvfp4", None), "compressed-tensors"),
    "llama_fp8": (lambda: quantized("llama", "fp8_e4m3:row", "fp8_e4m3:row"), "compressed-tensors"),
    "llama_nvfp4_modelopt": (lambda: quantized("llama", "nvfp4", None), "modelopt"),
    "qwen3_moe_nvfp4": (lambda: quantized("qwen3_moe", "nvfp4", None), "compressed-tensors"),
    "gpt_oss_mxfp4": (lambda: quantized("gpt_oss", "mxfp4", None), "gpt-oss"),
    "llama_tied": (lambda: with_tied_embedding(), "compressed-tensors"),
    "llama_calibrated": (lambda: calibrated(), "compressed-tensors"),
}


def with_tied_embedding():
    model = dense("llama")
    model.config.tie_word_embeddings, model.lm_head.weight = True, model.model.embed_tokens.weight
    return nc.quantize_model(model, "mxfp4", formats={"embed_tokens": "mxfp8", "lm_head": "mxfp8"})


def calibrated():
    return nc.calibrate(dense("llama"), "nvfp4", SAMPLES, "nvfp4", kv_cache="fp8_e4m3")


def image_model():
    from diffusers import PriorTransformer

    torch.manual_seed(0)
    return PriorTransformer(1, 32, 1, 32, num_embeddings=2, time_embed_dim=32).eval()


def run_image_model(model, x):
    return model(x[:, :32], 1, x[:, 32:], x.view(3, 2, 32)).predicted_image_embedding


def loaded(name, **options):
    return nc.load(HERE / name, "cpu", torch.float32, "checkpoint", **options)


@torch.no_grad()
def main():
    expected = {"ids": IDS, "x": torch.randn(3, 64, generator=torch.Generator().manual_seed(0))}
    for name, (make, dialect) in SAVED.items():
        nc.save(make(), HERE / name, dialect)
        expected[name] = loaded(name)(IDS).logits

    torch.save(loaded("llama_nvfp4").state_dict(), HERE / "state_dict.pt")
    adapted(loaded("llama_nvfp4")).save_pretrained(HERE / "adapter")
    (HERE / "adapter" / "README.md").unlink()
    expected["adapter"] = adapted(loaded("llama_nvfp4"))(IDS).logits

    config = nc.QuantizationConfig("mxfp4", skip=["lm_head", "o_proj"], scale_rule="ceil")
    dense("llama").save_pretrained(HERE / "dense")
    models = {
        "fused": loaded("llama_nvfp4", fuse=True),
        "experts": loaded("gpt_oss_mxfp4"),
        "with_recipes": loaded("llama_fp8"),
        "tied": loaded("llama_tied"),
        "calibrated": calibrated().float(),
        "adapted": adapted(loaded("llama_nvfp4")),
        "from_pretrained": AutoModelForCausalLM.from_pretrained("dense", quantization_config=config, dtype="float32"),
    }
    optimized = {
        "optimized_dense": nc.optimize(dense("llama").float()),
        "optimized_fused": nc.optimize(loaded("llama_nvfp4", fuse=True)),
        "optimized_experts": nc.optimize(loaded("qwen3_moe_nvfp4")),
        "optimized_fp8_cache": nc.optimize(nc.load(HERE / "llama_calibrated", "cpu", torch.float32, None), "fp8_e4m3"),
        "optimized_nvfp4_cache": nc.optimize(loaded("llama_tied"), "nvfp4"),
    }
    expected |= {f"{name}_tokens": model.generate(IDS, **GREEDY) for name, model in optimized.items()}
    with_factors = nc.quantize_model(layers(), "mxfp8").state_dict() | {"0.pre_quant_scale": torch.linspace(1, 2, 64)}
    modules = {"scaled": nc.load_into(layers(), with_factors), "training": nc.convert_for_training(layers(), "mxfp8")}
    image_model().save_pretrained(HERE / "image")
    image = nc.load(HERE / "image", "cpu", torch.float32, format="nvfp4")
    formats = ("nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8", "fp8_e4m3:tensor", "fp8_e5m2:row")
    tensors = {format: nc.prepare(nc.quantize(expected["x"], format)) for format in formats}

    expected |= {name: model(IDS).logits for name, model in (models | optimized).items()}
    expected |= {name: module(expected["x"]) for name, module in modules.items()}
    expected |= {format: tensor.dequantize() for format, tensor in tensors.items()}
    expected["image"] = run_image_model(image, expected["x"])
    pickles = {"models": models, "modules": modules, "optimized": optimized, "tensors": tensors, "image": image}
    torch.save(pickles, HERE / "pickles.pt")
    save_file(expected, HERE / "expected.st")
    for source in ("dense", "image"):
        shutil.rmtree(HERE / source)


if __name__ == "__main__":
    main()
