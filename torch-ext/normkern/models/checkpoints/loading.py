"""Loads a model of transformers or diffusers straight into quantised layers."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable
from typing import Any

import torch

from ...formats import FP8, Format
from ...patching.modules import named_modules
from ...quantization.recipes import recipe_for
from ..choice import choose
from ..quantize import finish
from . import with_diffusers, with_transformers
from .filling import Filler

_LOADERS = {"transformers": with_transformers.load, "diffusers": with_diffusers.load}
_SPREADS = ("auto", "balanced", "balanced_low_0", "sequential")
# The libraries' options for weights of another kind, or from another place.
_REFUSED = (
    *("quantization_config", "gguf_file", "state_dict", "use_flashpack"),
    *("tp_plan", "distributed_config", "parallel_config"),
)


def from_pretrained(
    cls: type,
    name: str | os.PathLike[str],
    format: Format | None = None,
    *,
    skip: Iterable[str] = (),
    weight_only: bool | None = None,
    head: Format | None = None,
    device: torch.device | str | int | None = None,
    **kwargs: Any,
) -> Any:
    """`cls.from_pretrained(name, **kwargs)`, quantised and patched, without its 16-bit weights.

    `cls` is a model class of transformers or diffusers, and `name` a Hub id or a folder. A
    quantised checkpoint keeps its codes and scales. What it has in 16 bits is quantised as it
    arrives, if `format` or `head` is given, as `quantize_model` would. `weight_only` overrules the
    checkpoint's own choice. `device` defaults to the current GPU, if there is one.
    """
    library = _library_of(cls)
    recipe_for(FP8() if format is None else format, weight_only)  # Raises before any download.
    if head is not None:
        recipe_for(head, weight_only, "head")
    for option in _REFUSED:
        if kwargs.pop(option, None):
            raise ValueError(f"{option} cannot be given to normkern's from_pretrained")
    if kwargs.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors cannot be False, as normkern reads no other files")
    place = _device(device, kwargs.pop("device_map", None))
    wants_info = kwargs.pop("output_loading_info", False)

    with torch.inference_mode(False), torch.no_grad():
        withheld, info = _LOADERS[library](cls, name, place, kwargs)
        withheld.put_back()
        model, modules = withheld.model, named_modules(withheld.model)
        choice = choose(modules, format, skip, weight_only, head)
        logging = importlib.import_module(f"{library}.utils.logging")
        Filler(withheld, place, weight_only).fill(choice, logging.is_progress_bar_enabled())
    finish(model, list(modules.values()))
    return (model, info) if wants_info else model


def _library_of(cls: Any) -> str:
    bases = getattr(cls, "__mro__", ())
    is_model = isinstance(cls, type) and (
        issubclass(cls, torch.nn.Module) or (hasattr(cls, "from_config") and "Auto" in cls.__name__)
    )
    for library in (base.__module__.partition(".")[0] for base in bases):
        if library in _LOADERS and is_model and "Pipeline" not in cls.__name__:
            return library
    raise ValueError(
        f"cls must be a model class of transformers or diffusers, not {cls!r}. For a pipeline, "
        "load each quantised model by itself, and give it to the pipeline"
    )


def _device(device: Any, device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and set(device_map) == {""}:
        device_map = device_map[""]
    if device_map == "auto" and torch.cuda.device_count() <= 1:
        device_map = None
    is_one_device = not isinstance(device_map, dict) and device_map not in _SPREADS
    if device_map is not None and (device is not None or not is_one_device):
        raise ValueError("normkern loads a model onto one device. Give device, and no device_map")
    given = device_map if device is None else device
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(0, device=given).device  # With the index of the current GPU.
