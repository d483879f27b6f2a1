"""Drafters that read hidden states guess what transformers' own do, and change no token."""

import copy

import pytest
import torch
import transformers
from generation_helpers import build, like_a_gpu, on_the_fast_path, pair, prompt, small
from safetensors.torch import load_file, save_file

import narrowcast as nc
from narrowcast.engine.loop import Engine

pytestmark = pytest.mark.usefixtures("drafts_are_free")
QWEN = ("mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
GLM = tuple(f"model.layers.2.{name}" for name in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm"))


@pytest.fixture
def drafts(monkeypatch):
    """Each that is checked, with the text before it."""
    seen, make = [], Engine._drafts

    def noting(engine):
        made = make(engine)
        seen.extend((each.tokens.tolist(), draft) for each, draft in made.items())
        return made

    monkeypatch.setattr(Engine, "_drafts", noting)
    return seen


def save_with_head(model_type, layout, folder):
    """The head's layer is a copy of the model's last. Returns the model, and the head's other weights."""
    model = nc.dequantize_model(build(model_type))
    model.save_pretrained(folder)
    tensors, size = load_file(folder / "model.safetensors"), model.config.hidden_size
    last = next(name for name in tensors if ".layers.1." in name).partition(".layers.1.")[0] + ".layers.1."
    tensors |= {
        layout[0] + name.removeprefix(last): each.clone() for name, each in tensors.items() if name.startswith(last)
    }
    shapes, generator = [(size,), (size,), (size, 2 * size), (size,)], torch.Generator().manual_seed(0)
    own = [torch.randn(shape, generator=generator) / 4 + (len(shape) == 1) for shape in shapes]
    tensors |= {f"{name}.weight": each for name, each in zip(layout[1:], own, strict=True)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model, own


def guesses_of_head(model, weights, text, count):
    """Straight from the definition, without a cache."""
    head, token_norm, state_norm = (
        copy.deepcopy(model),
        copy.deepcopy(model.model.norm),
        copy.deepcopy(model.model.norm),
    )
    head.model.layers, head.config.num_hidden_layers = head.model.layers[1:], 1
    if hasattr(head.config, "layer_types"):
        head.config.layer_types = head.config.layer_types[1:]
    for norm, weight in zip((token_norm, state_norm, head.model.norm), (*weights[:2], weights[3]), strict=True):
        norm.weight.data = weight
    ids = torch.tensor([text])
    hidden, ids = model.model(ids[:, :-1]).last_hidden_state, ids[:, 1:]
    for _ in range(count):
        joined = torch.cat([token_norm(model.model.embed_tokens(ids)), state_norm(hidden)], -1) @ weights[2].T
        last = head.model(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
        hidden, ids = torch.cat([hidden, last], 1), torch.cat([ids, model.lm_head(last).argmax(-1)], 1)
    return ids[0, -count:].tolist()


@torch.no_grad()
@pytest.mark.parametrize(("model_type", "layout"), [("qwen3_5_text", QWEN), ("glm4_moe", GLM), ("deepseek_v3", GLM)])
def test_a_checkpoints_own_head_drafts(model_type, layout, drafts, device, tmp_path, monkeypatch):
    like_a_gpu(monkeypatch)
    dense, weights = save_with_head(model_type, layout, tmp_path)
    fast = nc.optimize(nc.load(tmp_path, device, torch.float32))
    monkeypatch.setattr(type(fast), "_is_stateful", False, raising=False)  # transformers 5.17 refuses such models
    settings = {"max_new_tokens": 8, "eos_token_id": None}
    with on_the_fast_path():
        ids = fast.generate(**prompt(11, 4, device=device), **settings, use_mtp=True)
    assert ids.tolist() == dense.generate(**prompt(11, 4), **settings).tolist()
    assert len(drafts) > 4
    for text, draft in drafts:
        assert draft[:2] == guesses_of_head(dense, weights, text, 2)[: len(draft)] or not any(draft)


def test_a_quantized_model_has_a_head_too_and_one_without_is_refused(drafts, tmp_path):
    save_with_head("glm4_moe", GLM, tmp_path)
    fast, call = nc.optimize(nc.load(tmp_path, "cpu", torch.float32, format="nvfp4")), prompt(7) | {"max_new_tokens": 5}
    with on_the_fast_path():
        ids = fast.generate(**call, eos_token_id=None, use_mtp=True)
    assert drafts
    assert ids.tolist() == fast.generate(**call, eos_token_id=None).tolist()
    with pytest.raises(ValueError, match="cannot draft for itself: its checkpoint has no such head"):
        pair()[1].generate(**call, use_mtp=True)


def test_neither_a_model_nor_its_head_asks_for_the_hubs_kernels(drafts, tmp_path, monkeypatch):
    """They would be downloaded, and read packed weights as dense ones."""
    save_with_head("glm4_moe", GLM, tmp_path)
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, on, *args, **kw: asked.append(on))
    fast = nc.optimize(nc.load(tmp_path, "cpu", torch.float32))
    fast.generate(**prompt(7), max_new_tokens=5, eos_token_id=None, use_mtp=True)
    assert drafts
    assert asked == [False, False]


def dflash(device="cpu", **changes):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 32,
    }
    own = {
        "num_key_value_heads": 1,
        "sliding_window": 8,
        "block_size": 4,
        "mask_token_id": 1,
        "target_layer_ids": [0, 1],
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("muse_glimmer_assistant", **sizes | own | changes, initializer_range=0.2)
    return transformers.AutoModel.from_config(config).eval().to(device)


def test_dflash_drafts_what_it_does_in_transformers(drafts, device, monkeypatch):
    from transformers.generation.candidate_generator import DFlashTokenCandidateGenerator as Theirs

    like_a_gpu(monkeypatch)
    ordinary, theirs, ask = small(device=device, num_hidden_layers=3), {}, Theirs.get_candidates

    def noting(self, input_ids, *args, **kwargs):
        result = ask(self, input_ids, *args, **kwargs)
        theirs[input_ids.shape[1]] = result[0][0, input_ids.shape[1] :].tolist()
        return result

    monkeypatch.setattr(Theirs, "get_candidates", noting)
    fast = nc.optimize(copy.deepcopy(ordinary))
    settings = {"assistant_model": dflash(device), "speculation_type": "dflash", "max_new_tokens": 12}
    with on_the_fast_path():
        ids = fast.generate(**prompt(11, device=device), **settings)
    assert ids.tolist() == ordinary.generate(**prompt(11, device=device), **settings).tolist()
    assert len(drafts) > 4
    assert [draft for _, draft in drafts] == [theirs[len(text)][: len(draft)] for text, draft in drafts]
    batch = prompt(11, 4, device=device)
    assert fast.generate(**batch, **settings).tolist() == ordinary.generate(**batch, max_new_tokens=12).tolist()


@pytest.mark.parametrize(
    ("changes", "cause"), [({"hidden_size": 32}, "hidden states of 32"), ({"target_layer_ids": [7]}, "layer 7")]
)
def test_a_dflash_model_for_another_is_refused(changes, cause):
    with pytest.raises(ValueError, match=f"not made for this LlamaForCausalLM: it .* {cause}"):
        pair()[1].generate(**prompt(5), assistant_model=dflash(**changes), speculation_type="dflash", max_new_tokens=3)
