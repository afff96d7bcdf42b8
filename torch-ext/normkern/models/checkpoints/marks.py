"""Marks a model's config as quantised, so that neither library loads a state dict beside it.

They would take the codes for weights, and drop their scales. A diffusers model is saved with this
mark. So is a transformers model, wherever saving.py has no part in it.
"""

from __future__ import annotations

import copy
import inspect
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ...quantization import state
from ...quantization.experts import QuantizedExperts
from ...quantization.linear import QuantizedLinear
from ...quantization.recipes import Recipe

_ADVICE = "Load these weights with normkern.from_pretrained."


def mark_configs(modules: Iterable[nn.Module]) -> None:
    """Marks the config of each of `modules` that contains a quantised layer."""
    marks = {
        module: _mark_for(module) if _configs(module) or _is_of_diffusers(module) else None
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
            if _is_of_diffusers(module):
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
        if _is_config(part) and id(part) not in unquantized:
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


def _is_of_diffusers(module: nn.Module) -> bool:
    return hasattr(type(module), "register_to_config")


def _mark_model_being_saved() -> None:
    """Marks a model that `quantize_model` has not seen whole, while `save_pretrained` runs.

    Its layers were made by hand, unpickled, or quantised as a part of it. A layer does not know
    what contains it, so the model is found on the stack.
    """
    arguments = _save_pretrained_arguments()
    model: Any = arguments.get("self")
    if not _saves_config(model):
        return
    mark = getattr(model.config, "quantization_config", None)
    if isinstance(mark, dict) and mark.get("quantized_by") == "normkern":
        return
    mark_configs(model.modules())
    if arguments["is_main_process"]:  # It has already written the config without the mark.
        save = model.save_config if _is_of_diffusers(model) else model.config.save_pretrained
        save(arguments["save_directory"])


def _save_pretrained_arguments() -> Mapping[str, Any]:
    """Those of the innermost call of either library's `save_pretrained`, if one is running."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "save_pretrained":
            library = frame.f_globals.get("__name__", "").partition(".")[0]
            if library in ("transformers", "diffusers"):
                return frame.f_locals
        frame = frame.f_back
    return {}


def _saves_config(model: object) -> bool:
    if not isinstance(model, nn.Module):
        return False
    # Of a model with an adapter, transformers saves only the adapter.
    has_adapter = getattr(model, "_hf_peft_config_loaded", False)
    return _is_of_diffusers(model) or (bool(_configs(model)) and not has_adapter)


state.before_saving.append(_mark_model_being_saved)
