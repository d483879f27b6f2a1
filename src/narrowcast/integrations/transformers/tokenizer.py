"""A checkpoint's tokenizer."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from narrowcast import extras
from narrowcast.checkpoints.files import read_json
from narrowcast.errors import CheckpointError

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
)


def load_tokenizer(folder: Path) -> Any:
    transformers = extras.require("transformers", "transformers")
    vocabularies = [path for pattern in _VOCABULARIES for path in folder.glob(pattern)]
    if not vocabularies:
        raise CheckpointError(f"{folder} has no tokenizer (tokenizer.json or the like)")
    # transformers stumbles on a byte-order mark, so it reads clean copies.
    with tempfile.TemporaryDirectory() as clean:
        for path in vocabularies + [path for pattern in _SETTINGS for path in folder.glob(pattern)]:
            copy = Path(clean, path.name)
            if path.suffix == ".json":
                copy.write_text(json.dumps(read_json(path)))
            elif path.suffix in (".txt", ".jinja"):
                copy.write_text(path.read_text("utf-8-sig"), "utf-8", newline="\n")
            else:
                shutil.copyfile(path, copy)
        try:
            return transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise CheckpointError(f"the tokenizer in {folder} does not load: {error}") from error
