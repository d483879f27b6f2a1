"""Which of a checkpoint's activation recipes a model runs."""

import logging

import torch

from narrowcast.checkpoints.contents import Recipe
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import get_format
from narrowcast.ops.supports import supports

RECIPE_MODES = (None, "checkpoint", "auto")

logger = logging.getLogger("narrowcast")


class RecipeChooser:
    """Applies `load`'s `activations`, and logs each choice once. A format is for all layers, with dynamic scales."""

    def __init__(self, activations: str | None, may_be_format: bool = False) -> None:
        if activations not in RECIPE_MODES and not may_be_format:
            raise ArgumentError(f"activations must be None, 'checkpoint' or 'auto', not {activations!r}")
        self._own_format = None if activations in RECIPE_MODES else get_format(str(activations)).name
        self._mode, self.wants_recipes = activations, activations in ("checkpoint", "auto")
        self._is_native: dict[tuple[str, str, str, torch.device], bool] = {}

    def running(
        self, recipe: Recipe | None, op: str, w_format: str, device: torch.device
    ) -> tuple[str | None, torch.Tensor | None]:
        if recipe is None or not self.wants_recipes:
            return self._own_format, None
        key = (op, recipe.format, w_format, device)
        if self._mode == "auto" and key not in self._is_native:
            self._is_native[key] = is_native = supports(*key[:3], target=device).level == "native"
            choice = "is native: activations are quantized" if is_native else "is not native: running weights only"
            logger.info("%s of %s x %s on %s %s", *key, choice)
        return (recipe.format, recipe.scale) if self._mode == "checkpoint" or self._is_native[key] else (None, None)
