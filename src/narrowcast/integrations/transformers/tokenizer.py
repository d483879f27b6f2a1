"""A checkpoint's tokenizer, and the tokens of a prompt."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from narrowcast import extras
from narrowcast.checkpoints.files import read_json
from narrowcast.errors import ArgumentError, CheckpointError

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
)


def vocabulary_files(folder: Path) -> list[Path]:
    return [path for pattern in _VOCABULARIES for path in folder.glob(pattern)]


def load_tokenizer(folder: Path) -> Any:
    transformers = extras.require("transformers", "transformers")
    vocabularies = vocabulary_files(folder)
    if not vocabularies:
        raise CheckpointError(f"{folder} has no tokenizer (tokenizer.json or the like)")
    # transformers stumbles on a byte-order mark, so it reads clean copies.
    with tempfile.TemporaryDirectory() as clean:
        for path in vocabularies + [path for pattern in _SETTINGS for path in folder.glob(pattern)]:
            copy = Path(clean, path.name)
            if path.suffix == ".json":
                copy.write_text(json.dumps(read_json(path)))
            elif path.suffix in (".txt", ".jinja"):
                copy.write_text(_text_of(path), "utf-8", newline="\n")
            else:
                shutil.copyfile(path, copy)
        try:
            return transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise CheckpointError(f"the tokenizer in {folder} does not load: {error}") from error


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8; save it as that ({error})") from error


def encode_prompt(tokenizer: Any, prompt: str) -> Tensor:
    """[1, n], through the chat template if there is one."""
    if tokenizer.chat_template:
        return encode_chat(tokenizer, [{"role": "user", "content": prompt}])
    return _encode(tokenizer, prompt, add_special_tokens=True)


def encode_chat(tokenizer: Any, messages: list[dict[str, str]]) -> Tensor:
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and can raise anything
        raise CheckpointError(f"the model's chat template fails: {error}") from error
    return _encode(tokenizer, text, add_special_tokens=False)


def _encode(tokenizer: Any, text: str, add_special_tokens: bool) -> Tensor:
    check_text(text)
    ids: Tensor = tokenizer(text, add_special_tokens=add_special_tokens, return_tensors="pt")["input_ids"]
    if not ids.numel():
        raise ArgumentError("the prompt comes to no tokens")
    return ids


def check_text(text: str) -> None:
    """Python keeps the bytes of an argument that it cannot decode as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end]
        raise ArgumentError(f"the prompt is not valid UTF-8, at the end of {near!a}") from error
