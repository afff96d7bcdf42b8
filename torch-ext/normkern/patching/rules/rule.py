"""What a rule is."""

from __future__ import annotations

from typing import ClassVar, NamedTuple, Optional, Union

import torch
from torch import Tensor

from ...formats import Format
from ...quantized import Quantized

Results = Union[Tensor, tuple[Tensor, Optional[Tensor]]]


class Codes(NamedTuple):
    """What the quantised layers that read a result ask for."""

    format: Format
    keeps_rows: bool  # Something else may read it too.


class Rule:
    """A pattern in plain PyTorch, and the kernel that can take its place.

    A subclass declares the pattern's variables, each annotated with one of the `roles`. One that
    defaults to None may be absent. An instance holds their values in one call.

    The engine finds the pattern in a model's source: across statements, branches, helper functions
    and casts, and with `+` and `*` in either order. It guards against hooks, subclasses, tracers
    and writes. For each mix of dtypes it compares `kernel` with the model's own steps on samples.
    """

    # The kernel is bit-equal to steps that have each been probed, so it needs no comparison.
    is_exact: ClassVar[bool] = False
    # It is of use only where quantised layers read its result.
    is_for_codes: ClassVar[bool] = False

    def pattern(self) -> Results:
        """The result, and beside it a value on the way that the model may go on using."""
        raise NotImplementedError

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        """The same, with a result of `dtype`. None or a `ValueError` declines the call.

        The engine tries both values of `stepwise`, and keeps the one that rounds as the model does.
        """
        raise NotImplementedError

    def producer(self, stepwise: bool, dtype: torch.dtype, codes: Codes) -> Quantized | None:
        """The codes of `kernel`'s result in the same launch, if the rule has an op for that."""
        return None
