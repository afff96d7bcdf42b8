"""Decides how a call runs. The public ops, `patch` and the Hub layers all come through here.

Every operator has two overloads with one kernel. The default one takes part in autograd, which
costs more host time than a small launch does. The `direct` one does not, so it is used only when
nothing could record the call and ask for its gradient later.

PyTorch's private names: this module is built on the dispatcher's, and uses them directly.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,  # type: ignore[attr-defined]
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from .checks import argument_types
from .recorded import Recorded

Function = Callable[..., Any]


def router(default: OpOverload, direct: OpOverload, with_gradient: Function | None) -> Function:
    """The function through which an operator is called."""
    # This skips the Python layer around the dispatcher, which takes a microsecond.
    launch: Function = partial(torch._C._dispatch_call_boxed, direct._handle)  # type: ignore[attr-defined]
    if direct._schema.is_mutable:
        launch = _marking_writes(launch, direct)

    def route(*args: Any) -> Any:
        if is_dynamo_compiling():
            return default(*args)
        if type(args[0]) is Recorded:
            return args[0].record(route, *args)
        try:
            if (
                has_torch_function(args)
                or _len_torch_dispatch_stack()
                or _is_tracing()
                or _are_functorch_transforms_active()
                or forward_ad._current_level >= 0
            ):
                return default(*args)
            if with_gradient is not None and is_grad_enabled() and _any_requires_grad(*args):
                return with_gradient(*args)
            return launch(*args)
        except Exception:
            # Looking for a mistake only after a failure costs a good call nothing.
            argument_types(default, args)
            raise

    route.__name__ = default.name().partition("::")[2]
    return route


def autograd_kernel(default: OpOverload, with_gradient: Function) -> Function:
    """Asks for each call whether it needs a gradient, as a traced program's calls must."""

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError("normkern's ops have no forward-mode derivative")
        if is_grad_enabled() and _any_requires_grad(*args):
            if _are_functorch_transforms_active():
                raise NotImplementedError("normkern's ops have no gradient under torch.func")
            return with_gradient(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return default.redispatch(keys & torch._C._after_autograd_keyset, *args)

    return kernel


def versioning_kernel(default: OpOverload) -> Function:
    """Marks the writes of an operator that a traced program calls, with no router in between."""
    written = _written(default)

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> None:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            default.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args)
        torch._C._increment_version([args[i] for i in written if args[i] is not None])

    return kernel


def _marking_writes(launch: Function, operator: OpOverload) -> Function:
    """Bumps version counters, so that a backward pass notices if a tensor it saved has changed."""
    written = _written(operator)

    def launch_and_mark(*args: Any) -> None:
        launch(*args)
        torch._C._increment_version([args[i] for i in written if args[i] is not None])

    return launch_and_mark


def _written(operator: OpOverload) -> list[int]:
    return [i for i, argument in enumerate(operator._schema.arguments) if argument.is_write]


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
