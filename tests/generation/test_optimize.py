"""The fast path against transformers' own. The steps after the first are replays of a graph, on a CPU too."""

import copy
import functools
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
    graphs_of,
    like_a_gpu,
    on_the_fast_path,
    pair,
    plan_of,
    prompt,
    small,
    watch_sequences,
)
from helpers import needs_gpu, relative_error
from transformers.models.llama import modeling_llama as llama

import narrowcast as nc
from narrowcast.integrations.transformers.generation import client
from narrowcast.integrations.transformers.generation.optimize import fast_path_of
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.targets import target_of


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_fused_layers_and_the_same_logits(family, device):
    ordinary, fast = pair(family, device)
    assert_generates_alike(ordinary, fast, **prompt(9, 3, device=device))
    plan = plan_of(fast)
    assert plan.why_no_graph is None
    assert (plan.fused["rotary embeddings"], plan.fused["residual adds"]) == (2, 6 if family == "qwen2_moe" else 4)
    assert plan.fused["routers" if "experts" in str(FAMILIES[family]) else "gates"] == 2
    assert graphs_of(fast)


def test_a_bf16_head_runs_on_our_kernel_on_a_cpu():
    ordinary, fast = (model.bfloat16() for model in pair("llama", "cpu"))
    with record_kernels() as kernels:
        result = generated(fast, **prompt(9, device="cpu"))
    assert [entry.is_reference for entry in kernels if entry.op == "plain_linear"] == [False]
    assert graphs_of(fast)
    with torch.no_grad():
        assert relative_error(torch.stack(result.logits, 1), ordinary(result.sequences[:, :-1]).logits[:, 8:]) < 0.03


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_bf16_steps_and_short_prompts_are_replayed_from_graphs(family):
    ordinary, fast = (model.bfloat16() for model in pair(family, "cuda"))
    nc.optimize(fast, speculate=False)
    for length in (9, 33, 2, 12):
        result = generated(fast, **prompt(length, device="cuda"))
        with torch.no_grad():
            expected = ordinary(result.sequences[:, :-1]).logits[:, length - 1 :]
        assert relative_error(torch.stack(result.logits, 1), expected) < 0.03
    assert sorted(size.tokens for size in graphs_of(fast)) == [1, 16]


@needs_gpu
def test_unquantized_bf16_experts_are_replayed_where_torch_keeps_their_offsets_on_the_gpu():
    ordinary = small("qwen3_moe", "cuda", format=None, num_experts_per_tok=3).bfloat16()  # so rounding picks no others
    fast = nc.optimize(copy.deepcopy(ordinary))
    result = generated(fast, **prompt(9, device="cuda"))
    with torch.no_grad():
        assert relative_error(torch.stack(result.logits, 1), ordinary(result.sequences[:, :-1]).logits[:, 8:]) < 0.03
    assert bool(graphs_of(fast)) == target_of(fast.device).has("wgmma")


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


def test_finished_rows_leave_unless_the_caller_could_tell(monkeypatch):
    (ordinary, fast), sequences = pair(), watch_sequences(monkeypatch)
    call = prompt(7, 2) | {"max_new_tokens": 6}
    call["eos_token_id"] = int(ordinary.generate(**call)[0, 7])
    cases = [({}, 1), ({"min_new_tokens": 0, "bad_words_ids": [[1]]}, 1), ({"logits_processor": [lambda _, x: x]}, 6)]
    for more, tokens in cases:
        assert fast.generate(**call, **more).tolist() == ordinary.generate(**call, **more).tolist()
        assert [len(each.answer) for each in sequences[-2:]] == [tokens, 6]


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 7, "top_p": 0.8, "repetition_penalty": 1.3, "temperature": 0.3},
        {"top_k": 0, "top_p": 0.3, "eos_token_id": [4, 9, 30]},
        {"top_k": 0, "min_p": 0.8, "min_new_tokens": 3, "eos_token_id": list(range(3, 20))},
        {"typical_p": 0.5, "num_return_sequences": 2},
        {"do_sample": False, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_our_sampler_draws_what_transformers_does(settings, device):
    results = []
    for model in pair(device=device):
        torch.manual_seed(1)
        with on_the_fast_path():
            ids = model.generate(**prompt(7, 2, 5, device=device), **{"do_sample": True} | settings, max_new_tokens=24)
        results.append((ids.tolist(), torch.rand(1, device=device).item()))
    assert results[0] == results[1]


def test_nan_is_not_drawn_from(device):
    fast = pair(device=device)[1]
    fast.lm_head.weight.detach()[5] = torch.nan
    with pytest.raises(RuntimeError, match="contains either `inf` or `nan`"):
        fast.generate(**prompt(5, device=device), do_sample=True, max_new_tokens=3)


def test_embeddings_as_the_prompt(device):
    ordinary, fast = pair("gemma", device)
    inputs = prompt(6, 4, device=device)
    embeddings = ordinary.get_input_embeddings()(inputs.pop("input_ids"))
    assert_generates_alike(ordinary, fast, inputs_embeds=embeddings, **inputs)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_long_prompt_goes_in_chunks_and_the_cache_grows(family, device, monkeypatch):
    like_a_gpu(monkeypatch)
    monkeypatch.setattr(client, "_TOKENS_RESERVED", 3)
    ordinary, fast = pair(family, device)
    assert_generates_alike(ordinary, fast, **prompt(27, 2, device=device), max_new_tokens=24)
    assert fast_path_of(fast).idle.cache.pools[None].size == 6  # from 3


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
    first = {name: each.flip(1) for name, each in prompt(7, 3, 1, device=device).items()}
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
    plan = plan_of(fast)
    with torch.inference_mode():
        first = generated(fast, **prompt(5, device=device))
    assert_same_output(generated(fast, **prompt(5, device=device)), first)
    assert plan_of(fast) is plan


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
    idle = fast_path_of(fast.get_base_model()).idle
    generated(fast, **inputs)
    assert graphs_of(fast.get_base_model())
    assert fast_path_of(fast.get_base_model()).idle is idle


def test_copies_pickles_and_files_of_an_optimized_model(device, tmp_path):
    ordinary, fast = pair(device=device)
    inputs = prompt(5, device=device)
    assert_generates_alike(ordinary, fast, **inputs)
    torch.save(fast, pickled := io.BytesIO())
    nc.save(fast, tmp_path / "model")
    for other in (copy.deepcopy(fast), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert_generates_alike(ordinary, other, **inputs)
        assert plan_of(other) is not plan_of(fast)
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
    assert graphs_of(fast)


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


LONGROPE = {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}


@pytest.mark.usefixtures("drafts_are_free")
@pytest.mark.parametrize("lengths", [(5,), (9, 3), (30, 4)], ids=str)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 12}),
        ("llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 12}}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12, "hidden_size": 128}),
    ],
    ids=["dynamic", "longrope", "phi3"],
)
def test_rotary_frequencies_follow_the_texts_length(family, settings, lengths, monkeypatch):
    like_a_gpu(monkeypatch)
    ordinary, fast = pair(family, **copy.deepcopy(settings), initializer_range=0.2)
    call = prompt(*lengths) | {"max_new_tokens": 12}
    with on_the_fast_path():
        actual = generated(fast, **call)
    # Phi-3 reads its text again at the limit, which transformers 5.17 gets wrong with a cache.
    assert_same_output(actual, generated(ordinary, **call, use_cache=family != "phi3"))


def halved(forward):
    return functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs) / 2)


@pytest.mark.parametrize(
    ("place", "name", "patch"),
    [
        (llama.LlamaMLP, "forward", halved),
        (llama.LlamaDecoderLayer, "forward", halved),
        (llama.LlamaRMSNorm, "forward", halved),
        (transformers.activations.SiLUActivation, "forward", halved),
        (llama, "rotate_half", halved),
        (llama, "apply_rotary_pos_emb", lambda _: lambda q, k, *args, **kwargs: (q, k)),
    ],
)
def test_a_patch_is_followed_from_the_next_call_on(place, name, patch, monkeypatch):
    (ordinary, fast), inputs = pair(), prompt(5)
    before, _ = assert_generates_alike(ordinary, fast, **inputs)
    monkeypatch.setattr(place, name, patch(getattr(place, name)))
    after, _ = assert_generates_alike(ordinary, fast, **inputs)
    assert relative_error(after.logits[0], before.logits[0]) > 5e-4
    assert relative_error(fast(**inputs).logits, ordinary(**inputs).logits) < 1e-5


@pytest.mark.usefixtures("drafts_are_free")
def test_a_patch_may_go_by_each_rows_last_token(monkeypatch):
    def steered(self, x, forward=llama.LlamaMLP.forward):
        y = forward(self, x)
        y[:, -1] += 1.0 if y.shape[1] == 1 else 0.5
        return y

    ordinary, fast = pair()
    monkeypatch.setattr(llama.LlamaMLP, "forward", steered)
    assert_generates_alike(ordinary, fast, **prompt(5, 5), max_new_tokens=12)


@pytest.mark.parametrize("name", ["sdpa", "mine", "eager"])
def test_the_users_own_attention_is_not_replaced(name, monkeypatch):
    def sharper(*args, scaling, original=llama.eager_attention_forward, **kwargs):
        return original(*args, scaling=50 * scaling, **kwargs)

    models = pair()
    generated(models[1], **prompt(5))
    if name == "eager":
        monkeypatch.setattr(llama, "eager_attention_forward", sharper)
    else:
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, sharper)
    for model in models:
        model.config._attn_implementation = name
    with pytest.warns(UserWarning, match="attention function or mask is not transformers' own"):
        assert_same_output(*(generated(model, **prompt(5)) for model in models))


def test_lora_on_quantized_experts(device):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model, inputs = peft.get_peft_model(small("qwen3_moe", device), config).eval(), prompt(5, device=device)
    expected, logits = generated(model, **inputs), model(**inputs).logits.detach()
    nc.optimize(model)
    with on_the_fast_path():
        assert_same_output(generated(model, **inputs), expected)
        plan = plan_of(model.get_base_model())
        assert_same_output(generated(model, **inputs), expected)
    assert plan_of(model.get_base_model()) is plan
    again = model(**inputs).logits
    assert relative_error(again.detach(), logits) < 1e-5
    again.sum().backward()


@pytest.mark.parametrize("positions", [range(5000, 5005), (0, 1, 7, 3, 4)], ids=str)
def test_positions_of_the_callers_choosing(positions, device):
    inputs = prompt(5, device=device) | {"position_ids": torch.tensor([positions], device=device)}
    assert_generates_alike(*pair(device=device), **inputs)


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
    assert "Counting" in plan_of(fast).why_no_graph


def test_bad_arguments():
    with pytest.raises(TypeError, match="can generate, not Linear"):
        nc.optimize(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="one of fp8_e4m3, fp8_e5m2, nvfp4, not 'mxfp4'"):
        nc.optimize(small(), "mxfp4")
