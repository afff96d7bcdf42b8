"""What the tests in `contract/` need to know about a call, and what a family hands to them."""

from __future__ import annotations

import abc
import dataclasses
import enum
import inspect
from typing import Callable

import torch

from .placement import LAYOUTS
from .shapes import Shapes
from .tensors import floats_of, tensors_of


class Promise(enum.Flag):
    """Every case is held to all of these, unless it lists one among its `exemptions`."""

    NONE = 0
    ACCURATE_AS_EAGER = enum.auto()
    SAME_BITS_IN_ANY_LAYOUT = enum.auto()
    SAME_STRIDES_IN_ANY_LAYOUT = enum.auto()
    ONE_LAUNCH = enum.auto()
    ONE_BACKWARD_LAUNCH = enum.auto()  # When no parameter needs a gradient.
    CAPTURED_BACKWARD = enum.auto()  # The backward pass never waits for the GPU either.
    RESULT_BY_SAMPLE = enum.auto()  # Each tensor of the result can be sliced like the input.
    SAVES_ONLY_ARGUMENTS = enum.auto()
    SYMBOLIC_TRACE = enum.auto()
    ONE_16_BIT_DTYPE = enum.auto()  # Beside a 16-bit input, the other 16-bit dtype is refused.


class OpCase(abc.ABC):
    """A public op with its options, which makes random arguments for a result of any shape."""

    op: Callable
    dtype: torch.dtype  # The input's.
    shapes: Shapes
    exemptions: Promise
    formula: Callable | None  # The op in eager PyTorch. None if it has no gradient.

    layouts = LAYOUTS  # Where the input may lie.
    row_dim = -1  # The dimension that the op reduces over, or that its parameters run along.
    refusal = r"\b{name}\b"  # How the message of a ValueError names an argument.

    @abc.abstractmethod
    def arguments(self, shape, device):
        """Keyword arguments, with "input" first. The width is rounded up to one that fits."""

    @abc.abstractmethod
    def but(self, **changes):
        """A copy with other options, or another `dtype`."""

    @abc.abstractmethod
    def row_operands(self):
        """The names of the tensors that have one row for each row of the result."""

    @abc.abstractmethod
    def shares_parameters(self):
        """Whether the call takes rows in any number of dimensions, with the same parameters."""

    @abc.abstractmethod
    def stable_gradients(self):
        """The arguments whose gradients have the same bits under any plan and alignment."""

    @abc.abstractmethod
    def targets(self):
        """Where the op can write its result: see `writes.overwrite`."""

    @abc.abstractmethod
    def assert_within_bounds(self, arguments, names=None, where=""):
        """Each element of the result, and of the gradients of `names`, is near its fp64 value."""

    def takes(self, parameter):
        return parameter in inspect.signature(self.op).parameters

    def trained(self, arguments):
        """The arguments that need a gradient in a model. A rotation's tables do not."""
        names = floats_of(arguments) if self.formula else ()
        return [name for name in names if name not in ("cos", "sin")]

    def subsets(self, arguments):
        """Which arguments need a gradient decides which kernels run."""
        names = list(floats_of(arguments))
        return distinct(names, self.trained(arguments), *([name] for name in names))


@dataclasses.dataclass(frozen=True)
class OpFamily:
    """An entry of the registry. The first three fields map names to cases."""

    ops: dict  # One call of each op, and of each form that takes another route through Python.
    kernels: dict  # The further calls that it takes to launch each kind of kernel.
    # The further calls in which every option and mixture of dtypes appears.
    options: dict = dataclasses.field(default_factory=dict)
    # Writes that no case can describe: `prepare(device, layout)` returns a call and its targets.
    other_writes: dict = dataclasses.field(default_factory=dict)
    # `call_other_operators(device)` reaches the operators, or forms of them, that `ops` misses.
    call_other_operators: Callable | None = None


def distinct(*subsets):
    return [list(names) for names in dict.fromkeys(map(tuple, subsets))]


def by_sample(arguments):
    """The names of the tensors whose first dimension is the input's."""
    rank = arguments["input"].dim()
    return [name for name, tensor in tensors_of(arguments).items() if tensor.dim() == rank]


def samples(arguments, index):
    """The arguments for `result[index]` alone."""
    return {**arguments, **{name: arguments[name][index] for name in by_sample(arguments)}}
