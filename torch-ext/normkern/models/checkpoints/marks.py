"""Marks a model's config as quantised, so that neither library loads a state dict beside it.

They would take the codes for weights, and drop their scales. A diffusers model is saved with this
mark. So is a transformers model whose state dict is not converted.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from ...quantization.experts import QuantizedExperts
from ...quantization.linear import QuantizedLinear
from ...quantization.recipes import Recipe

_ADVICE = "Load these weights with normkern.from_pretrained."


def mark_configs(modules: Iterable[nn.Module]) -> None:
    """Marks the config of each of `modules` that contains a quantised layer."""
    marks = {
        module: _mark_for(module) if _configs(module) or is_of_diffusers(module) else None
        for module in modules
    }
    if not any(marks.values()):
        return
    _unshare_configs(marks)
    quantized = {id(config) for each in marks if marks[each] for config in _configs(each).values()}
    unquantized = {id(config) for each in marks for config in _configs(each).values()} - quantized
    marked: set[int] = set()
    for module, mark in marks.items():
        if mark:
            # Inner modules may hold the config of the model around them, and come after it.
            for config in _configs(module).values():
                if id(config) not in marked:
                    marked.add(id(config))
                    _mark_with_parts(config, mark, unquantized)
            if is_of_diffusers(module):
                module.register_to_config(quantization_config=mark)  # type: ignore[operator]


def quantized_modules(model: nn.Module) -> dict[str, Any]:
    """Under each of their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {n: x for n, x in modules if isinstance(x, (QuantizedLinear, QuantizedExperts))}


def is_of_transformers(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix") and bool(_configs(module))


def _mark_for(module: nn.Module) -> dict[str, Any] | None:
    """It has the settings of most Linear layers, and under "others" those of the rest."""
    modules = quantized_modules(module)
    if not modules:
        return None
    layers = {n: x for n, x in modules.items() if isinstance(x, QuantizedLinear)} or modules
    ((usual, _),) = Counter(each.recipe for each in layers.values()).most_common(1)
    others = {name: _settings(x.recipe) for name, x in layers.items() if x.recipe != usual}
    # Both libraries raise if there is no `quant_method`. Given one that it does not know,
    # transformers only logs a warning, and loads the codes as weights.
    mark = {"quantized_by": "normkern", **_settings(usual), "note": _ADVICE}
    return {**mark, "others": others} if others else mark


def _settings(recipe: Recipe) -> dict[str, Any]:
    return {"format": recipe.name, "weight_only": recipe.weight_only}


def _mark_with_parts(config: Any, mark: dict[str, Any], unquantized: set[int]) -> None:
    """A part, such as CLIP's text encoder, can be loaded alone, and then sees only its config."""
    config.quantization_config = dict(mark)
    for part in (getattr(config, name, None) for name in config.sub_configs):
        # One without a model type, as DBRX has, is no model's, and may refuse a new key.
        if _is_config(part) and getattr(part, "model_type", None) and id(part) not in unquantized:
            _mark_with_parts(part, mark, unquantized)


def _unshare_configs(modules: Iterable[nn.Module]) -> None:
    """Other models may have the same configs. One memo keeps those of `modules` linked."""
    held = {module: _configs(module) for module in modules}
    memo: dict[int, Any] = {}
    for module, configs in held.items():
        vars(module).update(copy.deepcopy(configs, memo))


def _configs(module: nn.Module) -> dict[str, Any]:
    """Its transformers configs, by attribute."""
    return {name: value for name, value in vars(module).items() if _is_config(value)}


def _is_config(value: object) -> bool:
    return hasattr(type(value), "sub_configs")


def is_of_diffusers(module: nn.Module) -> bool:
    return hasattr(type(module), "register_to_config")
