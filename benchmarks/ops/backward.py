"""The backward pass of any differentiable op, with gradients for all inputs but its constants."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.accuracy import Accuracy, compare
from benchmarks.case import Call, Case, Checker, as_tuple
from benchmarks.inputs import Draw

# A weight's gradient depends on every row, and all of them at once in fp64 would take gigabytes.
REFERENCE_CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True, kw_only=True)
class Backward(Case):
    """The inputs are those of the forward pass, then a gradient for each of its outputs.

    If the forward case has a method `<implementation>_backward`, that binds the call instead.
    """

    name = "backward"

    forward: Case

    @classmethod
    def of(cls, forward: Case) -> "Backward":
        return cls(forward.shape, dtype=forward.dtype, host_time=forward.host_time, forward=forward)

    @property
    def label(self) -> str:
        return f"{self.forward.label} backward"

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        gradients = (self.forward.like_result(draw) for _ in range(self.forward.outputs))
        return *self.forward.inputs(draw), *gradients

    @property
    def formula(self) -> Callable[..., tuple[Tensor, ...]]:
        return lambda *inputs: self.bind("eager", inputs)()

    @property
    def bytes_read(self) -> int:
        return self.forward.bytes_moved

    @property
    def bytes_moved(self) -> int:
        return self.forward.bytes_moved_backward

    def offers(self, implementation: str) -> bool:
        differentiable = implementation not in self.forward.without_backward
        return differentiable and self.forward.offers(implementation)

    def bind(self, implementation: str, inputs: tuple[Tensor, ...]) -> Call:
        if hasattr(self.forward, f"{implementation}_backward"):
            return self.forward.bind(f"{implementation}_backward", inputs)
        leaves, constants, gradients = self.split(inputs)
        outputs = as_tuple(self.forward.bind(implementation, (*leaves, *constants))())
        return partial(torch.autograd.grad, outputs, leaves, gradients, retain_graph=True)

    def split(self, inputs: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], ...]:
        """New leaves that need a gradient, the constants, and the gradients of the outputs."""
        arguments = len(inputs) - self.forward.outputs
        variables = arguments - self.forward.constants
        leaves = tuple(tensor.detach().requires_grad_() for tensor in inputs[:variables])
        return leaves, inputs[variables:arguments], inputs[arguments:]

    def rows_of(self, tensor: Tensor) -> Tensor:
        return self.forward.rows_of(tensor)

    def checker(self, inputs: tuple[Tensor, ...]) -> Checker:
        sampled = self.formula(*self.sample(inputs))
        shared = [index for index in range(len(sampled)) if self._is_shared(inputs[index])]
        totals = self._summed_gradients(inputs, shared) if shared else {}
        expected = [totals.get(index, gradient) for index, gradient in enumerate(sampled)]

        def check(gradients: Any) -> Accuracy:
            found = [
                gradient if index in totals else self.rows_of(gradient)
                for index, gradient in enumerate(as_tuple(gradients))
            ]
            return compare(found, expected, self.forward.element_limit)

        return check

    @property
    def _token_dim(self) -> int:
        return -1 - self.forward.row_dims

    def _is_shared(self, tensor: Tensor) -> bool:
        """Whether all of a sample's tokens read the same values from it."""
        return tensor.dim() == 1 or tensor.shape[self._token_dim] < self.shape[self._token_dim]

    def _summed_gradients(self, inputs: tuple[Tensor, ...], shared: list[int]) -> dict[int, Tensor]:
        dim, tokens = self._token_dim, self.shape[self._token_dim]
        step = max(1, REFERENCE_CHUNK_ELEMENTS * tokens // (self.rows * self.width))
        totals = {index: torch.zeros_like(inputs[index], dtype=torch.float64) for index in shared}
        for start in range(0, tokens, step):
            size = min(step, tokens - start)
            chunk = (t if self._is_shared(t) else t.narrow(dim, start, size) for t in inputs)
            gradients = self.formula(*(tensor.double() for tensor in chunk))
            for index, total in totals.items():
                total += gradients[index]
        return totals
