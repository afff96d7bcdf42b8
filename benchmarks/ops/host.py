"""The host's time for a call that autograd records, beside PyTorch's own op."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.case import Call, Checker
from benchmarks.ops.backward import Backward


@dataclass(frozen=True, kw_only=True)
class WithBackward(Backward):
    """The forward pass and then the backward pass, in each call."""

    @property
    def label(self) -> str:
        return f"{self.forward.label} with backward"

    @property
    def bytes_moved(self) -> int:
        return self.forward.bytes_moved + self.forward.bytes_moved_backward

    def offers(self, implementation: str) -> bool:
        return implementation in ("normkern", "pytorch")

    def bind(self, implementation: str, inputs: tuple[Tensor, ...]) -> Call:
        leaves, constants, gradients = self.split(inputs)
        forward = self.forward.bind(implementation, (*leaves, *constants))
        return lambda: torch.autograd.grad(forward(), leaves, gradients)


@dataclass(frozen=True, kw_only=True)
class WithGradient(WithBackward):
    """The forward pass alone, on inputs that need a gradient."""

    @property
    def label(self) -> str:
        return f"{self.forward.label} with gradient"

    @property
    def bytes_moved(self) -> int:
        return self.forward.bytes_moved

    def bind(self, implementation: str, inputs: tuple[Tensor, ...]) -> Call:
        leaves, constants, _ = self.split(inputs)
        return self.forward.bind(implementation, (*leaves, *constants))

    def checker(self, inputs: tuple[Tensor, ...]) -> Checker:
        return self.forward.checker(inputs[: -self.forward.outputs])
