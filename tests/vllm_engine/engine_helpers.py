import torch
from checkpoint_helpers import tiny
from helpers import relative_error
from peft import LoraConfig, get_peft_model

import narrowcast as nc

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [1, 7, 30, 12, 41, 5, 23, 18, 36, 9, 27, 14]
# Relative L2 error of the centred logits. In float32, only the order of sums differs.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def saved(folder, model_type, seed=0, **settings):
    """A dense checkpoint with random weights. vLLM's attention on a CPU needs heads of 32 or more."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 64}
    tiny(model_type, seed, **sizes | settings).bfloat16().save_pretrained(folder)
    return folder


def saved_moe(folder, seed=0):
    return saved(folder, "qwen3_moe", seed, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)


def with_expert_adapter(model, folder, number=1):
    """The model in NVFP4 with a random adapter on its experts, and vLLM's request for that adapter."""
    from vllm.lora.request import LoRARequest

    torch.manual_seed(number)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets, init_lora_weights=False)
    adapted = get_peft_model(nc.load(model, format="nvfp4", dtype=torch.float32), config).eval()
    adapted.save_pretrained(folder)
    return adapted, LoRARequest(f"adapter{number}", number, str(folder), is_3d_lora_weight=True)


def centred(logits):
    """Log-probabilities and logits differ by a constant."""
    return logits - logits.mean(-1, keepdim=True)


def served_logits(llm, prompt=PROMPT, **arguments):
    return served_together(llm, [prompt], **arguments)[0]


def served_together(llm, prompts, **arguments):
    """The likeliest 48 tokens and their log-probabilities, at each place in a prompt and in four decoding steps."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=48, prompt_logprobs=48)
    results = llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False, **arguments)
    return [_likeliest(result) for result in results]


def _likeliest(result):
    steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    best = [sorted(step.items(), key=lambda item: item[1].rank)[:48] for step in steps]
    tokens = torch.tensor([[token for token, _ in step] for step in best])
    values = torch.tensor([[each.logprob for _, each in step] for step in best])
    return [*result.prompt_token_ids, *result.outputs[0].token_ids], tokens, values


@torch.no_grad()
def error_of(served, model):
    sequence, tokens, values = served
    expected = model(torch.tensor([sequence[:-1]])).logits[0].float().gather(1, tokens)
    return relative_error(centred(values), centred(expected))


def assert_serves(llm, model, prompt=PROMPT, **arguments):
    error = error_of(served_logits(llm, prompt, **arguments), model)
    assert error < TOLERANCE[model.dtype], error
