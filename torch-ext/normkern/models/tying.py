"""Lets transformers find a quantised head when it ties weights.

For some models, such as BERT, it looks the tied names up among the parameters and buffers, and
raises if one is missing. A quantised layer's `weight` is neither.

PyTorch's private names: a module's table of buffers.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from ..patching.handle import Handle, module_of
from ..quantization.linear import QuantizedLinear

_METHOD = "get_expanded_tied_weights_keys"


def keep_ties_working(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if hasattr(type(module), _METHOD) and getattr(module, "_tied_weights_keys", None):
            vars(module)[_METHOD] = partial(tied_weights_keys, Handle(module))


def tied_weights_keys(holder: Any, *args: Any, **kwargs: Any) -> Any:
    """Pickles name this function. While it runs, each layer has a buffer called `weight`."""
    model = module_of(holder)
    held = {each: each._buffers for each in model.modules() if isinstance(each, QuantizedLinear)}
    try:
        for layer, buffers in held.items():
            layer._buffers = {**buffers, "weight": buffers["codes"]}
        return getattr(type(model), _METHOD)(model, *args, **kwargs)
    finally:
        for layer, buffers in held.items():
            layer._buffers = buffers
