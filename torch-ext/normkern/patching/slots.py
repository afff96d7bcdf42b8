"""Swaps a module's forward.

The new one is a bound method of a function that holds no module. `copy.deepcopy` binds such a
method to the copy, and `pickle` stores it by name, so a saved model loads as the stock one.
"""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any, Callable

from torch import nn
from torch.nn.modules import module as every_module

from .report import Skip

# A module attribute that our forwards check. It turns off those that another library has wrapped.
ACTIVE = "_normkern_active"
# A function attribute, which `functools.update_wrapper` also copies to such wrappers.
_DESCRIPTION = "_normkern_description"
# Where accelerate's hooks keep the forward that they call.
_HOOKED = "_old_forward"


def install(module: nn.Module, forward: Callable[..., Any], description: str) -> None:
    slot = _slot(module)
    if slot is not None:
        functools.update_wrapper(forward, type(module).forward)
        forward.__name__ = "forward"
        setattr(forward, _DESCRIPTION, description)
        vars(module)[slot] = MethodType(forward, module)
    elif getattr(module.forward, _DESCRIPTION, None) != description:
        raise Skip("something else has replaced its forward")
    vars(module)[ACTIVE] = True


def remove(module: nn.Module) -> None:
    state = vars(module)
    state.pop(ACTIVE, None)
    if _is_ours(state.get("forward")):
        del state["forward"]
    if _is_ours(state.get(_HOOKED)):
        state[_HOOKED] = MethodType(type(module).forward, module)


def is_replaced(module: nn.Module) -> bool:
    """Whether the module runs something other than its class's forward, or our version of it."""
    return _slot(module) is None and not hasattr(module.forward, _DESCRIPTION)


def is_bare(module: nn.Module) -> bool:
    """Whether a call would run the module's forward and nothing else, so it can be fused away."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or ("forward" in state and not _is_own(module, module.forward))
    )


def _slot(module: nn.Module) -> str | None:
    """The attribute that holds the class's forward, or ours."""
    state = vars(module)
    if "forward" not in state or _is_own(module, state["forward"]):
        return "forward"
    if "_hf_hook" in state and _is_own(module, state.get(_HOOKED)):
        return _HOOKED
    return None


def _is_own(module: nn.Module, method: Any) -> bool:
    return isinstance(method, MethodType) and (
        method.__func__ is type(module).forward or _is_ours(method)
    )


def _is_ours(method: Any) -> bool:
    # A wrapper of ours has the description too, but is not directly around the stock forward.
    return (
        isinstance(method, MethodType)
        and hasattr(method.__func__, _DESCRIPTION)
        and not hasattr(method.__func__.__wrapped__, _DESCRIPTION)  # type: ignore[attr-defined]
    )
