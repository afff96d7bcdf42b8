"""The call of a plain `nn.Linear`, which can write its result straight into a larger tensor."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._plans import guards
from ..._probe.isolation import autocast_dtype
from ..._probe.samples import is_addressable
from .site import Facts, Meaning, Node, Planning, Site, outline


class Linear(NamedTuple):
    weight: Any
    bias: Any

    def __call__(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

    def allocate(self, x: Tensor) -> Tensor:
        return x.new_empty((*x.shape[:-1], self.weight.shape[0]))

    def takes(self, x: Tensor) -> bool:
        """Whether PyTorch would run it as one product of matrices, with the bias inside."""
        has_rows = x.dim() in (2, 3) and x.numel() > 0 and x.is_contiguous()
        return has_rows and x.shape[-1] == self.weight.shape[1]

    def write(self, x: Tensor, out: Tensor) -> None:
        """That product, into a matrix."""
        rows, weight = x.view(-1, x.shape[-1]), self.weight.t()
        if self.bias is None:
            torch.mm(rows, weight, out=out)
        else:
            torch.addmm(self.bias, rows, weight, out=out)


class LinearCall(Site[Linear]):
    """It waits only where autograd is off, which keeps the order of the gradients' sums."""

    is_call = exposes_operands = True

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        return Meaning(cls) if type(callee) is nn.Linear else None

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[Linear] | None:
        site = cls.of_unary_call(node, callee)
        if site:
            site.check = _as_linear
        return site

    def describe(self, node: Node, plan: Planning) -> Facts[Linear] | None:
        (_, weight, bias), x = node.found, outline(node.parts[1], plan)
        parameters = [weight] if bias is None else [weight, bias]
        if x is None or autocast_dtype(x.device):
            return None
        if not all(is_addressable(p) and (p.dtype, p.device) == x for p in parameters):
            return None
        if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        return Facts(node.operands, Linear(weight, bias), x.dtype, Linear(weight, bias))

    def alone(self, node: Node, plan: Planning) -> Any:
        facts, x = plan.facts(node), plan.value(node.parts[1])
        if facts and facts.role.takes(x):
            return facts.role(x)
        return super().alone(node, plan)


_as_linear = guards.of_linear_without_autograd()
