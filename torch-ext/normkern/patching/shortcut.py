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


def with_shortcut(
    general: Callable[..., Any],
    weight_name: str,
    settings: Settings,
    plans: Mapping[Call, Plan | None],
) -> Callable[..., Any]:
    """For a norm with a weight and no bias. `general` fills `plans`, and takes all other calls."""
    expected = dict(settings).items()

    def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not (
            kwargs
            or is_dynamo_compiling()
            or is_grad_enabled()
            or _is_any_autocast_enabled()
            or _are_functorch_transforms_active()
            or _is_tracing()
            or forward_ad._current_level >= 0
        ):
            (x,) = args
            state = module.__dict__
            weight = state["_parameters"].get(weight_name)
            if type(x) is Tensor and type(weight) is Parameter and expected <= state.items():
                dtype = x.dtype
                plan = plans.get((x.device, None, dtype, weight.dtype, None, None))
                if plan is not None and x.is_contiguous() and not x.is_nested:
                    eps, weight_offset, flags, result_dtype, _, rounds_offset = plan
                    if result_dtype is dtype and not rounds_offset:
                        try:
                            return direct_norm(x, weight, None, eps, weight_offset, flags)
                        except ValueError:
                            pass
        return general(module, *args, **kwargs)

    return forward
