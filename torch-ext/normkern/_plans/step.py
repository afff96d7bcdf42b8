"""How a rewritten forward holds an expression that it has put off."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, ClassVar


class Part(Enum):
    """How a plan depends on one part of a step."""

    OPERAND = auto()  # A tensor or an earlier step. Of anything else, only the type counts.
    ARGUMENT = auto()  # The values of constants count too, also inside tuples and lists.
    FINDING = auto()  # What a guard has returned: a constant, and then arguments.
    PASSED = auto()  # Not at all.


class Step(tuple[Any, ...]):
    """The values of the expression's parts, and nothing else.

    Each expression has its own subclass, so one test of a type tells which it is. No step leaves
    the rewritten code.
    """

    __slots__ = ()
    parts: ClassVar[tuple[Part, ...]]
    site: ClassVar[Any]
