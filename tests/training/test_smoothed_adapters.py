import copy
import pickle

import peft
import pytest
import torch
from adapter_helpers import SAMPLES, adapt
from checkpoint_helpers import logits, tiny
from helpers import relative_error
from safetensors.torch import load_file

import narrowcast as nc
from narrowcast.calibration.folds import Rescaling
from narrowcast.models.smoothed import attach_smoothing, smoothing_metadata

FORMAT = "mxfp8"  # fine enough to tell an adapter that fits from one that does not


def original(kind):
    model = tiny(kind, num_key_value_heads=4, attention_bias=True, mlp_bias=True)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            weight.detach()[::8] *= 4
    return model


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def models(request):
    dense = original(request.param)
    smoothed = nc.calibrate(copy.deepcopy(dense), FORMAT, SAMPLES, smooth=True)
    for name, layer in nc.dequantize_model(smoothed).named_modules():  # no rounding is left, so a fit is exact
        if hasattr(layer, "weight") and layer.weight.ndim == 2:
            twin = copy.deepcopy(dense.get_submodule(name))
            Rescaling(**{side: each.float() for side, each in getattr(layer, "smoothing", {}).items()}).apply(twin)
            layer.weight.detach().copy_(twin.weight)
    return dense, smoothed


def assert_fits(model, adapted):
    assert relative_error(logits(model), logits(adapted)) < 1e-5


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "config", [{}, {"use_dora": True}, {"lora_bias": True, "modules_to_save": ["ln_2", "input_layernorm"]}]
)
def test_an_adapter_of_the_original_fits_and_is_saved_as_it_came(models, config, tmp_path):
    dense, smoothed = models
    adapted = adapt(copy.deepcopy(dense), 0.2, **config)
    adapted.save_pretrained(tmp_path / "original")
    model = peft.PeftModel.from_pretrained(pickle.loads(pickle.dumps(smoothed)), tmp_path / "original")
    assert_fits(model, adapted)
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(
        *(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("again", "original"))
    )
    if "use_dora" not in config:  # which transformers' own loader drops
        (model := copy.deepcopy(smoothed)).load_adapter(str(tmp_path / "original"))
        assert_fits(model, adapted)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_trained_on_the_smoothed_model_fits_both(models, tmp_path):
    adapted = adapt(copy.deepcopy(models[1]), 0.2)
    adapted.save_pretrained(tmp_path)
    for model in models:
        assert_fits(peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path), adapted)


@pytest.mark.parametrize(
    "config", [peft.LoHaConfig(target_modules=["q_proj"]), peft.LoraConfig(bias="all", target_modules=["down_proj"])]
)
def test_an_adapter_that_cannot_be_fitted_is_refused(config, tmp_path):
    peft.get_peft_model(original("llama"), config).save_pretrained(tmp_path)
    with pytest.raises(nc.UnsupportedError, match="cannot be fitted to a smoothed layer"):
        peft.PeftModel.from_pretrained(nc.calibrate(original("llama"), FORMAT, SAMPLES, smooth=True), tmp_path)


def test_the_record_fits_a_model_without_its_head_and_a_damaged_one_is_refused(models):
    dense, smoothed = models
    metadata, headless = smoothing_metadata(smoothed), copy.deepcopy(dense).base_model
    attach_smoothing(headless, metadata)
    assert smoothing_metadata(headless) == smoothing_metadata(smoothed.base_model) != {}
    with pytest.raises(nc.CheckpointError, match="damaged"):
        attach_smoothing(headless, {key: text[:-40] for key, text in metadata.items()})
