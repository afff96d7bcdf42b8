"""Which function a call of an experts module runs.

transformers wraps the forward of its experts in one that looks up, in every call, the
implementation that the model's config names. The class's own forward is the one called "eager".
"""

from __future__ import annotations

import inspect
from typing import Any, Callable

from torch import nn

from .isolation import Skip

_HOME = "transformers.integrations.moe"


def chooser(cls: type[nn.Module]) -> Callable[[Any], Any]:
    """Gives the function for an instance."""
    forward = cls.forward
    if (found := _table_and_default(forward)) is None:
        return lambda module: type(module).forward
    table, default = found
    return lambda module: table.get(module.config._experts_implementation, default)


def is_shared(function: Any) -> bool:
    """Whether it is one of those that transformers has written in PyTorch for all its models."""
    return getattr(function, "__globals__", {}).get("__name__") == _HOME


def require_pytorch(function: Any, cls: type[nn.Module]) -> None:
    """Any other implementation was chosen for its own kernels, and may download them if it runs."""
    _, default = _table_and_default(cls.forward) or (None, cls.forward)
    if function is not default and not is_shared(function):
        raise Skip("its config names an implementation of experts that has kernels of its own")
    if not inspect.isfunction(function):
        raise Skip("its forward is not an ordinary method")


def _table_and_default(forward: Any) -> tuple[Any, Any] | None:
    if not is_shared(forward):
        return None
    held = inspect.getclosurevars(forward).nonlocals
    if held.keys() != {"experts_interface", "original_forward"}:
        return None
    return held["experts_interface"], held["original_forward"]
