"""A checkpoint's tokenizer, and the tokens of a prompt."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from narrowcast import extras
from narrowcast.checkpoints.dialects import read_config
from narrowcast.errors import ArgumentError, CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
_TEXTS = ("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "tekken.json", "chat_template.*")


def vocabulary_files(folder: Path) -> list[Path]:
    return [path for pattern in _VOCABULARIES for path in folder.glob(pattern)]


def load_tokenizer(folder: Path) -> Any:
    transformers = extras.require("transformers", "transformers")
    if not vocabulary_files(folder):
        raise CheckpointError(f"{folder} has no tokenizer (tokenizer.json or the like)")
    config, _ = read_config(folder)
    try:
        is_known = config.get("model_type") in transformers.CONFIG_MAPPING
        described = (transformers.AutoConfig.for_model if is_known else transformers.PreTrainedConfig)(**config)
        described.name_or_path = str(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=described, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        _name_unreadable_file(folder)
        raise CheckpointError(f"the tokenizer in {folder} does not load: {error}") from error
    if isinstance(tokenizer.chat_template, str):  # a byte-order mark would start every prompt
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def _name_unreadable_file(folder: Path) -> None:
    """transformers' own errors do not say which file they are about."""
    for path in (path for pattern in _TEXTS for path in folder.glob(pattern)):
        try:
            text = path.read_text("utf-8")
            if path.suffix == ".json":
                json.loads(text)
        except ValueError as error:
            kind = "UTF-8 JSON without a byte-order mark" if path.suffix == ".json" else "UTF-8"
            raise CheckpointError(f"{path} is not {kind}; save it as that ({error})") from error


def encode_prompt(tokenizer: "PreTrainedTokenizerBase", prompt: str) -> Tensor:
    """[1, n], through the chat template if there is one."""
    if tokenizer.chat_template:
        return encode_chat(tokenizer, [{"role": "user", "content": prompt}])
    return _encode(tokenizer, prompt, add_special_tokens=True)


def encode_chat(tokenizer: "PreTrainedTokenizerBase", messages: list[dict[str, str]]) -> Tensor:
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and can raise anything
        raise CheckpointError(f"the model's chat template fails: {error}") from error
    return _encode(tokenizer, str(text), add_special_tokens=False)


def _encode(tokenizer: "PreTrainedTokenizerBase", text: str, add_special_tokens: bool) -> Tensor:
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
