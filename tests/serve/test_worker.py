"""Batches, shared prefixes, drafts, adapters and images."""

import base64
import copy
import io
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest
import torch
import transformers
from generation_helpers import build
from PIL import Image
from serve_helpers import CITY, SIZE, byte_tokenizer, greedy, random_model, running, user

import narrowcast as nc
from narrowcast.engine.model import Heads, Layer, Model
from narrowcast.integrations.transformers import serving
from narrowcast.serve import images
from narrowcast.serve import worker as workers
from narrowcast.serve.model import Prompt, ServedModel, Settings
from narrowcast.serve.worker import Job

TOKENIZER = byte_tokenizer()


def answered(worker, *jobs):
    """Each job's tokens, and how many of its prompt's were cached."""
    tokens, reused = {job: [] for job in jobs}, {}
    for job in jobs:
        worker.submit(job)
    while len(reused) < len(jobs):
        for update in worker.step():
            assert update.error is None
            tokens[update.job] += update.tokens
            reused |= {update.job: update.reused} if update.is_last else {}
    return [(tokens[job], reused[job]) for job in jobs]


def test_answers_go_on_while_a_long_prompt_is_read(device, monkeypatch):
    monkeypatch.setattr(workers, "_BETWEEN_DELIVERIES", 1e-9)
    model = random_model(device=device)
    worker = ServedModel(nc.optimize(copy.deepcopy(model), speculate=False), TOKENIZER, cache_tokens=4096).worker
    worker.engines[None].fast.scheduler.budget = 256
    short, long = Job([1, 2, 3], 12), Job([7, 8, 9] * 400, 2)
    worker.submit(short)
    updates = worker.step()
    worker.submit(long)
    worker.submit(later := Job([4] * 40, 1))
    while worker.jobs:
        updates += worker.step()
    order = [update.job for update in updates]
    assert order.index(later) < 5 <= order.index(long) < 11
    for job in (short, long, later):
        tokens = [token for update in updates if update.job is job for token in update.tokens]
        assert tokens == greedy(model, job.prompt, job.most_new_tokens)


@pytest.mark.parametrize("kv_cache", [None, "fp8_e4m3"])
def test_a_turn_reuses_the_tokens_that_its_template_left_alone(kv_cache, device):
    model = nc.optimize(random_model("gemma3_text", device=device), kv_cache)
    worker, prompt = ServedModel(model, TOKENIZER, is_shared=False).worker, list(range(3, 11))
    prompt += answered(worker, Job(prompt, 4))[0][0] + prompt[:2]
    rewritten = [*prompt[:6], 1, 2]
    for each, reused in ((prompt, 11), (rewritten, 6), (rewritten, 7), ([1], 0)):
        assert answered(worker, Job(each, 4)) == [(greedy(model, each, 4), reused)]


def test_on_a_cpu_finished_texts_take_little_memory_but_the_last_is_kept(monkeypatch):
    monkeypatch.setattr(serving, "_BYTES_ON_A_CPU", 1)
    worker = ServedModel(nc.optimize(random_model()), TOKENIZER).worker
    assert [answered(worker, Job([token] * 300, 3))[0][1] for token in (1, 2, 3, 3, 1)] == [0, 0, 0, 299, 0]
    (pool,) = worker.engines[None].fast.cache.pools.values()
    assert (pool.size, len(pool.free)) == (8, 6)


def test_a_model_with_states_goes_on_from_its_last_turn(device):
    model = build("qwen3_5").to(device)
    model.generation_config.eos_token_id = None
    worker = ServedModel(nc.optimize(copy.deepcopy(model)), TOKENIZER, cache_tokens=1024, speculates=False).worker
    prompt = list(range(3, 10))
    for reused in (0, 10):
        expected = greedy(model, prompt, 4)
        assert answered(worker, Job(prompt, 4)) == [(expected, reused)]
        prompt = prompt + expected + prompt[:2]


@pytest.mark.filterwarnings("ignore:.*ordinary path")
def test_a_model_without_attention_is_served_in_turn():
    config = transformers.MambaConfig(vocab_size=SIZE, hidden_size=32, num_hidden_layers=1, eos_token_id=None)
    model = transformers.MambaForCausalLM(config).eval()
    worker = ServedModel(nc.optimize(copy.deepcopy(model)), TOKENIZER).worker
    worker.submit(abandoned := Job([9], 10**6))
    worker.step()
    worker.cancel(abandoned)
    expected = [(greedy(model, prompt, 5), 0) for prompt in ([1, 2], [3])]
    assert answered(worker, Job([1, 2], 5), Job([3], 5)) == expected
    assert torch.is_grad_enabled()


def test_drafts_change_no_token(device, drafts_are_free):
    model, results = random_model(device=device), []
    settings = Settings(16, temperature=1.0, frequency_penalty=0.5, bias={5: 2.0}, seed=3, n=2)
    for drafting in (None, {"assistant_model": copy.deepcopy(model)}):
        served = ServedModel(nc.optimize(model), TOKENIZER, cache_tokens=1024, drafting=drafting, speculates=False)
        engine, passes = served.worker.engines[None].fast, []
        engine.step = lambda step=engine.step, passes=passes: passes.append(1) or step()
        jobs = [answer.job for answer in served.answers(Prompt([1, 2, 3]), settings)]
        results.append((answered(served.worker, *jobs), len(passes)))
    (plain, many), (drafted, few) = results
    assert (plain, plain[0] != plain[1], few < many) == (drafted, True, True)


def test_drafts_and_running_ahead_change_no_answer_that_a_schema_holds(device, drafts_are_free):
    model, answers = random_model(device=device), []
    text = {"type": "string", "minLength": 6, "maxLength": 9}
    schema = CITY | {"properties": {"first": text, **CITY["properties"], "last": text}}
    format = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema | {"required": ["first", "last"]}}}
    for runs_ahead, drafting in ((False, None), (True, None), (True, {"assistant_model": copy.deepcopy(model)})):
        with running(copy.deepcopy(model), TOKENIZER, drafting=drafting, speculates=False) as server:
            server.served.worker.engines[None].fast.runs_ahead = runs_ahead
            reply = server.chat(response_format=format, n=3, seed=0, temperature=0.1, logprobs=not runs_ahead)
        answers.append([json.loads(each.message.content) for each in reply.choices])
    assert answers[0] == answers[1] == answers[2]


def test_an_adapter_that_lengthens_the_prompt_is_applied():
    model = peft.get_peft_model(random_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    expected = [(greedy(each, [4, 5, 6], 5), 0) for each in (model.eval(), random_model())]
    with pytest.warns(UserWarning, match="works on the prompt"):
        worker = ServedModel(nc.optimize(model), TOKENIZER, ["default", None], cache_tokens=512).worker
    assert answered(worker, Job([4, 5, 6], 5, adapter="default"), Job([4, 5, 6], 5)) == expected
    assert expected[0] != expected[1]


def test_each_request_gets_its_own_adapter_and_never_anothers_cache(device, monkeypatch):
    monkeypatch.setattr(workers, "_TURN", 0)
    base, prompt = random_model(device=device), list(range(3, 40))
    expected = {None: greedy(base, prompt, 8)}
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, copy.deepcopy(config), "a")
    model.add_adapter("b", config)
    for name in "ab":
        model.eval().set_adapter(name)
        expected[name] = greedy(model, prompt, 8)
    assert len(set(map(tuple, expected.values()))) == 3
    worker = ServedModel(nc.optimize(model), TOKENIZER, list(expected), cache_tokens=3072).worker
    assert all(each.fast is not None for each in worker.engines.values())
    for name in ("b", None, "a"):
        assert answered(worker, Job(prompt, 8, adapter=name)) == [(expected[name], 0)]
    together = answered(worker, *(Job(prompt, 8, adapter=name) for name in expected))
    assert together == [(each, len(prompt) - 1) for each in expected.values()]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_pass_fails_its_requests_and_no_later_one(stream):
    def fail():
        raise torch.OutOfMemoryError("no room")

    with running(random_model(), TOKENIZER) as server:
        expected = server.choice(stream, max_tokens=3).message.content
        server.served.worker.engines[None].fast.step = fail
        with pytest.raises(openai.APIError, match="no room") as failure:
            server.choice(stream, max_tokens=3)
        assert failure.value.body["type"] == "server_error"
        assert server.choice(stream, max_tokens=3).message.content == expected


def url_of(image, format="PNG"):
    image.save(content := io.BytesIO(), format)
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def with_images(text, *urls):
    return user([*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}])


def test_images_come_as_data_urls_and_in_no_other_way(tmp_path, monkeypatch):
    template = (
        "{% for m in messages %}{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}"
        "{% endfor %}{% endfor %};"
    )
    tokenizer = byte_tokenizer(None, special=["<image>"])
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    text, token = random_model(format=None).config, tokenizer.convert_tokens_to_ids("<image>")
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=token)
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    scaling = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(scaling, tokenizer, chat_template=template, **options)
    processor.save_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    red, blue = (Image.new("RGB", (9, 12), colour) for colour in ("red", "blue"))

    def expected(*given):
        inputs = processor(text="<image>" * len(given) + "What?;", images=list(given), return_tensors="pt")
        with torch.no_grad():
            output = model.generate(**inputs, max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
        return float(output.logits[-1].log_softmax(-1).max()), inputs.input_ids.shape[1]

    def found(*given):
        messages = with_images("What?", *map(url_of, given))
        reply = server.chat(messages, max_tokens=4, logprobs=True, top_logprobs=1, logit_bias={})
        return reply.choices[0].logprobs.content[-1].top_logprobs[0].logprob, reply.usage.prompt_tokens

    with running(copy.deepcopy(model), tokenizer, folder=tmp_path) as server, ThreadPoolExecutor(3) as pool:
        server.served.worker.engines[None].ordinary.add = None  # they join the batch
        cases = [(red,), (blue,), (blue, red)]
        for given, actual in zip(cases, pool.map(lambda each: found(*each), cases), strict=True):
            assert actual == pytest.approx(expected(*given), abs=1e-5)
        assert expected(red) != pytest.approx(expected(blue), abs=1e-4)
        assert server.chat(with_images("<image>", url_of(red)), max_tokens=1).usage.prompt_tokens == 4 + 7 + 1
        assert server.chat("Hi", max_tokens=1).usage.prompt_tokens == 3
        red.save(tmp_path / "red.png")
        monkeypatch.setattr(images, "MOST_PIXELS", 200)
        for urls, cause in (
            ([str(tmp_path / "red.png")], "reads nothing"),
            ([f"http://127.0.0.1:{server.port}/health"], "fetches"),
            (["data:image/png;base64,a"], "base64 is damaged"),
            ([url_of(red)[:62]], "image is damaged"),
            ([url_of(red, "TIFF")], "none of PNG"),
            ([url_of(red)] * 2, "200 pixels"),
            ([url_of(red)] * 17, "16 images"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                server.chat(with_images("a", *urls))


@pytest.mark.parametrize(("format", "bytes_a_token"), [(None, 4 * 512), ("fp8_e4m3", 4 * 264 + 512)])
def test_the_cache_leaves_room_for_a_prompt_to_widen_one_layer(format, bytes_a_token, monkeypatch):
    layer = Layer((Heads(1, 128, torch.bfloat16, format),) * 2)
    model = Model(None, torch.device("cuda"), dict.fromkeys(range(4), layer))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 30))
    assert serving._cache_tokens(model, 1, 1.0, None) == int(0.7 * 2**30 / bytes_a_token)
