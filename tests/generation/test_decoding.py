import pytest
import torch
from checkpoint_helpers import tiny
from helpers import needs_gpu, relative_error

import narrowcast as nc
from narrowcast.bench.model import measure_model
from narrowcast.generation import decoding

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS,
}


def quantized(model_type, device="cpu", **settings):
    model = tiny(model_type, **{"num_hidden_layers": 2, "head_dim": 32} | MODELS.get(model_type, {}) | settings)
    return nc.quantize_model(model, "nvfp4", device=device, fuse=True)


@torch.no_grad()
def assert_follows_the_model(decoder, tolerance):
    """Twice, so that on a GPU both the prompt and the steps are replayed, and over what an earlier text left."""
    for seed, prompt in ((0, 9), (1, 5)):
        ids = torch.randint(48, (1, prompt + 4), generator=torch.manual_seed(seed)).to(decoder.model.device)
        expected = decoder.model(ids).logits[0, prompt - 1 :]
        ours = [decoder.prefill(ids[:, :prompt]).clone(), *(decoder.step(token).clone() for token in ids[0, prompt:])]
        assert relative_error(torch.cat(ours), expected) < tolerance


@pytest.mark.parametrize("model_type", MODELS)
def test_logits_are_the_models_own_from_one_compiled_layer(model_type, device, fresh_dynamo):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    assert_follows_the_model(decoding.Decoder(quantized(model_type, device), 20, backend=backend), 1e-5)
    assert len(graphs) == 2  # the prompt's and the step's, for all layers


@needs_gpu
def test_inductor_and_cuda_graphs_in_bf16(fresh_dynamo):
    assert_follows_the_model(decoding.Decoder(quantized("llama", "cuda").bfloat16(), 20), 0.03)


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 1.5, "eos_token_id": None}, {"do_sample": True, "top_k": 5}]
)
def test_tokens_are_those_of_transformers(settings, device, fresh_dynamo):
    model, ids, tokens = quantized("llama", device), torch.arange(3, 55, device=device)[None] % 47 + 1, []
    torch.manual_seed(0)
    expected = model.generate(ids, max_new_tokens=12, **settings)[:, 52:]  # this fills the cache to its last place
    torch.manual_seed(0)
    decoding.generate(decoding.Decoder(model, 64, backend="eager"), ids, tokens.append, max_new_tokens=12, **settings)
    assert torch.cat(tokens, 1).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: quantized("gemma"), "covers the causal models"),
        (lambda: quantized("mistral", sliding_window=8), "sliding window"),
        (lambda: quantized("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "rotary"),
        (lambda: tiny("mixtral"), "experts are not quantized"),
    ],
)
def test_models_that_it_would_get_wrong_are_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        decoding.Decoder(make(), 20)


def test_the_model_benchmark(device, fresh_dynamo):
    shape = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    found = measure_model("nvfp4", 1, device, new_tokens=3, prefill_tokens=40, shape=shape, backend="eager")
    rates, times = found["tokens_per_second"], found["prefill_milliseconds"]
    assert min(*rates.values(), *times.values()) > 0
    assert (found["decode_ratio"], found["prefill_ratio"]) == (
        rates["nvfp4"] / rates["bf16"],
        times["bf16"] / times["nvfp4"],
    )
