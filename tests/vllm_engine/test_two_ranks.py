"""Engines with workers in processes of their own."""

import os
import socket
import subprocess
import sys
import time

import openai
import pytest
import torch
from checkpoint_helpers import CHECKPOINTS
from engine_helpers import PROMPT, SMOLLM, TOLERANCE, assert_serves, error_of, saved_moe, with_expert_adapter

import narrowcast as nc


@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor parallel", "expert parallel"])
def test_a_mixture_of_experts(engine, tmp_path, by_expert):
    """Its attention is split by tensor either way. The first is quantized as it loads, and the second is already."""
    folder = CHECKPOINTS / "ct_nvfp4_qwen3moe" if by_expert else saved_moe(tmp_path)
    with engine(folder, tensor_parallel_size=2, enable_expert_parallel=by_expert) as llm:
        assert_serves(llm, nc.load(folder, format="nvfp4", dtype=torch.float32))


@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor parallel", "expert parallel"])
def test_lora_on_experts(engine, tmp_path, by_expert):
    folder = saved_moe(tmp_path / "model")
    model, request = with_expert_adapter(folder, tmp_path / "adapter")
    lora = {"enable_lora": True, "enable_mixed_moe_lora_format": True}
    with engine(folder, tensor_parallel_size=2, enable_expert_parallel=by_expert, **lora) as llm:
        assert_serves(llm, model, lora_request=request)


def test_smollm2_by_pipeline(engine):
    """It has nine heads, so two ranks can share it only by layer."""
    with engine(SMOLLM, pipeline_parallel_size=2) as llm:
        llm.collective_rpc("execute_dummy_batch")  # makes the buffers between ranks, which eager mode on a CPU forgets
        assert_serves(llm, nc.load(SMOLLM, format="nvfp4", dtype=torch.float32))


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = (
        f"--model {SMOLLM} --quantization narrowcast --additional-config.narrowcast.format mxfp8 --max-num-seqs 4 "
        f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 128 "
        f"--enforce-eager --max-logprobs 48 --kv-cache-memory-bytes {2**26} --gpu-memory-utilization 0.05"
    )
    # `vllm serve` runs this module too, but fails on the CPU build's package name.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *options.split()]
    with subprocess.Popen(command, env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as process:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            deadline = time.monotonic() + 1200
            while not answers(client):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(1)
            yield client
        finally:
            process.terminate()


def answers(client):
    try:
        return bool(client.models.list().data)
    except openai.APIConnectionError:
        return False


def test_smollm2_over_http(server):
    request = {"model": SMOLLM, "temperature": 0}
    (choice,) = server.completions.create(
        **request, prompt=PROMPT, max_tokens=1, extra_body={"prompt_logprobs": 48}
    ).choices
    best = [sorted(step.items(), key=lambda item: item[1]["rank"])[:48] for step in choice.prompt_logprobs[1:]]
    tokens = torch.tensor([[int(token) for token, _ in step] for step in best])
    values = torch.tensor([[each["logprob"] for _, each in step] for step in best])
    model = nc.load(SMOLLM, format="mxfp8", dtype=torch.float32)
    assert error_of((PROMPT, tokens, values), model) < TOLERANCE[torch.float32]

    question = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = server.chat.completions.create(**request, messages=question, max_tokens=12, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_the_entry_point_changes_nothing_unasked():
    code = f"""
import sys
from vllm import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.models import registry

registry._run_in_subprocess = lambda inspect: inspect()
config = EngineArgs({str(CHECKPOINTS / "ct_nvfp4")!r}, skip_tokenizer_init=True).create_engine_config()
assert "narrowcast" in QUANTIZATION_METHODS
assert config.quant_config.get_name() == "compressed-tensors"
assert type(get_model_loader(config.load_config)) is DefaultModelLoader
assert "narrowcast" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
