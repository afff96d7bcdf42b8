"""Where a module's own method lies: in the module, or where a library's hook has moved it."""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn

from .handle import Handle

Place = tuple[dict[str, Any], str]


def is_ours(method: Any) -> bool:
    return type(method) is MethodType and type(method.__self__) is Handle


def places(module: nn.Module, name: str) -> Iterator[Place]:
    state = vars(module)
    yield state, name
    if name == "forward":
        if "_old_forward" in state:  # accelerate
            yield state, "_old_forward"
        for reference in getattr(state.get("_diffusers_hook"), "_fn_refs", ()):
            for key in ("forward", "original_forward"):
                yield vars(reference), key


def free_place(module: nn.Module, name: str, stock: Any) -> Place | None:
    """The first that is empty, or has the class's method `stock` or one of ours."""
    bound = MethodType(stock, module)
    for holder, key in places(module, name):
        method = holder.get(key, bound)
        if is_ours(method) or method == bound:
            return holder, key
    return None
