"""Turns the arguments of `quantize_model` and `from_pretrained` into a recipe for each module."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from .._dispatch.checks import FLOATS
from .._probe.experts import KnownExperts
from ..formats import Format
from ..patching.modules import skipped_names
from ..quantization import trial
from ..quantization.experts import QuantizedExperts
from ..quantization.linear import QuantizedLinear
from ..quantization.recipes import Recipe, recipe_for
from .selection import LayerChoice, obstacle, output_heads, select


class Choice(NamedTuple):
    """`recipe` is that of the blocks. `recipes` is by Linear layer, and `mixtures` by experts."""

    recipe: Recipe | None
    selection: LayerChoice
    recipes: dict[Any, Recipe]
    mixtures: dict[Any, tuple[KnownExperts, Recipe]]


def choose(
    modules: dict[str, nn.Module],
    format: Format | None,
    skip: Iterable[str],
    weight_only: bool | None,
    head: Format | None,
) -> Choice:
    """Without a `format`, the blocks are left as they are."""
    skipped, heads = skipped_names(modules, skip), output_heads(modules)
    choice = Choice(None, LayerChoice({}, {}, {}), {}, {})
    if format is not None:
        blocks = (each for name, each in modules.items() if name not in heads)
        recipe = _recipe(blocks, format, weight_only, "format")
        selection, of_experts = select(modules, recipe, skipped), recipe_for(format, True)
        recipes = {layer: recipe for name, layer in selection.chosen.items() if name not in heads}
        mixtures = {
            modules[n]: (known, of_experts) for n, known in selection.experts.items() if known
        }
        choice = Choice(recipe, selection, recipes, mixtures)
    if head is not None:
        for name, layer in _checked_heads(heads, skipped).items():
            choice.recipes[layer] = _recipe_of_head(layer, head, weight_only)
            choice.selection.chosen[name] = layer
            choice.selection.left.pop(name, None)
    return choice


def _recipe(
    modules: Iterable[nn.Module], format: Format, weight_only: bool | None, argument: str
) -> Recipe:
    """Without `weight_only`, the choice of an earlier call stands."""
    name, modules = recipe_for(format, weight_only, argument).name, list(modules)
    for layer in (
        each for each in modules if isinstance(each, (QuantizedLinear, QuantizedExperts))
    ):
        if layer.recipe.name != name:
            raise ValueError(
                f"{'model' if argument == 'format' else argument} is already in "
                f"{layer.recipe.name}. Load its 16-bit weights again to quantise it to {name}."
            )
        if weight_only is None and isinstance(layer, QuantizedLinear):
            weight_only = layer.weight_only
    weights = (each.weight for each in modules if isinstance(each, QuantizedLinear))
    others = (weight for each in modules for weight in each.parameters(recurse=False))
    places = {(each.device, each.dtype) for each in (*weights, *others) if each.dtype in FLOATS}
    return trial.choose(format, weight_only, places, argument)


def _checked_heads(heads: dict[str, nn.Linear], skipped: set[str]) -> dict[str, nn.Linear]:
    heads = {name: layer for name, layer in heads.items() if name not in skipped}
    if not heads:
        raise ValueError("head is given, but the model has no output head that skip leaves")
    for name, layer in heads.items():
        if not isinstance(layer, QuantizedLinear) and (reason := obstacle(name, layer)):
            raise ValueError(f"head is given, but {name} cannot be quantised: {reason}")
    return heads


def _recipe_of_head(layer: nn.Linear, format: Format, weight_only: bool | None) -> Recipe:
    recipe, sizes = _recipe([layer], format, weight_only, "head"), layer.weight.shape[::-1]
    if weight_only is None and recipe.misfit(*sizes):  # A vocabulary may have any size.
        recipe = recipe_for(format, weight_only=True)
    if misfit := recipe.misfit(*sizes):
        raise ValueError(f"head cannot hold {layer}: {misfit}")
    return recipe
