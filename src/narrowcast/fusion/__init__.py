"""The torch.compile pass that fuses a cast with the op before it."""

from collections.abc import Mapping
from typing import Any

# Before Inductor's own patterns, which would fold a residual add into a matmul.
_HOOK = "post_grad_custom_pre_pass"


def fusion_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Options for `torch.compile` that fuse SiLU-mul, GELU and norms with the cast after them, and share casts.

    Other Inductor `options` are kept. A pass that they, or Inductor's config, give for the same hook runs first.
    """
    from torch._inductor import config  # seconds to import, so not with the package

    from narrowcast.fusion.rewrite import FusionPass

    options = dict(options or {})
    given = options.get(_HOOK, getattr(config, _HOOK))
    earlier = list(given) if isinstance(given, list | tuple) else [given] if given else []
    return options | {_HOOK: FusionPass(earlier)}
