"""The call that eager decoding makes over a hundred times a token, in half the host time.

It is a case of the general forward in `norms`, written without helpers because each of those
costs as much as the checks inside it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter

from .._operators.norm import direct_norm
from .plans import Call, Plan
from .standin import Settings

_NO_CALL = (None,) * 6


def with_shortcut(
    general: Callable[..., Any],
    weight_name: str,
    settings: Settings,
    plans: Mapping[Call, Plan | None],
) -> Callable[..., Any]:
    """For a norm with a weight and no bias. `general` fills `plans`, and takes all other calls."""
    # A module's calls are nearly all alike, and comparing with the last costs less than hashing.
    latest: tuple[Any, ...] = _NO_CALL

    def remember(x: Tensor, weight: Tensor) -> None:
        nonlocal latest
        plan = plans.get((x.device, None, x.dtype, weight.dtype, None, None))
        if plan is not None and plan.dtype is x.dtype and not plan.rounds_offset:
            latest = (x.device, x.dtype, weight.dtype, plan.eps, plan.weight_offset, plan.flags)

    def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if (
            len(args) != 1
            or kwargs
            or is_dynamo_compiling()
            or is_grad_enabled()
            or _is_any_autocast_enabled()
            or _are_functorch_transforms_active()
            or _is_tracing()
            or forward_ad._current_level >= 0
        ):
            return general(module, *args, **kwargs)
        (x,) = args
        state = module.__dict__
        weight = state["_parameters"].get(weight_name)
        for name, value in settings:
            if name not in state or state[name] != value:
                return general(module, x)
        if type(x) is Tensor and type(weight) is Parameter:
            device, dtype, weight_dtype, eps, weight_offset, flags = latest
            if not (x.dtype is dtype and weight.dtype is weight_dtype and x.device == device):
                remember(x, weight)
            elif x.is_contiguous() and not x.is_nested:
                try:
                    return direct_norm(x, weight, None, eps, weight_offset, flags)
                except ValueError:
                    pass
        return general(module, x)

    return forward
