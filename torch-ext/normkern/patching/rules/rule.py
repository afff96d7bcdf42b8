"""What a rule is."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Optional, TypeVar, Union, cast

import torch
from torch import Tensor

from ...quantized import Quantized
from ..steps.norm_calls import Codes
from ..steps.site import Role, Site

Results = Union[Tensor, tuple[Tensor, Optional[Tensor]]]
Value = TypeVar("Value")


class Layout(Enum):
    """What a pattern asks of a tensor."""

    ROWS = auto()  # All of a pattern's have one shape. `kernel` gets only row-major ones.
    FACTOR = auto()  # It has their width, and broadcasts over them.
    ANY = auto()


class Variable(NamedTuple):
    kind: Layout | type[Site[Any]]
    is_optional: bool = False


def rows() -> Tensor:
    return cast(Tensor, Variable(Layout.ROWS))


def factor() -> Tensor:
    return cast(Tensor, Variable(Layout.FACTOR))


def tensor() -> Tensor:
    return cast(Tensor, Variable(Layout.ANY))


def step(kind: type[Site[Role]]) -> Role:
    """The pattern calls it. In `kernel` it holds what that kind of step knows about itself."""
    return cast(Role, Variable(kind))


def optional(variable: Value) -> Value | None:
    return cast(Value, cast(Variable, variable)._replace(is_optional=True))


def kept_apart(factor: Any) -> Any:
    """For what a kernel saves for autograd and the model did not, and so may overwrite."""
    return factor.clone() if factor is not None and torch.is_grad_enabled() else factor


class Rule:
    """A pattern in plain PyTorch, and the kernel that can take its place.

    A subclass declares the pattern's variables with the functions above. An instance holds their
    values in one call.

    The engine finds the pattern in a model's source: across statements, branches, helper functions
    and casts, and with `+` and `*` in either order. It guards against hooks, subclasses, tracers
    and writes. For each mix of dtypes it compares `kernel` with the model's own steps on samples.
    """

    # The kernel is bit-equal to steps that have each been probed, so it needs no comparison.
    is_exact: ClassVar[bool] = False
    # It is of use only where quantised layers read its result.
    is_for_codes: ClassVar[bool] = False

    @classmethod
    def variables(cls) -> dict[str, Variable]:
        members = (pair for base in cls.__mro__ for pair in vars(base).items())
        return {name: value for name, value in members if type(value) is Variable}

    def pattern(self) -> Results:
        """The result, and beside it a value on the way that the model may go on using."""
        raise NotImplementedError

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        """The same, with a result of `dtype`. None or a `ValueError` declines the call.

        It runs once for each mix of shapes, strides and dtypes, and may decide by those. Later
        calls repeat only the operators that it called. The engine tries both values of `stepwise`,
        and keeps the one that rounds as the model does.
        """
        raise NotImplementedError

    def on_columns(self, stepwise: bool, out: Tensor, kept: Tensor | None) -> Tensor | None:
        """`kernel` for a call in which some rows are a transposed view, and no gradient is needed.

        It fills `out` and `kept`, which have the dtypes and strides of the model's own results.
        """
        return None

    def producer(self, stepwise: bool, dtype: torch.dtype, codes: Codes) -> Quantized | None:
        """The codes of `kernel`'s result in the same launch, if the rule has an op for that."""
        return None
