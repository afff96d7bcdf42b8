"""The steps of a patched call.

Eager decoding waits on the host, so these read a module's dictionaries and not its attributes,
and leave to the operators every check that those make anyway.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._effects import needs_gradient
from .._operators.norm import check_inputs, norm, norm_out
from .._operators.norm_autograd import norm_with_grad
from .plans import Plan
from .standin import Settings

PLAIN = (Tensor, nn.Parameter)


def kernels_take(x: Any) -> bool:
    """False for subclasses and other devices, and under transforms that the operators lack."""
    return (
        type(x) in PLAIN
        and (x.is_cuda or x.is_cpu)
        and not (x.is_nested or _are_functorch_transforms_active())
        and (is_dynamo_compiling() or not _is_tracing())
        and forward_ad._current_level < 0
    )


def unchanged(module: nn.Module, settings: Settings) -> bool:
    """Whether the attributes that a probe relied on still have their values."""
    if is_dynamo_compiling():
        return all(getattr(module, name, None) == value for name, value in settings)
    state = module.__dict__
    for name, value in settings:
        if (state[name] if name in state else module._parameters.get(name)) != value:
            return False
    return True


def is_row_major(x: Tensor) -> bool:
    """Whether elementwise code makes a contiguous result of `x`, as it does of a slice."""
    if x.is_contiguous():
        return True
    strides = [stride for stride, size in zip(x.stride(), x.shape) if size != 1]
    return all(outer > inner for outer, inner in zip(strides, strides[1:]))


def run_norm(
    plan: Plan, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None
) -> Tensor:
    """Raises ValueError for tensors that the kernels do not take."""
    eps, offset, flags, dtype, keeps_layout, rounds_offset = plan
    if is_dynamo_compiling():
        # An error from inside an operator would end the trace, and one from Python can be caught.
        check_inputs(x, weight, bias, None, None, gate, eps)
    if rounds_offset and weight is not None:
        weight, offset = weight + offset, 0.0
    # A caller that undoes its transpose may `view` the result, which needs the same layout.
    permuted = keeps_layout and not x.is_contiguous() and not is_row_major(x)

    if is_grad_enabled() and needs_gradient(x, weight, bias, gate):
        y = norm_with_grad(x, weight, bias, gate, eps, offset, flags, dtype)
        return torch.empty_like(x, dtype=dtype).copy_(y) if permuted else y
    if gate is None and dtype is x.dtype and not permuted:
        return norm(x, weight, bias, eps, offset, flags)
    y = torch.empty_like(x, dtype=dtype) if permuted else x.new_empty(x.shape, dtype=dtype)
    norm_out(y, None, x, weight, bias, None, None, gate, eps, offset, flags)
    return y
