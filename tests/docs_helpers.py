"""The examples in the docs, and a folder in which they run as they stand."""

import json
import re
import shlex
from pathlib import Path

from generation_helpers import save_byte_model
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL, IMAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "black-forest-labs/FLUX.1-schnell"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples_of(page):
    """Each one's language and code."""
    return [(language, code) for language, code in BLOCK.findall(text_of(page)) if language != "text"]


def commands_of(script):
    return [words for line in script.replace("\\\n", "").splitlines() if (words := shlex.split(line, comments=True))]


def furnish_current_folder(page):
    """With the files that it names. A folder wins over a hub id, so its models are tiny random ones."""
    if IMAGE_MODEL in text_of(page):
        from diffusers import FluxTransformer2DModel

        sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 32}
        tiny = FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(8, 12, 12), **sizes)
        tiny.save_pretrained(Path(IMAGE_MODEL, "transformer"))
    folder = save_byte_model(Path(MODEL))
    for name, changes in {
        "config.json": {"max_position_embeddings": 1024},
        "tokenizer_config.json": {"eos_token": "~"},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    for name in ("calibration.txt", "test.txt"):
        Path(name).write_text(" ".join(f"{name} {number**3}" for number in range(60)))
    chats = [[{"role": "user", "content": str(at)}, {"role": "assistant", "content": "Osk"}] for at in range(48)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
