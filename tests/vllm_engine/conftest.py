"""Real vLLM engines on the CPU. `make test-vllm` runs these tests; `make test` does not."""

import contextlib
import gc
import os

import pytest
import torch

# No usage statistics, and no socket but on loopback.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # importing vLLM again would take most of each test's time
}


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm_cache"))


@pytest.fixture
def engine(monkeypatch):
    """`with engine(model, ...) as llm`. `options` are narrowcast's, and other arguments are vLLM's."""
    from vllm import LLM
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    # vLLM would import itself again, in a process of its own, to look at each architecture.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())

    @contextlib.contextmanager
    def start(model, options=None, **arguments):
        defaults = {
            "quantization": "narrowcast",
            "additional_config": {"narrowcast": options or {}},
            "dtype": "float32",
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": 64,
            "max_num_batched_tokens": 128,
            "max_num_seqs": 4,
            "max_logprobs": 64,
            "kv_cache_memory_bytes": 2**26,
            "gpu_memory_utilization": 0.05,
        }
        try:
            llm = LLM(str(model), **defaults | arguments)
            try:
                yield llm
            finally:
                llm.llm_engine.engine_core.shutdown()
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()
            torch.compiler.reset()
            gc.collect()

    return start
