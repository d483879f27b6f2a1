import contextlib
import copy
import warnings

import model_sweep
import torch
import transformers
from checkpoint_helpers import tiny
from helpers import relative_error
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as WITH_IMAGES

import narrowcast as nc
from narrowcast.engine.loop import Engine
from narrowcast.integrations.transformers.generation import fast_path
from narrowcast.integrations.transformers.generation import prompt as prompts
from narrowcast.integrations.transformers.generation.optimize import fast_path_of

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# Those whose layers are fused.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "ministral": WINDOWS,
    "mixtral": {"num_local_experts": 3},
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "gemma": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": WINDOWS,
    "gpt_oss": WINDOWS | {"num_local_experts": 3, "num_experts_per_tok": 2},
}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def small(model_type="llama", device="cpu", format="nvfp4", **settings):
    """float32, with norms that are not all ones, and no token that ends a text."""
    usual = {"num_hidden_layers": 2, "head_dim": 32, "eos_token_id": None}
    model = tiny(model_type, **usual | FAMILIES.get(model_type, {}) | settings)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)
    return (nc.quantize_model(model, format) if format else model).to(device)


def pair(model_type="llama", device="cpu", kv_cache=None, **settings):
    """A model, and an optimized copy."""
    model = small(model_type, device, **settings)
    return model, nc.optimize(copy.deepcopy(model), kv_cache)


def prompt(*lengths, device="cpu", seed=0):
    """Rows of these lengths, padded on the left."""
    ids = torch.randint(3, 48, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


@contextlib.contextmanager
def on_the_fast_path():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ordinary path")
        yield


def like_a_gpu(monkeypatch, budget=8, page_size=16):
    """Small passes and pages. A CPU also pads and runs ahead, and so shows whether a GPU would go wrong."""

    def engine(model):
        made = Engine(model, budget=budget, page_size=page_size)
        made.runs_ahead = model.can_capture
        made.runner.pads = model.can_capture and model.rows == "ragged" and not model.mixes_tokens
        return made

    monkeypatch.setattr(fast_path, "Engine", engine)


def watch_sequences(monkeypatch):
    """Those of every call of `generate` from now on."""
    seen, make = [], prompts.Prompt.sequences
    monkeypatch.setattr(prompts.Prompt, "sequences", lambda *args: seen.extend(made := make(*args)) or made)
    return seen


def plan_of(model):
    return fast_path_of(model).plan(model)


def graphs_of(model):
    """The sizes of pass that it has captured."""
    idle = fast_path_of(model).idle
    return [] if idle is None else [size for size, graph in idle.runner._graphs.items() if graph.captured]


def generated(model, **arguments):
    torch.manual_seed(0)
    return model.generate(**{"max_new_tokens": 6} | EVERYTHING | arguments)


def assert_same_output(actual, expected, tolerance=1e-4):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < tolerance
    torch.testing.assert_close(actual.scores, expected.scores, rtol=30 * tolerance, atol=30 * tolerance)


def assert_generates_alike(ordinary, fast, **arguments):
    expected = generated(ordinary, **arguments)
    with on_the_fast_path():
        actual = generated(fast, **arguments)
    assert_same_output(actual, expected)
    return actual, expected


def save_byte_model(folder):
    """A random Llama with a chat template, whose tokens are bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    small(format=None, vocab_size=256, max_position_embeddings=128).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    return folder


MOST_PARAMETERS = 3e7
QWEN3_5 = {"text_config": model_sweep.MULTIMODAL_ROPE | model_sweep.LINEAR_THEN_FULL}
LATENT_HYBRID = model_sweep.LATENT | model_sweep.LINEAR_THEN_FULL | {"num_expert_group": 1, "num_experts_per_token": 2}
SETTINGS = {
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_5_text": model_sweep.LINEAR_THEN_FULL,
    **dict.fromkeys(["axk1", "youtu"], model_sweep.LATENT),
    **dict.fromkeys(["bailing_hybrid", "kimi_linear"], LATENT_HYBRID),
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text"], model_sweep.LINEAR_THEN_FULL),
    "kimi_k25": {"text_config": model_sweep.LATENT},
    "qwen3_vl_moe": model_sweep.QWEN3_VL | {"text_config": model_sweep.MULTIMODAL_ROPE | {"sliding_window": None}},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    "codegen": {"rotary_dim": 8, "n_head": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0},
}


def build(model_type):
    kind = model_sweep.KIND_OF.get(model_type, "Vision and language" if model_type in WITH_IMAGES else "Dense")
    auto, known = model_sweep.KINDS[kind]
    own = (known | SETTINGS).get(model_type, {})
    settings = model_sweep.small_settings(transformers.AutoConfig.for_model(model_type), own)
    settings |= {"is_decoder": True} if auto == "AutoModelForCausalLM" else {}  # for BERT and its like
    config, auto = transformers.AutoConfig.for_model(model_type, **settings), getattr(transformers, auto)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    assert size < MOST_PARAMETERS, f"{size} parameters"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # large enough for attention to matter
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    return nc.quantize_model(model, "nvfp4")
