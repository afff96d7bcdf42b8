"""RWKV scales some weights in its forward, whenever it has changed between training and inference.

In a graph of `torch.compile` a quantised layer's `weight` is a decoded copy, which loses a write.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..patching.handle import Handle, module_of


def keep_out_of_graphs(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if hasattr(type(module), "_rescale_layers") and "layers_are_rescaled" in vars(module):
            vars(module)["_rescale_layers"] = partial(rescale_layers, Handle(module))


def rescale_layers(holder: Any) -> None:
    """Pickles name this function. Only a call that has weights to scale breaks the graph."""
    module: Any = module_of(holder)
    if module.layers_are_rescaled == module.training:
        torch.compiler.disable(type(module)._rescale_layers)(module)  # type: ignore[no-untyped-call]
