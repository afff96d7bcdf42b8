"""The backward pass of any differentiable op, with gradients for all of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.accuracy import Accuracy, compare, sample_rows
from benchmarks.case import Call, Case, Checker, as_tuple
from benchmarks.inputs import Draw

# A weight's gradient depends on every row, and all of them at once in fp64 would take gigabytes.
REFERENCE_CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True, kw_only=True)
class Backward(Case):
    """The inputs are those of the forward pass, then a gradient for each of its outputs."""

    name = "backward"

    forward: Case

    @classmethod
    def of(cls, forward: Case) -> "Backward":
        return cls(forward.shape, dtype=forward.dtype, forward=forward)

    @property
    def label(self) -> str:
        return f"{self.forward.label} backward"

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        gradients = (draw.rows(self.shape, self.dtype) for _ in range(self.forward.outputs))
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
        split = len(inputs) - self.forward.outputs
        leaves = tuple(tensor.detach().requires_grad_() for tensor in inputs[:split])
        outputs = as_tuple(self.forward.bind(implementation, leaves)())
        return partial(torch.autograd.grad, outputs, leaves, inputs[split:], retain_graph=True)

    def checker(self, inputs: tuple[Tensor, ...]) -> Checker:
        expected = list(self.formula(*self.sample(inputs)))
        parameters = [index for index, gradient in enumerate(expected) if gradient.dim() == 1]
        if parameters:
            for index, total in zip(parameters, self._parameter_gradients(inputs), strict=True):
                expected[index] = total

        def check(gradients: Any) -> Accuracy:
            return compare([sample_rows(gradient, self.shape) for gradient in gradients], expected)

        return check

    def _parameter_gradients(self, inputs: tuple[Tensor, ...]) -> Tensor:
        step = max(1, REFERENCE_CHUNK_ELEMENTS // self.width)
        partial_sums = []
        for start in range(0, self.rows, step):
            chunk = (each if each.dim() == 1 else each[start : start + step] for each in inputs)
            gradients = self.formula(*(tensor.double() for tensor in chunk))
            partial_sums.append(torch.stack([each for each in gradients if each.dim() == 1]))
        return torch.stack(partial_sums).sum(0)
