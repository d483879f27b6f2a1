"""Which of a checkpoint's activation recipes a model runs."""

import logging
import warnings

import torch

from narrowcast.checkpoints.contents import Recipe
from narrowcast.errors import ArgumentError, UnsupportedError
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


def joined_recipe(key: str, by_expert: list[list[Recipe | None]]) -> Recipe | None:
    """One recipe, with a scale for each expert, from those of every expert's gate and up."""
    recipes = [recipe for parts in by_expert for recipe in parts]
    if len({recipe and (recipe.format, recipe.scale is None) for recipe in recipes}) > 1:
        raise UnsupportedError(f"the experts of {key} quantize their inputs in different ways; use activations=None")
    if recipes[0] is None or recipes[0].scale is None:
        return recipes[0]
    scales = torch.stack([each.scale for each in recipes if each and each.scale is not None]).view(len(by_expert), -1)
    if (scales != scales[:, :1]).any():
        warnings.warn(f"gate and up of {key} share an input but not its scale; the larger is used", stacklevel=2)
    return recipes[0]._replace(scale=scales.amax(1))
