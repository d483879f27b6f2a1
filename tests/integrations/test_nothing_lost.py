"""Every tensor and file of a source is used, carried along, or refused by name; and nothing else is changed."""

import json
import os
import stat

import pytest
import torch
from checkpoint_helpers import CHECKPOINTS, LAYER, copy_of, edit_config, edit_tensors, packed, settings_of, tiny
from helpers import assert_equal, assert_same_parts, randn
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import narrowcast as nc
from narrowcast.checkpoints import dialects
from narrowcast.integrations.transformers.converting import convert


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{LAYER}.weight"), f"lacks {LAYER}.weight"),
        (lambda t: t.update({f"{LAYER}.bias": torch.ones(128)}), f"{LAYER}.bias is in the checkpoint"),
        (lambda t: t.update({"lm_head.bias": torch.ones(48)}), "lm_head.bias is in the checkpoint"),
        (lambda t: t.update({"model.layers.2.norm.weight": torch.ones(1)}), "layers.2.norm.weight is in the check"),
        (lambda t: t.update({"model.layers.0.self_attn.q_norm.weight": torch.ones(1)}), "q_norm.weight is in the"),
        (lambda t: t.update({"norm.weight": torch.ones(128)}), "are both model.norm.weight"),
    ],
)
def test_convert_refuses_a_source_that_does_not_fit_its_config(change, message, tmp_path):
    edit_tensors(folder := copy_of("base_bf16", tmp_path), change)
    with pytest.raises(nc.CheckpointError, match=message):
        convert(folder, tmp_path / "out", "nvfp4")
    assert list(tmp_path.iterdir()) == [folder]


def test_so_does_a_change_of_dialect(cli, tmp_path):
    edit_config(folder := copy_of("ct_nvfp4", tmp_path), lambda config: config.update(num_hidden_layers=1))
    assert "model.layers.1." in cli("convert", folder, tmp_path / "out", "--dialect", "modelopt").err


def test_parts_that_the_model_lacks_are_carried(tmp_path):
    extra = {"v_head.weight": randn(1, 128), "model.layers.2.eh_proj.weight": randn(32, 32)}
    edit_tensors(folder := copy_of("base_bf16", tmp_path), lambda tensors: tensors.update(extra))
    edit_config(folder, lambda config: config.update(num_nextn_predict_layers=1))
    with pytest.warns(UserWarning, match=r"does not use .*eh_proj\.weight and its like \(2 in all\)"):
        convert(folder, tmp_path / "out", "mxfp4")
    for name, tensor in extra.items():
        assert_equal(nc.load_tensors(tmp_path / "out")[name], tensor)
        assert name.removesuffix(".weight") in settings_of(tmp_path / "out")["ignore"]


def test_side_files_are_carried_and_copies_are_named(cli, tmp_path):
    source = copy_of("base_bf16", tmp_path)
    kept = {"LICENSE", "value_head.safetensors", "adapter_model.bin", "2_Dense/model.safetensors", "1_Pooling/a.json"}
    copies = {"pytorch_model.bin", "model.fp16.safetensors", "onnx/model.onnx"}
    for name in (*kept, *copies, ".git/HEAD", "q.partial-5db97702/0", "../shared/tool.jinja"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "templates").symlink_to(tmp_path / "shared")
    (source / "LICENSE").chmod(0o600)
    for out in ("first", "second"):  # the first is then a copy inside the source
        result = cli("convert", source, source / out, "--format", "mxfp8")
        assert files_in(source / out) == kept | {
            "README.md",
            "templates/tool.jinja",
            "config.json",
            "model.safetensors",
        }
    assert "left behind: first, onnx, model.fp16.safetensors, pytorch_model.bin" in result.err
    assert all((source / "second" / name).read_text() == name for name in kept)
    assert stat.S_IMODE((source / "second/LICENSE").stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("is_a_link_itself", [False, True])
def test_overwrite_spares_what_the_source_links_to(name, is_a_link_itself, cli, tmp_path):
    view, original = copy_of("base_bf16", tmp_path / "a"), copy_of("base_bf16", tmp_path / "b")
    (original / "tokenizer.json").write_text("{}")
    if is_a_link_itself:  # as in the hub's cache
        (original / name).rename(tmp_path / "blob")
        (original / name).symlink_to(tmp_path / "blob")
    (view / name).unlink(missing_ok=True)
    (view / name).symlink_to(os.path.relpath(original / name, view))
    before = (view / name).read_bytes()
    assert "holds the source" in cli("convert", view, original, "--format", "nvfp4", "--overwrite").err
    assert (view / name).read_bytes() == before


def small(format="nvfp4"):
    model = nn.Sequential(nn.Linear(32, 32))
    return nc.quantize_model(model, format) if format else model


def test_who_may_read_the_destination_stays(tmp_path):
    (folder := tmp_path / "private").mkdir(0o700)
    nc.save(small(), folder)
    (folder / "model.safetensors").chmod(0o640)
    nc.save(small(), folder, overwrite=True)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "model.safetensors")] == [0o700, 0o640]


def test_what_an_overwrite_removes_is_named(tmp_path):
    nc.save(small(), tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.warns(UserWarning, match=r"also removes tokenizer\.json$"):
        nc.save(small(), tmp_path, overwrite=True)


def test_load_into_shares_no_memory_with_its_source():
    first = small()
    before = first[0].weight.dequantize()
    nc.load_into(small(None), first.state_dict()).load_state_dict(small().state_dict())
    assert_equal(first[0].weight.dequantize(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lm_head.weight": torch.ones(48, 64)}, "are one tied parameter"),
        ({"a.k_scale": torch.ones(())}, "no a.k_scale"),
    ],
)
def test_load_into_ignores_no_tensor(change, message):
    model = tiny("llama", tie_word_embeddings=True)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_into(model, model.state_dict() | change)


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_a_users_own_scales(dialect, tmp_path):
    names = ("activation_scale", "k_scale", "my_global_scale", "my_scale", "my_zero_point")

    def with_scales(model):
        model.append(nn.Identity())
        for name in names:
            model[1].register_parameter(name, nn.Parameter(torch.rand(2, 1) + 2))
        return model

    nc.save(model := with_scales(small()), tmp_path, dialect)
    loaded = nc.load_into(with_scales(small(None)), tmp_path)
    for name in names:
        assert_equal(getattr(loaded[1], name).data, getattr(model[1], name).data)
    with pytest.raises(nc.CheckpointError, match=r"the model has no 1\.activation_scale"):
        nc.load_into(small(None), tmp_path)


@pytest.mark.parametrize("name", ["weight_scale", "input_scale"])
def test_a_users_tensor_under_a_dialects_name_is_refused(name, tmp_path):
    model = small()
    model[0].register_buffer(name, torch.ones(1))
    with pytest.raises(nc.NarrowcastError, match=name):
        nc.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_nvfp4_global_scales_come_back_exactly(tmp_path):
    torch.manual_seed(0)
    model = nc.quantize_model(nn.Sequential(*(nn.Linear(16 * (1 + at), 4) for at in range(40))), "nvfp4")
    scales = torch.stack([layer.weight.global_scale for layer in model])
    assert (scales.reciprocal().reciprocal() != scales).any()
    nc.save(model, tmp_path)
    assert_equal(torch.stack([nc.load_tensors(tmp_path)[f"{at}.weight"].global_scale for at in range(40)]), scales)

    # A tool that changes the divisors and keeps the metadata is believed.
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    stored = {
        name: t * 2 if "global" in name else t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(stored, tmp_path / "model.safetensors", metadata)
    for at, scale in enumerate(scales):
        torch.testing.assert_close(nc.load_tensors(tmp_path)[f"{at}.weight"].global_scale, scale / 2)


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = BertForMaskedLM(BertConfig(**sizes, num_hidden_layers=1)).eval()
    model.cls.predictions.bias.detach().normal_()
    return model


def test_untying_a_head_writes_every_tied_tensor(tmp_path):
    model, head = bert(), "cls.predictions.decoder"
    model.save_pretrained(tmp_path / "dense")
    convert(tmp_path / "dense", tmp_path / "tied", "fp8:row")
    assert head in settings_of(tmp_path / "tied")["ignore"]
    convert(tmp_path / "dense", tmp_path / "converted", "fp8:row", formats={head: "fp8:row"})
    nc.save(nc.quantize_model(model, "fp8:row"), tmp_path / "saved")
    for contents in (dialects.read(tmp_path / name) for name in ("converted", "saved")):
        assert contents.config["tie_word_embeddings"] is False
        assert_same_parts(contents.tensors[f"{head}.weight"], model.get_submodule(head).weight)
        for name in (f"{head}.bias", "cls.predictions.bias"):
            assert_equal(contents.tensors[name], model.cls.predictions.bias.data)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "formats", [{"lm_head": "mxfp8"}, {"embed_tokens": "mxfp8"}, {"lm_head": "mxfp8", "embed_tokens": "mxfp8"}], ids=str
)
def test_heads_and_embeddings_convert_as_they_save(formats, is_tied, cli, tmp_path):
    model = tiny("llama", tie_word_embeddings=is_tied)
    model.save_pretrained(tmp_path / "dense")
    options = ["--format", "mxfp8", "--formats", ",".join(map("=".join, formats.items()))]
    assert cli("convert", tmp_path / "dense", tmp_path / "converted", *options).code == 0
    nc.save(nc.quantize_model(model, "mxfp8", formats=formats), tmp_path / "saved")
    stays_tied = is_tied and len(formats) == 2
    for folder in (tmp_path / "converted", tmp_path / "saved"):
        contents, state = dialects.read(folder), model.state_dict()
        assert contents.config["tie_word_embeddings"] is stays_tied
        assert contents.tensors.keys() == state.keys() - ({"lm_head.weight"} if stays_tied else set())
        for name, weight in contents.packed.items():
            assert_same_parts(weight, state[name])
        (group,) = settings_of(folder)["config_groups"].values()
        named = {name.removesuffix(".weight") for name in contents.packed if "_proj" not in name}
        assert set(group["targets"]) == {"Linear", *named}
        assert len(named) == len(formats) - stays_tied


def flux():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(**sizes, in_channels=16, num_layers=1, num_single_layers=1)


def test_a_diffusers_pipeline(cli, tmp_path):
    source, model = tmp_path / "pipeline", flux()
    model.save_pretrained(source / "transformer", max_shard_size="100KB")
    (source / "model_index.json").write_text("{}")
    copy_of("base_bf16", source).rename(source / "text_encoder")
    index = source / "transformer/diffusion_pytorch_model.safetensors.index.json"
    assert nc.load_tensors(index).keys() == nc.load_tensors(source).keys() == model.state_dict().keys()
    assert cli("convert", source, tmp_path / "out", "--format", "nvfp4").code == 0
    assert cli("convert", source, tmp_path / "part", "--format", "nvfp4", "--subfolder", "text_encoder").code == 0
    assert "model: llama" in cli("inspect", tmp_path / "part").out
    assert "model: FluxTransformer2DModel" in cli("inspect", tmp_path / "out").out
    rewritten = {"transformer/config.json", "transformer/diffusion_pytorch_model.safetensors"}
    carried = {name for name in files_in(source) if "transformer/" not in name}
    assert files_in(tmp_path / "out") == rewritten | carried | {"README.md"}
    nc.save(nc.quantize_model(model, "nvfp4"), tmp_path / "saved")
    for folder in (tmp_path / "out/transformer", tmp_path / "saved"):
        assert json.loads((folder / "config.json").read_text())["joint_attention_dim"] == 32
        loaded = nc.load_into(flux(), folder)
        for name, weight in packed(model.state_dict()).items():
            assert_same_parts(loaded.get_parameter(name), weight)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("out", ["out.safetensors", "out"])
def test_a_single_file(format, out, cli, tmp_path):
    tensors = {"blocks.0.to.weight": randn(160, 64), "blocks.0.to.bias": randn(160), "pos_embed.weight": randn(32, 64)}
    save_file(tensors, tmp_path / "in.safetensors", {"licence": "mine"})
    assert cli("convert", tmp_path / "in.safetensors", tmp_path / out, "--format", format).code == 0
    contents = dialects.read(tmp_path / out)
    assert (contents.tensors.keys(), list(contents.packed)) == (tensors.keys(), ["blocks.0.to.weight"])
    assert_same_parts(contents.tensors["blocks.0.to.weight"], nc.quantize(tensors["blocks.0.to.weight"], format))
    assert (contents.dialect == "comfyui", contents.metadata["licence"]) == (out != "out", "mine")
    assert "holds the source" in cli("convert", tmp_path / out, tmp_path / out, "--overwrite").err
    assert {path.name for path in tmp_path.iterdir()} == {"in.safetensors", out}


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_we_store_tensors_as_comfyui_does(name, tmp_path):
    source = CHECKPOINTS / "comfy" / f"{name}.safetensors"
    convert(source, tmp_path / "out.safetensors")
    ours = load_file(tmp_path / "out.safetensors")
    for key, tensor in load_file(source).items():
        if not key.endswith("comfy_quant"):
            assert (ours[key].dtype, ours[key].shape) == (tensor.dtype, tensor.shape)
            assert_equal(ours[key].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8))
