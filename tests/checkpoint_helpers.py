import json
import shutil

import torch
from helpers import GOLDEN
from safetensors.torch import load_file, save_file

import narrowcast as nc

CHECKPOINTS = GOLDEN / "checkpoints"
QUANTIZED = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.st") if path.parent.name != "comfy")
LAYER = "model.layers.0.mlp.up_proj"


def expected_of(name):
    return load_file(CHECKPOINTS / name / "expected.st")


@torch.no_grad()
def logits(model, name="ct_nvfp4"):
    return model(expected_of(name)["input_ids"].to(model.device)).logits.cpu()


def copy_of(name, tmp_path):
    return shutil.copytree(CHECKPOINTS / name, tmp_path / name)


def with_tokenizer(name, tmp_path):
    """A copy whose 48 tokens are the words w0 to w47."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = copy_of(name, tmp_path)
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(48)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_settings(folder, change):
    edit_config(folder, lambda config: change(config["quantization_config"]))


def packed(tensors):
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nc.QTensor)}


def dense_twin(model, rounded_to=torch.float32):
    """transformers' own float32 model, holding the values of a quantized one."""
    config = type(model.config).from_dict(model.config.to_dict())
    config._experts_implementation = "eager"
    twin = type(model)(config).to(model.device, torch.float32).eval()
    state = {name: tensor for name, tensor in model.state_dict().items() if "activation_scale" not in name}
    twin.load_state_dict(state | {name: weight.dequantize(rounded_to) for name, weight in packed(state).items()})
    return twin


def tiny(model_type, seed=0, **settings):
    """A float32 model with random weights and biases."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 48, "head_dim": 16}
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | heads | settings)).eval()
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.detach().normal_(std=0.1)
    return model


def write_checkpoint(folder, tensors, settings=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return folder


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def saved_in(folder):
    """Every byte, but for the order of the header's keys, which safetensors does not fix."""
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:], (folder / "config.json").read_bytes()
