"""Marks a model that `quantize_model` has not seen whole, while `save_pretrained` runs.

Its layers were made by hand, unpickled, or quantised as a part of it. A layer does not know what
contains it, so the model is found on the stack.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...quantization import state
from .marks import is_of_diffusers, is_of_transformers, mark_configs
from .saved_names import SavedNames


def _mark_model_being_saved() -> None:
    arguments = _save_pretrained_arguments()
    model: Any = arguments.get("self")
    if not _saves_config(model):
        return
    mark = getattr(model.config, "quantization_config", None)
    if isinstance(mark, dict) and mark.get("quantized_by") == "normkern":
        return
    mark_configs(model.modules())
    if is_of_transformers(model) and not SavedNames(model, (), True).is_original:
        model._weight_conversions = []  # They would part codes from their scales.
    if arguments["is_main_process"]:  # It has already written the config without the mark.
        save = model.save_config if is_of_diffusers(model) else model.config.save_pretrained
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
    return is_of_diffusers(model) or (is_of_transformers(model) and not has_adapter)


state.before_saving.append(_mark_model_being_saved)
