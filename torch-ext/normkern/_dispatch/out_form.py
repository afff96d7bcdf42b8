"""The `_out` form of an operator, which fills the caller's tensors with its results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

from . import checks
from .library import define
from .overlap import Named, check_writes
from .routing import Function


@dataclass(frozen=True)
class OutForm:
    """Its operator takes the outputs and then the inputs. The functions here take the inputs.

    Attributes:
        allocate: checks the inputs, and returns a tensor with the first output's shape and dtype.
        reads: the inputs that an output may replace, and the other ones.
        cpu: computes the result in plain PyTorch, or a tuple of them if there are several outputs.
        differentiable: computes the same when a gradient is needed. It must save only copies of
            the inputs that an output may replace.
        outputs: their names in error messages. Any but the first may be None.
    """

    allocate: Function
    reads: Callable[..., tuple[Named, Named]]
    cpu: Function
    differentiable: Function
    outputs: tuple[str, ...] = ("out",)

    def define(self, family: str, schema: str) -> Function:
        """Defines the operator, and returns the function that routes its calls."""
        return define(
            family, schema, cpu=self._fill_on_cpu, fake=self._check, gradient=self.fill_by_copy
        )

    def fill_by_copy(self, *args: Any) -> None:
        """Does the operator's work with calls that autograd records."""
        self._check(*args)
        checks.before_copy(*self._writes(*args))
        self._copy(self.differentiable, *args)

    def _fill_on_cpu(self, *args: Any) -> None:
        self._check(*args)
        check_writes(*self._writes(*args))
        self._copy(self.cpu, *args)

    def _check(self, *args: Any) -> None:
        result = self.allocate(*args[len(self.outputs) :])
        checks.like(self.outputs[0], args[0], result, result.dtype)

    def _writes(self, *args: Any) -> tuple[Named, Named, Named]:
        return dict(zip(self.outputs, args)), *self.reads(*args[len(self.outputs) :])

    def _copy(self, compute: Function, *args: Any) -> None:
        results = compute(*args[len(self.outputs) :])
        for output, result in zip(args, results if len(self.outputs) > 1 else (results,)):
            if output is not None:
                output.copy_(result)


def on_copy_of_input(operator: Function) -> Function:
    """For a backward pass that reads the first input, which `out` may be about to replace."""
    return lambda input, *args: operator(input.clone(), *args)
