"""The fast path against transformers' own. The steps after the first are replays of a graph, on a CPU too."""

import copy
import gc
import io
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generation_helpers import (
    FAMILIES,
    assert_generates_alike,
    assert_same_output,
    generated,
    on_the_fast_path,
    pair,
    prompt,
    small,
)
from helpers import needs_gpu, relative_error

import narrowcast as nc
from narrowcast.generation import session
from narrowcast.generation.loop import likeliest
from narrowcast.generation.optimize import engine_of
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.targets import target_of


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_fused_layers_and_the_same_logits(family, device):
    ordinary, fast = pair(family, device)
    assert_generates_alike(ordinary, fast, **prompt(9, 3, device=device))
    plan = engine_of(fast).plan(fast)
    assert (plan.has_fused_layers, plan.why_no_graph) == (True, None)
    assert engine_of(fast)._idle.has_graph


def test_a_bf16_head_runs_on_our_kernel_on_a_cpu():
    ordinary, fast = (model.bfloat16() for model in pair("llama", "cpu"))
    with record_kernels() as kernels:
        result = generated(fast, **prompt(9, device="cpu"))
    assert [entry.is_reference for entry in kernels if entry.op == "plain_linear"] == [False]
    assert engine_of(fast)._idle.has_graph
    with torch.no_grad():
        assert relative_error(torch.stack(result.logits, 1), ordinary(result.sequences[:, :-1]).logits[:, 8:]) < 0.03


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_bf16_steps_are_replayed_from_one_graph(family, monkeypatch):
    ordinary, fast = (model.bfloat16() for model in pair(family, "cuda"))
    captures, capture = [], session.Session._capture
    monkeypatch.setattr(session.Session, "_capture", lambda self: captures.append(1) or capture(self))
    for length in (9, 33, 2):
        result = generated(fast, **prompt(length, device="cuda"))
        with torch.no_grad():
            expected = ordinary(result.sequences[:, :-1]).logits[:, length - 1 :]
        assert relative_error(torch.stack(result.logits, 1), expected) < 0.03
    assert len(captures) == 1


@needs_gpu
def test_unquantized_bf16_experts_are_replayed_where_torch_keeps_their_offsets_on_the_gpu():
    ordinary = small("qwen3_moe", "cuda", format=None, num_experts_per_tok=3).bfloat16()  # so rounding picks no others
    fast = nc.optimize(copy.deepcopy(ordinary))
    result = generated(fast, **prompt(9, device="cuda"))
    with torch.no_grad():
        assert relative_error(torch.stack(result.logits, 1), ordinary(result.sequences[:, :-1]).logits[:, 8:]) < 0.03
    assert (engine_of(fast)._idle is not None) == target_of(fast.device).has("wgmma")


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "top_k": 5, "temperature": 0.7, "num_return_sequences": 2},
        {"eos_token_id": list(range(3, 20)), "min_new_tokens": 2, "do_sample": True, "max_new_tokens": 20},
        {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids) + row, 5]},
        {"use_cache": False},
        {"prefill_chunk_size": 2},
        {"max_new_tokens": 1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_keep_their_meaning_and_the_random_stream(settings, device):
    results, next_draws = [], []
    for model in pair(device=device):
        with on_the_fast_path():
            results.append(generated(model, **prompt(7, 2, 5, device=device), **settings))
        next_draws.append(torch.rand(1, device=device).item())
    assert_same_output(*results)
    assert next_draws[0] == next_draws[1]


def test_a_processor_may_run_the_model_itself(device):
    assert_generates_alike(*pair(device=device), **prompt(5, device=device), guidance_scale=2.0)


def test_callbacks_see_what_they_would_have_seen(device):
    def events_of(model):
        events = []

        class Streamer:
            def put(self, tokens):
                events.append((tokens.device.type, tokens.tolist()))

            def end(self):
                events.append("end")

        def processor(ids, scores):
            events.append(("process", ids.tolist(), scores.dtype))
            return scores

        def is_done(ids, scores):
            events.append(("stop?", ids.tolist(), len(scores)))
            return torch.tensor([7, 9], device=device) <= ids.shape[1]

        callbacks = {"streamer": Streamer(), "logits_processor": [processor], "stopping_criteria": [is_done]}
        generated(model, **prompt(4, 2, device=device), **callbacks, max_new_tokens=20, eos_token_id=2)
        return events

    ordinary, fast = pair(device=device)
    with on_the_fast_path():
        assert events_of(fast) == events_of(ordinary)


@pytest.mark.parametrize("size", [128256, 50257, 96])
def test_the_likeliest_token_is_argmaxs_with_ties_and_nan(size, device):
    scores = torch.randint(-50, 50, (4, size), generator=torch.Generator().manual_seed(0)).bfloat16()
    scores[1], scores[2, [size // 2, size - 1]], scores[3, -1] = -torch.inf, torch.nan, 99
    assert likeliest(scores.to(device)).tolist() == scores.argmax(-1, keepdim=True).tolist()


def test_embeddings_as_the_prompt(device):
    ordinary, fast = pair("gemma", device)
    inputs = prompt(6, 4, device=device)
    embeddings = ordinary.get_input_embeddings()(inputs.pop("input_ids"))
    assert_generates_alike(ordinary, fast, inputs_embeds=embeddings, **inputs)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_long_prompt_goes_in_chunks_and_the_cache_grows(family, device, monkeypatch):
    for name, value in {"_CHUNK_TOKENS": 8, "_TOKENS_RESERVED": 3, "_CAPACITY_STEP": 16}.items():
        monkeypatch.setattr(session, name, value)
    capacities, resize = [], session.Session._resize
    monkeypatch.setattr(session.Session, "_resize", lambda self, size: capacities.append(size) or resize(self, size))
    assert_generates_alike(*pair(family, device), **prompt(11, 2, device=device), max_new_tokens=24)
    assert capacities == [16, 32, 48]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_conversation_goes_on_from_either_paths_cache(family, device):
    ordinary, fast = pair(family, device)
    first = prompt(7, 4, device=device)
    ours, theirs = assert_generates_alike(ordinary, fast, **first)
    for actual, expected in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
        assert (type(actual), actual.get_seq_length()) == (type(expected), expected.get_seq_length())
        assert relative_error(actual.values[0], expected.values[0]) < 1e-4

    ids = torch.cat([ours.sequences, prompt(3, 3, device=device)["input_ids"]], 1)
    mask = torch.cat([first["attention_mask"], torch.ones_like(ids[:, 7:])], 1)
    expected = generated(ordinary, input_ids=ids, attention_mask=mask)
    for model, earlier, given in ((fast, ours, ids), (fast, theirs, ids[:, -4:]), (ordinary, ours, ids)):
        cache = copy.deepcopy(earlier.past_key_values)
        with on_the_fast_path():
            actual = generated(model, input_ids=given, attention_mask=mask, past_key_values=cache)
        assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
        assert cache.get_seq_length() == expected.sequences.shape[1] - 1


def test_a_batch_padded_on_the_right_and_then_in_the_middle(device):
    ordinary, fast = pair("qwen3", device)
    first = {name: each.flip(1) for name, each in prompt(7, 3, 0, device=device).items()}
    ours, theirs = assert_generates_alike(ordinary, fast, **first)
    second = prompt(1, 4, 2, device=device, seed=1)
    mask = torch.cat([first["attention_mask"], torch.ones_like(ours.sequences[:, 7:]), second["attention_mask"]], 1)
    more = {"input_ids": torch.cat([ours.sequences, second["input_ids"]], 1), "attention_mask": mask}
    with on_the_fast_path():
        actual = generated(fast, **more, past_key_values=ours.past_key_values)
    assert_same_output(actual, generated(ordinary, **more, past_key_values=theirs.past_key_values))

    with on_the_fast_path():
        rounded = generated(nc.optimize(fast, "fp8_e4m3"), **first, max_new_tokens=2)
    assert 1e-4 < relative_error(rounded.logits[1], ours.logits[1]) < 0.1
    assert relative_error(rounded.past_key_values.layers[0].keys, ours.past_key_values.layers[0].keys[:, :, :8]) < 0.1


def test_a_window_counts_padding_in_the_middle_so_that_takes_the_ordinary_path():
    inputs = prompt(5) | {"attention_mask": torch.tensor([[1, 1, 0, 0, 1]])}
    with pytest.warns(UserWarning, match="may outgrow a sliding window"):
        assert_same_output(*(generated(model, **inputs) for model in pair("mistral")))


def test_a_cache_that_the_caller_passes_is_filled_even_if_not_returned(device):
    cache, fast = transformers.DynamicCache(), pair(device=device)[1]
    with on_the_fast_path():
        ids = fast.generate(**prompt(5, device=device), max_new_tokens=4, past_key_values=cache)
    assert cache.get_seq_length() == ids.shape[1] - 1


def replace_a_weight(model):
    layer = model.model.layers[0].self_attn.k_proj
    layer.weight = torch.nn.Parameter(nc.quantize(2 * layer.weight.dequantize(), "nvfp4"), requires_grad=False)


CHANGES = {
    "values": lambda model: model.model.norm.weight.data.mul_(2),
    "storage": lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight.data * 2),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.data.mul_(3),
    "weight": replace_a_weight,
    "setting": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "module": lambda model: setattr(model.model.layers[0], "input_layernorm", torch.nn.Identity()),
    "state": lambda model: model.load_state_dict(small(seed=1).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_seen(change, device):
    models, inputs = pair(device=device), prompt(5, device=device)
    before, _ = assert_generates_alike(*models, **inputs)
    for model in models:
        CHANGES[change](model)
    after, _ = assert_generates_alike(*models, **inputs)
    assert relative_error(after.logits[0], before.logits[0]) > 0.01


def test_an_unchanged_model_is_planned_once(device):
    fast = pair("qwen3_moe", device)[1]
    plan = engine_of(fast).plan(fast)
    with torch.inference_mode():
        first = generated(fast, **prompt(5, device=device))
    assert_same_output(generated(fast, **prompt(5, device=device)), first)
    assert engine_of(fast).plan(fast) is plan


@pytest.mark.parametrize("wrap_first", [True, False])
def test_lora_on_and_off(wrap_first, device):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        targets = ["q_proj", "up_proj", "o_proj"]
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    ordinary, inputs = adapted(small(device=device)), prompt(5, 2, device=device)
    fast = nc.optimize(adapted(small(device=device))) if wrap_first else adapted(nc.optimize(small(device=device)))
    with_it, _ = assert_generates_alike(ordinary, fast, **inputs)
    with ordinary.disable_adapter(), fast.disable_adapter():
        without, _ = assert_generates_alike(ordinary, fast, **inputs)
    assert relative_error(with_it.logits[0], without.logits[0]) > 0.01
    assert_generates_alike(ordinary, fast, **inputs)
    engine = engine_of(fast.get_base_model())
    idle = engine._idle
    generated(fast, **inputs)
    assert idle.has_graph
    assert engine._idle is idle


def test_copies_pickles_and_files_of_an_optimized_model(device, tmp_path):
    ordinary, fast = pair(device=device)
    inputs = prompt(5, device=device)
    assert_generates_alike(ordinary, fast, **inputs)
    torch.save(fast, pickled := io.BytesIO())
    nc.save(fast, tmp_path / "model")
    for other in (copy.deepcopy(fast), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert_generates_alike(ordinary, other, **inputs)
        assert engine_of(other).plan(other) is not engine_of(fast).plan(fast)
    assert_generates_alike(ordinary, nc.load(tmp_path / "model", device), **inputs)
    assert_generates_alike(ordinary.cpu(), fast.cpu(), **prompt(5))


def test_the_models_forward_is_untouched_and_deleting_it_frees_it(device):
    ordinary, fast = pair(device=device)
    inputs = prompt(5, device=device)
    generated(fast, **inputs)
    assert fast.config._attn_implementation == ordinary.config._attn_implementation
    assert len(fast(**inputs, output_hidden_states=True).hidden_states) == 3
    assert_generates_alike(ordinary, fast, **inputs)  # transformers has left hooks of its own by now
    gc.disable()
    try:
        alive = weakref.ref(fast.model.layers[0].self_attn.o_proj)
        del fast
        assert alive() is None
    finally:
        gc.enable()


def test_threads_share_a_model(device):
    ordinary, fast = pair(device=device)
    prompts = [prompt(3 + seed, device=device, seed=seed) for seed in range(6)]
    expected = [ordinary.generate(**each, max_new_tokens=8).tolist() for each in prompts]
    with on_the_fast_path(), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda each: fast.generate(**each, max_new_tokens=8).tolist(), prompts)) == expected


def test_a_pipeline_takes_the_fast_path(device):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(48)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    ordinary, fast = pair(device=device)
    with on_the_fast_path():
        texts = [
            transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)(
                ["w5 w6 w7", "w9"], batch_size=2, max_new_tokens=5, do_sample=False
            )
            for model in (ordinary, fast)
        ]
    assert texts[0] == texts[1]
    assert fast._engine is not None


def with_hook(model):
    model.model.layers[0].register_forward_hook(lambda module, args, output: 2 * output)


def with_dropout(model):
    model.train().model.layers[0].self_attn.attention_dropout = 0.5


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        (None, {"num_beams": 2}, "beam search"),
        (None, {"output_hidden_states": True}, "output_hidden_states"),
        (None, {"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
        (None, {"attention_mask": torch.tensor([[1, 0, 1, 1, 1]]), "use_cache": False}, "keeps no cache"),
        (None, {"position_ids": torch.arange(5000, 5005)[None]}, "positions lie outside"),
        (with_hook, {}, "layers.0 has a hook"),
        (with_dropout, {}, "dropout"),
    ],
)
def test_what_it_cannot_serve_takes_the_ordinary_path_and_says_so_once(change, arguments, reason):
    models = pair()
    for model in models if change else ():
        change(model)
    expected = generated(models[0], **prompt(5) | arguments)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_output(generated(models[1], **prompt(5) | arguments), expected)
    assert [reason in str(each.message) for each in said if "ordinary path" in str(each.message)] == [True]


def test_rotary_tables_that_change_are_followed_only_up_to_there():
    models = pair(rope_parameters={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=12)
    assert_generates_alike(*models, **prompt(5))
    assert "may wait for the GPU" in engine_of(models[1]).plan(models[1]).why_no_graph
    with pytest.warns(UserWarning, match="change after 12 tokens"):
        assert_same_output(*(generated(model, **prompt(10)) for model in models))


def test_a_users_own_module_is_never_put_in_a_graph(device):
    class Counting(torch.nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x

    fast = pair(device=device)[1]
    counter = fast.model.layers[0].mlp = Counting()
    generated(fast, **prompt(5, device=device))
    assert counter.count >= 6
    assert "Counting" in engine_of(fast).plan(fast).why_no_graph


def test_bad_arguments():
    with pytest.raises(TypeError, match="can generate, not Linear"):
        nc.optimize(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="one of fp8_e4m3, fp8_e5m2, nvfp4, not 'mxfp4'"):
        nc.optimize(small(), "mxfp4")
