"""The README.md of a converted model, as the Hugging Face hub reads it."""

import collections
import importlib.util
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from narrowcast import extras
from narrowcast.checkpoints import files
from narrowcast.checkpoints.writing import Encoder, in_words
from narrowcast.formats.catalog import FORMATS
from narrowcast.printable import warn

_NAME = "README.md"
_TAG = "narrowcast"
_BASE_CARD = "\n## The base model's card\n\n"
_RECIPE = "\n## Recipe\n\n"
_OTHER_RUNTIMES = ("onnx", "transformers.js", "gguf", "openvino", "coreml", "tflite", "tf", "jax")  # left behind
_OF_THE_BASE_ALONE = ("model-index", "base_model", "base_model_relation", "new_version")


class Provenance(NamedTuple):
    source: str | os.PathLike[str]  # a hub id or a path
    recipe: str | None  # how the weights were rounded; None if only the dialect changed


def recipe(method: str, options: Mapping[str, object]) -> str:
    """`options` are those of `narrowcast convert`; the ones in use are spelled as on its command line."""
    words = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            value = [f"{layer}={format or 'none'}" for layer, format in value.items()]
        for each in value if isinstance(value, list | tuple) else [] if value is None else [value]:
            flag = name.replace("_", "-")
            words += [f"--{'' if each else 'no-'}{flag}"] if isinstance(each, bool) else [f"--{flag}", str(each)]
    return f"{method}: `narrowcast convert {shlex.join(words)}`."


def write(folder: Path, provenance: Provenance, encoders: Sequence[Encoder], vllm_opens: bool) -> None:
    """`folder` has the source's side files. Its card's licence and text stay, and its scores leave the metadata."""
    earlier = next((path for path in folder.iterdir() if path.name.lower() == _NAME.lower()), None)
    if importlib.util.find_spec("huggingface_hub") is None:
        warn(f"writing a model card needs huggingface_hub{f', so {_NAME} still describes the source' * bool(earlier)}")
        return
    hub = extras.require("huggingface_hub", "transformers")
    text, data = earlier.read_text("utf-8-sig", "replace") if earlier else "", {}
    if "\ufffd" in text:
        warn(f"the source's {_NAME} is not all UTF-8, so characters of it are lost in the new one")
    if text.lstrip().startswith("---"):
        try:
            card = hub.ModelCard(text, ignore_metadata_errors=True)
            text, data = card.text, card.data.to_dict()
        except Exception as error:  # of whatever YAML parser it uses
            warn(f"the header of the source's {_NAME}, with any licence, stays mere text in the new one: {error}")
    tags = [tag for tag in data.get("tags") or () if isinstance(tag, str) and tag.lower() not in _OTHER_RUNTIMES]
    base = _hub_id(provenance.source)
    name, how = base or Path(provenance.source).resolve().name, provenance.recipe
    if _TAG in tags and _RECIPE in text:  # one of ours, whose dialect changes
        ours, _, text = text.partition(_BASE_CARD)
        base, how = base or data.get("base_model"), how or ours.partition(_RECIPE)[2].partition("\n\n")[0]
        name, tags = base or name, tags[: tags.index(_TAG)]

    dialect = encoders[0].dialect.name
    counts = collections.Counter(scheme for encoder in encoders for scheme in encoder.schemes.values())
    formats = [scheme.weights for scheme, _ in counts.most_common()]
    own_tags = [_TAG, dialect, *("fp8" if FORMATS[each].scale_type == "float32" else each for each in formats)]
    data = {key: value for key, value in data.items() if key not in _OF_THE_BASE_ALONE}
    data["tags"] = list(dict.fromkeys([*tags, *own_tags]))
    data |= {"base_model": base, "base_model_relation": "quantized"} if base else {}
    name = re.sub(r"[^\w./+ -]", "_", str(name))
    lines = [
        f"# {name.rpartition('/')[2]} in {' and '.join(dict.fromkeys(formats))}\n",
        f"This is {f'[{name}](https://huggingface.co/{name})' if base else f'`{name}`'}, quantized by narrowcast and "
        f"stored in the {dialect} dialect.\n",
        *(f"- {count} layers in {in_words(scheme)}" for scheme, count in counts.most_common()),
        *["- Scales for an FP8 key-value cache"] * any(encoder.kv_scales for encoder in encoders),
        f"{_RECIPE}{how or 'The codes and scales are those of the source; only their dialect has changed.'}",
        f"\n## Running it\n\n{_usage(folder, encoders[0].misread, vllm_opens)}",
    ]
    body = "\n".join(lines) + (f"{_BASE_CARD}{text.strip()}\n" if text.strip() else "")
    path = earlier.rename(folder / _NAME) if earlier else folder / _NAME
    path.write_text(f"---\n{hub.ModelCardData(**data).to_yaml()}\n---\n\n{body}", "utf-8", newline="\n")


def _hub_id(source: str | os.PathLike[str]) -> str | None:
    """Also of a folder in the hub's cache, whose own name is a commit's hash."""
    if cached := re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/", Path(source).absolute().as_posix()):
        return f"{cached[1]}/{cached[2]}"
    return str(source) if files.is_hub_id(source) else None


def _usage(folder: Path, misread: str | None, vllm_opens: bool) -> str:
    config = files.read_json(folder / files.CONFIG) if (folder / files.CONFIG).exists() else {}
    if (folder / files.PIPELINE).exists():
        code = "from diffusers import DiffusionPipeline\n\n"
        code += 'nc.register()\npipe = DiffusionPipeline.from_pretrained("MODEL")'
    elif "model_type" in config or "_class_name" in config:
        code = '\nmodel = nc.load("MODEL")'
    else:
        code = '\ntensors = nc.load_tensors("MODEL")'
    usage = f"`MODEL` is this folder, or its id on the hub.\n\n```python\nimport narrowcast as nc\n{code}\n```\n"
    if any(str(each).endswith(("ForCausalLM", "LMHeadModel")) for each in config.get("architectures") or ()):
        commands = ["narrowcast chat MODEL", "narrowcast serve MODEL", *["vllm serve MODEL"] * vllm_opens]
        usage += "\n```sh\n" + "\n".join(commands) + "\n```\n"
    if misread:
        usage += f"\ntransformers would misread {misread}, so it refuses this model until `nc.register()`.\n"
    return usage
