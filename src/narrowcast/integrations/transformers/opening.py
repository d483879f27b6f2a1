"""The transformers side of narrowcast.load."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.files import CONFIG, GENERATION_CONFIG, read_json
from narrowcast.errors import ArgumentError, CheckpointError
from narrowcast.integrations.config import LoadConfig
from narrowcast.integrations.skeleton import architecture, meta_model
from narrowcast.integrations.transformers.hf_quantizer import introduce


def open_model(
    folder: Path, name: str, contents: Contents, request: LoadConfig, options: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, object]]:
    """transformers gets the tensors that we have read and checked, and reads no file itself."""
    introduce()
    meta_model(folder, contents)  # refuses a config that from_pretrained would take too long to build
    config, model_class = architecture(folder / CONFIG, contents.config)
    config = copy.deepcopy(options.pop("config", config))
    if not isinstance(config, PreTrainedConfig):
        raise ArgumentError(f"config must be one of transformers' config objects, not {type(config).__name__}")
    for setting in [each for each in options if each != "dtype" and hasattr(config, each)]:
        setattr(config, setting, options.pop(setting))
    for about_files in ("variant", "use_safetensors", "weights_only"):
        options.pop(about_files, None)
    defaults = {
        "generation_config": _generation_config(folder / GENERATION_CONFIG),
        "use_kernels": False,  # they would be downloaded
    }
    plain = contents.tensors.keys() - contents.packed.keys()
    from_pretrained: Callable[..., Any] = model_class.from_pretrained  # its annotation leaves the report out
    model, report = from_pretrained(
        None,
        config=config,
        state_dict={each: contents.tensors[each] for each in plain},
        quantization_config=request,
        output_loading_info=True,
        **defaults | options,
    )
    if report["missing_keys"]:
        raise CheckpointError(f"{folder} lacks {min(report['missing_keys'])}")
    model.name_or_path = model.config.name_or_path = name
    vars(model.config).pop("quantization_config", None)
    return model, report


def _generation_config(path: Path) -> GenerationConfig | None:
    if not path.exists():
        return None
    settings = read_json(path)
    try:
        return GenerationConfig.from_dict(settings)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is not a valid generation config: {error}") from error
