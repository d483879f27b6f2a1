"""llama.cpp as a peer on a CPU, if `llama-cpp-python` and `gguf` are installed. pip builds the first for this machine.

It rounds activations to 8 bits, and its head here is Q8_0.
"""

import contextlib
import importlib
import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

PEERS = {"llama.cpp NVFP4": "NVFP4", "llama.cpp MXFP4": "MXFP4"}
# By type: how many bytes of scale begin a block, and a value for them that keeps activations of ordinary size.
_SCALES = {"NVFP4": [8] * 4, "MXFP4": [120], "Q8_0": [0, 8]}


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("llama_cpp", "gguf"))


@contextlib.contextmanager
def step_timer(shape: Mapping[str, Any], type_name: str, context: int, steps: int) -> Iterator[Callable[[], float]]:
    """Yields a function that gives the milliseconds of one token, on as many threads as torch has."""
    llama = importlib.import_module("llama_cpp")
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        _write_model(path := Path(folder, "model.gguf"), shape, type_name)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        stack.callback(llama.llama_model_free, model)
        settings = llama.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        state = llama.llama_init_from_model(model, settings)
        stack.callback(llama.llama_free, state)
        tokens = (llama.llama_token * context)(*range(context))

        def decode(count: int) -> None:
            if status := llama.llama_decode(state, llama.llama_batch_get_one(tokens, count)):
                raise RuntimeError(f"llama_decode returned {status}")

        def milliseconds() -> float:
            llama.llama_memory_clear(llama.llama_get_memory(state), True)
            decode(context)
            started = time.perf_counter()
            for _ in range(steps):
                decode(1)
            return 1e3 * (time.perf_counter() - started) / steps

        yield milliseconds


def _write_model(path: Path, shape: Mapping[str, Any], type_name: str) -> None:
    gguf, random = importlib.import_module("gguf"), np.random.default_rng(0)
    hidden, wide, layers = shape["hidden_size"], shape["intermediate_size"], shape["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "llama")
    metadata = {
        "context_length": 4096,
        "embedding_length": hidden,
        "feed_forward_length": wide,
        "block_count": layers,
        "head_count": shape["num_attention_heads"],
        "head_count_kv": shape["num_key_value_heads"],
        "layer_norm_rms_eps": 1e-5,
        "vocab_size": shape["vocab_size"],
        "tokenizer_model": "none",
    }
    for key, value in metadata.items():
        getattr(writer, f"add_{key}")(value)

    def add_matrix(name: str, rows: int, cols: int, type_name: str) -> None:
        kind, scale = gguf.GGMLQuantizationType[type_name], _SCALES[type_name]
        values, nbytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(1, 128 if type_name == "Q8_0" else 256, (rows, cols // values, nbytes), np.uint8)
        blocks[..., : len(scale)] = scale
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    kv = shape["num_key_value_heads"] * shape["head_dim"]
    rows = {"attn_q": hidden, "attn_k": kv, "attn_v": kv, "attn_output": hidden, "ffn_gate": wide, "ffn_up": wide}
    add_matrix("token_embd", shape["vocab_size"], hidden, "Q8_0")  # and the head, which is tied to it
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    for layer in range(layers):
        for name, count in rows.items():
            add_matrix(f"blk.{layer}.{name}", count, hidden, type_name)
        add_matrix(f"blk.{layer}.ffn_down", hidden, wide, type_name)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
