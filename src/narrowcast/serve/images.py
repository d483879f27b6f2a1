"""Images from data URLs, and the inputs that a vision model's processor makes of them."""

import base64
import io
import re
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from transformers import AutoProcessor

from narrowcast.serve.errors import RequestError
from narrowcast.serve.template import Template

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_IMAGES, MOST_PIXELS = 16, 1 << 26  # in one request
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_LOW_DETAIL = (512, 512)


class ImageUrl(NamedTuple):
    url: str
    is_low_detail: bool = False


class Vision:
    def __init__(self, folder: Path, template: str | None) -> None:
        """`template` serves if the processor has none."""
        self._processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(self._processor, "image_processor"):
            raise ValueError("it has no image processor")
        self.template = Template(self._processor.tokenizer, self._processor.chat_template or template)
        self._processor.tokenizer, self._lock = self.template.tokenizer, threading.Lock()

    def encode(self, text: str, urls: list[ImageUrl]) -> tuple[list[int], dict[str, Tensor]]:
        """The prompt's tokens, and the model's other inputs."""
        with self._lock:  # a small file may take a gigabyte until it has been scaled down
            return self._encode(text, _decoded(urls))

    def _encode(self, text: str, images: list["Image"]) -> tuple[list[int], dict[str, Tensor]]:
        first = self.template.tokenizer.bos_token
        try:
            options = {"add_special_tokens": False} if first and text.startswith(first) else {}
            inputs = dict(self._processor(text=[text], images=[images], return_tensors="pt", **options))
        except Exception as error:  # each processor has its own ways to refuse a size or a count
            raise RequestError(f"the model cannot take these images: {error}", "messages", "invalid_image") from error
        ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        is_kept = self.template.control.kept(ids[0].tolist())
        inputs |= {name: each[:, is_kept] for name, each in inputs.items() if name.endswith("token_type_ids")}
        return ids[0, is_kept].tolist(), inputs


def _decoded(urls: list[ImageUrl]) -> list["Image"]:
    """Sizes are checked from the headers, before any image is decoded."""
    from PIL import Image, ImageOps

    if len(urls) > MOST_IMAGES:
        raise RequestError(f"a request may have {MOST_IMAGES} images, not {len(urls)}", "messages", "invalid_image")
    too_large = RequestError(f"a request's images may have {MOST_PIXELS} pixels in all", "messages", "image_too_large")
    contents = [_content_of(each.url) for each in urls]
    try:
        files = [Image.open(io.BytesIO(content), formats=_FORMATS) for content in contents]
        if sum(each.width * each.height for each in files) > MOST_PIXELS:
            raise Image.DecompressionBombError
        # What is transparent is often black underneath, like the text on it.
        layers = (ImageOps.exif_transpose(each).convert("RGBA") for each in files)
        images = [Image.alpha_composite(Image.new("RGBA", each.size, "white"), each).convert("RGB") for each in layers]
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        message = f"an image is damaged, or none of {', '.join(_FORMATS)}"
        raise RequestError(message, "messages", "invalid_image") from error
    for image, given in zip(images, urls, strict=True):
        if given.is_low_detail:
            image.thumbnail(_LOW_DETAIL)
    return images


def _content_of(url: str) -> bytes:
    if (header := re.match(r"data:[^,]{0,100};base64,", url, re.I)) is None:
        message = "an image must be a data URL in base64; the server fetches and reads nothing"
        raise RequestError(message, "messages", "invalid_image_url")
    try:
        return base64.b64decode("".join(url[header.end() :].split()), validate=True)
    except ValueError as error:
        raise RequestError(f"an image's base64 is damaged: {error}", "messages", "invalid_base64_image") from error
