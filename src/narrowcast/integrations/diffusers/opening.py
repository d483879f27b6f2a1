"""The diffusers side of narrowcast.load."""

from pathlib import Path
from typing import Any

from narrowcast.integrations.config import Request
from narrowcast.integrations.skeleton import meta_model


def open_model(folder: Path, name: str, request: Request, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    model_class: Any = type(meta_model(folder, request.contents))
    options |= {"torch_dtype": options.pop("dtype"), "use_safetensors": True}
    model, report = model_class.from_pretrained(
        folder, quantization_config=request, output_loading_info=True, **options
    )
    model.register_to_config(_name_or_path=name)
    return model, report
