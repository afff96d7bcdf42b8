"""Saves a model that `quantize_model` has not seen whole, within a library's `save_pretrained`.

Its layers were made by hand, unpickled, or quantised as a part of it. A layer does not know what
contains it, so when one is asked for its entries, the model is found on the stack.

PyTorch's private names: the table of a module's state dict hooks.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ...quantization import state
from . import saving
from .marks import is_of_diffusers, is_of_transformers, mark_configs


def _join_in() -> None:
    arguments = next(_running("save_pretrained", "transformers", "diffusers"), {})
    model: Any = arguments.get("self")
    if not _saves_config(model):
        _mark_model_that_gives_its_state()
    elif __name__ in model._state_dict_hooks:
        return
    elif is_of_transformers(model) and saving.can_convert(model):
        # The library is in the midst of the model's `state_dict`, which runs its hooks last.
        model._state_dict_hooks[__name__] = _convert
    elif not _is_marked(model):
        mark_configs(model.modules())
        _save_config(model, arguments)


def _mark_model_that_gives_its_state() -> None:
    """That may be given to `save_pretrained`, which then asks no layer for anything."""
    callers = (arguments.get("self") for arguments in _running("state_dict", "torch"))
    models = [each for each in callers if isinstance(each, nn.Module) and is_of_transformers(each)]
    if models and getattr(models[-1].config, "quantization_config", None) is None:
        mark_configs(models[-1].modules())


def _convert(model: Any, entries: dict[str, Any], *_: Any) -> dict[str, Any] | None:
    hooks = model._state_dict_hooks  # PyTorch is looping over it, so it has to be replaced.
    model._state_dict_hooks = OrderedDict(each for each in hooks.items() if each[0] != __name__)
    arguments = next(_running("save_pretrained", "transformers"), None)
    if arguments is None or arguments["self"] is not model:
        return None  # An interrupted call has left the hook behind.
    tensors, config = saving.convert(model, dict(entries), arguments["save_original_format"])
    # The tensors have their final names, and transformers would rename them once more.
    vars(model)[saving.SET_ASIDE] = getattr(model, "_weight_conversions", None)
    model._weight_conversions = []
    mark_configs(model.modules())
    with saving.described_by(model, config):
        _save_config(model, arguments)
    return tensors


def _save_config(model: Any, arguments: Mapping[str, Any]) -> None:
    """The library has written it already, as that of a 16-bit model."""
    if arguments["is_main_process"]:
        save = model.save_config if is_of_diffusers(model) else model.config.save_pretrained
        save(arguments["save_directory"])


def _running(function: str, *libraries: str) -> Iterator[Mapping[str, Any]]:
    """The arguments of each call of a function of that name, from the innermost."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:  # Its own frame would be a cycle.
        library = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name == function and library in libraries:
            yield frame.f_locals


def _saves_config(model: object) -> bool:
    if not isinstance(model, nn.Module):
        return False
    # Of a model with an adapter, transformers saves only the adapter.
    has_adapter = getattr(model, "_hf_peft_config_loaded", False)
    return is_of_diffusers(model) or (is_of_transformers(model) and not has_adapter)


def _is_marked(model: Any) -> bool:
    mark = getattr(model.config, "quantization_config", None)
    return isinstance(mark, dict) and mark.get("quantized_by") == "normkern"


state.before_saving.append(_join_in)
