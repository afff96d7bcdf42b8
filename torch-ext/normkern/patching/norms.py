"""The forward of a patched norm."""

from __future__ import annotations

import itertools
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from .._options import STEPWISE
from .calls import PLAIN, kernels_take, run_norm, unchanged
from .plans import Call, Plan, constant_in_traces, find_plan
from .recognition import recognise
from .report import Skip
from .shortcut import with_shortcut
from .slots import ACTIVE
from .standin import StandIn

_serials = itertools.count()


class Norm:
    """One kind of norm. It holds no module, so layers and their copies can share it."""

    def __init__(self, module: nn.Module, standin: StandIn) -> None:
        recognised = recognise(module, standin)
        self.formula, self.only_width = recognised.formula, recognised.only_width
        self.stock = type(module).forward
        self.plans: dict[Call, Plan | None] = {}

        self._standin, self._recognised = standin, recognised

        # A trace runs this outside itself, and can keep only builtin types as its result. It
        # guards on the arguments alone, so without `identity` another norm could reuse the graph.
        @constant_in_traces
        def plan_fields(identity: str, call: Call) -> tuple[Any, ...]:
            return tuple(self._learn(call) or ())

        self._plan_fields, self._identity = plan_fields, f"norm {next(_serials)}"
        self._bfloat16_plan = self._learn(self._call_in(torch.bfloat16))
        self.settings = (*standin.settle(), (ACTIVE, True))

    def describe(self, module: nn.Module) -> str:
        """Raises `Skip` if none of the module's calls are likely to reach a kernel."""
        if self._bfloat16_plan is not None:
            stepwise = self._bfloat16_plan.flags & STEPWISE
            return f"{self.formula}, rounded {'stepwise' if stepwise else 'once'}"
        dtypes = {parameter.dtype for parameter in module.parameters()}
        if dtypes == {torch.float32} and self._learn(self._call_in(torch.float32)):
            return f"{self.formula}, in float32 only"
        raise Skip("it rounds or lays out its result in a way that the kernels do not")

    def plan_for(self, module: nn.Module, x: Any, weight: Any, bias: Any, gate: Any) -> Plan | None:
        """None if this call is one for the module's own forward."""
        if not (kernels_take(x) and unchanged(module, self.settings)):
            return None
        if self.only_width is not None and x.shape[-1:] != (self.only_width,):
            return None
        if x.dim() > 3 and x.stride(1) == 1 and not x.is_contiguous():
            return None  # PyTorch's ops treat channels-last tensors unlike any that we probe with.
        if (
            (weight is not None and type(weight) not in PLAIN)
            or (bias is not None and type(bias) not in PLAIN)
            or (gate is not None and type(gate) not in PLAIN)
        ):
            return None
        call = (
            x.device,
            _autocast_dtype(x) if _is_any_autocast_enabled() else None,
            x.dtype,
            None if weight is None else weight.dtype,
            None if bias is None else bias.dtype,
            None if gate is None else gate.dtype,
        )
        if is_dynamo_compiling():
            fields = self._plan_fields(self._identity, call)
            return Plan(*fields) if fields else None
        return self.plans.get(call) or self._learn(call)

    def make_forward(self) -> Callable[..., Any]:
        stock, plan_for = self.stock, self.plan_for
        weight_name, bias_name, gate_name = (
            self.formula.weight,
            self.formula.bias,
            self.formula.gate,
        )

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs:
                gate = None
            elif gate_name is not None and len(args) == 2 and not kwargs:
                gate = args[1]
            elif len(args) == 1 and len(kwargs) == 1 and gate_name in kwargs:
                gate = kwargs[gate_name]
            else:
                return stock(module, *args, **kwargs)
            weight = None if weight_name is None else _tensor(module, weight_name)
            bias = None if bias_name is None else _tensor(module, bias_name)
            plan = plan_for(module, args[0], weight, bias, gate)
            if plan is not None:
                try:
                    return run_norm(plan, args[0], weight, bias, gate)
                except ValueError:
                    pass
            return stock(module, *args, **kwargs)

        if weight_name is None or bias_name is not None:
            return forward
        return with_shortcut(forward, weight_name, self.settings, self.plans)

    def _learn(self, call: Call) -> Plan | None:
        if call not in self.plans:
            if call[0].type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None  # A probe reads its result back, which a capture forbids.
            self.plans[call] = find_plan(self._standin, self._recognised, call)
        return self.plans[call]

    def _call_in(self, dtype: torch.dtype) -> Call:
        names = (self.formula.weight, self.formula.bias, self.formula.gate)
        weight, bias, gate = (None if name is None else dtype for name in names)
        return (torch.device("cpu"), None, dtype, weight, bias, gate)


def _tensor(module: nn.Module, name: str) -> Any:
    parameter = module._parameters.get(name)
    return getattr(module, name) if parameter is None else parameter


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
