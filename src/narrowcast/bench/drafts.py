"""Drafts, sampling and short prompts, each beside plain greedy decoding in the same run."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.model import RUNS, Run, medians, prompt_milliseconds, random_model, step_milliseconds
from narrowcast.checkpoints.files import locate
from narrowcast.integrations.transformers.generation.optimize import fast_path_of, optimize
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.tokenizer import encode_prompt, load_tokenizer

_PLAIN = "plain step"
_ANSWER = 96  # tokens at most
_SMALL, _LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"

_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
_PASSAGE = (
    "The ferry leaves the north pier every morning at seven, unless the wind is too strong. It carries cars, bicycles "
    "and the post to the island, where about two hundred people live all year. In summer the crossing takes forty "
    "minutes, and a second boat runs in the afternoon. In winter there is only one crossing a day, and the shop on the "
    "island keeps enough bread and milk for a week. The harbour master posts any change on the board by the gate."
)
_CODE = '''def total_price(items, tax_rate):
    """Return the price of all items, with tax."""
    total = 0
    for item in items:
        if item["quantity"] > 0:
            total += item["price"] * item["quantity"]
    if total > 100:
        total = total * 0.95
    return round(total * (1 + tax_rate), 2)
'''
_TASKS = {
    "chat": "What should I think about before I adopt a dog?",
    "edit": f"Rename the variable `total` to `subtotal`, and give the whole function.\n\n```python\n{_CODE}```",
    "summary": f"Summarize this text.\n\n{_PASSAGE}",
    "repeat": f'{_PASSAGE}\n\nRepeat the text above word for word, but write "eight" in place of "seven".',
}
_BEGUN = {"repeat": "The ferry leaves"}  # of the answer. Left to itself, the smaller model says "Eight."


# The prompts on which a model that counts from 0 to n has all, two of three, or none of its drafts accepted.
# No answer reaches `junk`.
_COUNTED: dict[str, Callable[[int, int], list[int]]] = {
    "all": lambda n, junk: [*range(n + 1), 0],
    "some": lambda n, junk: [*(each for at in range(0, n, 3) for each in (at, at + 1, at + 2, junk - at)), 0],
    "none": lambda n, junk: [*(each for at in range(n) for each in (at, junk - at)), 0],
}


def _large_model(case: Case, settings: Settings) -> tuple[Run, Any, Tensor]:
    """With a usual prompt."""
    run = RUNS["model"] if settings.device.type == "cuda" else RUNS["model"].tiny()
    model = optimize(random_model(run, case.format, settings.device), speculate=False)
    return run, model, torch.randint(run.shape["vocab_size"], (1, run.context), device=settings.device)


def measure_sampling(case: Case, settings: Settings) -> Iterator[Cell]:
    run, model, ids = _large_model(case, settings)
    step = functools.partial(step_milliseconds, model, ids, run.new_tokens)
    yield _cell(case, settings, model, functools.partial(step, **_SAMPLING), step)


def measure_first_token(case: Case, settings: Settings) -> Iterator[Cell]:
    """A whole call for one token. M is the prompt's length."""
    run, model, ids = _large_model(case, settings)
    step = functools.partial(step_milliseconds, model, ids, run.new_tokens)
    for length in (run.context // 2, 4 * run.context):
        first_token = functools.partial(prompt_milliseconds, model, ids.repeat(1, 4)[:, :length])
        yield _cell(case, settings, model, first_token, step, length)


def measure_forced(case: Case, settings: Settings, accepted: str, batch: int = 1) -> Iterator[Cell]:
    run, plain, _ = _large_model(case, settings)
    _make_it_count(plain)
    drafting, count = optimize(copy.deepcopy(plain)), 4 * run.new_tokens
    ids = torch.tensor([_COUNTED[accepted](count, run.shape["vocab_size"] - 1)] * batch, device=settings.device)
    ours, theirs = (functools.partial(step_milliseconds, each, ids, count) for each in (drafting, plain))
    yield _cell(case, settings, drafting, ours, theirs, batch)


@torch.no_grad()
def _make_it_count(model: Any) -> None:
    """It then answers each token with the next one, at the same cost, so a prompt decides which drafts are right."""
    embedding = model.get_input_embeddings().weight
    model.get_output_embeddings().weight.copy_(embedding.roll(1, 0))
    embedding.mul_(1 << 16)


def measure_task(case: Case, settings: Settings, task: str, name: str, assistant: str | None) -> Iterator[Cell]:
    """On real weights, which it downloads."""
    drafting = optimize(load(name, settings.device, format=case.format))
    drafts = {"assistant_model": optimize(load(assistant, settings.device, format=case.format))} if assistant else {}
    tokenizer = load_tokenizer(locate(name))
    begun = tokenizer.encode(_BEGUN.get(task, ""))
    ids = torch.tensor([encode_prompt(tokenizer, _TASKS[task])[0].tolist() + begun], device=settings.device)
    plain = functools.partial(step_milliseconds, optimize(copy.deepcopy(drafting), speculate=False), ids, _ANSWER)
    yield _cell(case, settings, drafting, functools.partial(step_milliseconds, drafting, ids, _ANSWER, **drafts), plain)


def _cell(
    case: Case, settings: Settings, model: Any, ours: Callable[[], float], plain: Callable[[], float], m: int = 1
) -> Cell:
    times = {name: 1e3 * time for name, time in medians({_PLAIN: plain, OURS: ours}).items()}
    titled = case._replace(title=f"{case.title} ({fast_path_of(model).tokens_a_pass:.2f} tokens a pass)")
    sizes = {"n": model.config.intermediate_size, "k": model.config.hidden_size, "m": m}
    return titled.cell(settings, **sizes, microseconds=times, peers=[_PLAIN])


def _case(name: str, title: str, measure: Callable[..., Iterator[Cell]], /, **options: object) -> Case:
    return Case(name, title, functools.partial(measure, **options), "nvfp4", peers=(_PLAIN,))


LARGE_CASES = [
    _case("drafts-all", "Every draft accepted", measure_forced, accepted="all"),
    _case("drafts-some", "Two drafted tokens of three accepted", measure_forced, accepted="some"),
    _case("drafts-none", "No draft accepted", measure_forced, accepted="none"),
    _case("drafts-none-batch", "The same, 32 texts", measure_forced, accepted="none", batch=32),
    _case("sampling", "Top-k, top-p and a penalty", measure_sampling),
    _case("first-token", "The first token", measure_first_token),
]
REAL_CASES = [
    _case(f"{task}-{size}", f"SmolLM2, {size}: {task}", measure_task, task=task, name=name, assistant=assistant)
    for size, name, assistant in (("135m", _SMALL, None), ("360m", _LARGER, None), ("assisted", _LARGER, _SMALL))
    for task in _TASKS
]
