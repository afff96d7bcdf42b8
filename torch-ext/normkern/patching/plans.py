"""Finds how a recognised norm rounds and lays out its result in one kind of call.

That depends on the dtypes, on autocast and on the device, any of which can change after patching.
So each kind of call is probed when it first comes, on its own device.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Optional, TypeVar

import torch
from torch import Tensor

from .._operators import checks
from .._operators.norm import check_inputs
from .._options import STEPWISE
from .._reference import norms as reference
from .recognition import Recognised
from .report import Skip
from .samples import ENOUGH, Sampler, agreement, leading_sizes
from .sandbox import isolated
from .standin import StandIn

Function = TypeVar("Function", bound=Callable[..., object])
MaybeDtype = Optional[torch.dtype]
# The device, then the dtypes of autocast, input, weight, bias and gate.
Call = tuple[torch.device, MaybeDtype, torch.dtype, MaybeDtype, MaybeDtype, MaybeDtype]


class Plan(NamedTuple):
    eps: float
    weight_offset: float
    flags: int
    dtype: torch.dtype
    # Elementwise code gives its result the input's layout, and fused code a contiguous one.
    keeps_layout: bool
    # The module adds the offset in the weight's own dtype, a rounding that the kernels lack.
    rounds_offset: bool = False


def constant_in_traces(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds it takes to import dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def find_plan(standin: StandIn, norm: Recognised, call: Call) -> Plan | None:
    """None if no call of the kernels gives what the module does."""
    try:
        with isolated():
            return _find_plan(standin, norm, call)
    except Skip:
        return None


def _find_plan(standin: StandIn, norm: Recognised, call: Call) -> Plan | None:
    formula = norm.formula
    device, autocast, dtype, weight_dtype, bias_dtype, gate_dtype = call
    if any(d is not None and d not in checks.FLOATS for d in call[1:]):
        return None

    sampler = Sampler()
    dtypes = {formula.weight: weight_dtype, formula.bias: bias_dtype}
    tensors = {
        n: t.to(dtypes.get(n) or dtype) for n, t in sampler.parameters(standin.shapes).items()
    }
    weight, bias = formula.parameters(tensors)
    leading = leading_sizes(norm.rank, norm.row)
    x = sampler.rows(leading, norm.row, formula.telling_scales(dtype)).to(dtype)
    gate = None if gate_dtype is None else sampler.normal(x.shape).to(gate_dtype)
    try:
        check_inputs(x, weight, bias, None, None, gate, formula.eps)
    except ValueError:
        return None

    def run(x: Tensor, gate: Tensor | None) -> Tensor:
        inputs = [tensor.to(device) for tensor in (x, gate) if tensor is not None]
        placed = {name: tensor.to(device) for name, tensor in tensors.items()}
        with torch.autocast(device.type, autocast, autocast is not None, cache_enabled=False):
            return standin(placed, *inputs, row_rank=len(norm.row))

    result = run(x, gate).cpu()
    keeps_layout = _keeps_layout(run, x, gate)
    if result.dtype not in checks.FLOATS:
        return None

    def score(plan: Plan) -> float:
        factor, offset = weight, plan.weight_offset
        if plan.rounds_offset and weight is not None:
            factor, offset = weight + offset, 0.0
        expected, _ = reference.norm(x, factor, bias, gate, plan.eps, offset, plan.flags, dtype)
        return agreement(result, expected)

    once = Plan(formula.eps, formula.weight_offset, formula.flags, result.dtype, keeps_layout)
    plans = [once, once._replace(flags=once.flags | STEPWISE), once._replace(rounds_offset=True)]
    scores = [score(plan) for plan in plans]
    return plans[scores.index(max(scores))] if max(scores) >= ENOUGH else None


def _keeps_layout(
    run: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, gate: Tensor | None
) -> bool:
    if gate is not None and not run(x, _transposed(gate)).is_contiguous():
        raise Skip("its result takes the gate's layout")
    transposed = _transposed(x)
    result = run(transposed, gate)
    if result.is_contiguous():
        return False
    if _strides(result) != _strides(transposed):
        raise Skip("its result has a layout of its own")
    return True


def _transposed(tensor: Tensor) -> Tensor:
    """The same values, with the first two dimensions swapped in memory."""
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() > 1 else tensor


def _strides(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]
