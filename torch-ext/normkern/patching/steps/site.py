"""What a kind of step has to say about itself."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, Callable, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..._dispatch.checks import FLOATS
from ..._plans.recording import Recording
from ..._probe.samples import is_addressable
from ...formats import Format

Role = TypeVar("Role")
Kind = TypeVar("Kind", bound="Site[Any]")
# For a module and what it is about to call, a tuple that starts with what is known of the callee.
# If it is None, the call runs as it is written.
Check = Callable[[nn.Module, Any], Any]

_order = count()


class Meaning(NamedTuple):
    """What a name stood for when `patch` looked. It can only cost a fusion if that changes."""

    kind: Any  # A subclass of `Site`, or one of `names.Other`.
    detail: Any = None
    refusal: str | None = None


@dataclass(frozen=True)
class Facts(Generic[Role]):
    """Of a step that a kernel could take."""

    operands: Sequence[Any]
    function: Any  # It computes the step from those, and from samples too.
    dtype: torch.dtype
    role: Role  # What a rule's variable holds, if one stands for this step.


@dataclass(eq=False)
class Node:
    """A step while a plan is made. Its parts are constants, stand-ins and other nodes."""

    site: Site[Any]
    parts: Sequence[Any]
    step: Any = None  # The class in which the forward holds it.
    found: Any = None  # What the site's check has returned.
    detail: Any = None  # For the site's own use.
    readers: int = 0  # The steps and the variables that need its value.
    is_computed: bool = False
    value: Any = None

    @property
    def operands(self) -> list[Any]:
        return [self.parts[position] for position in self.site.operands]


class Planning(Protocol):
    """What a site may ask of the planner."""

    recording: Recording

    def value(self, x: Any) -> Any:
        """Computes it now, if it is a step that still waits."""

    def facts(self, node: Node) -> Facts[Any] | None: ...

    def assume(self, node: Node, facts: Facts[Any]) -> Node:
        """Adds a step that a site has made, with what it knows of it."""

    def settle(self) -> None:
        """Computes every step that a variable holds, as is needed before unknown code runs."""


class Site(Generic[Role]):
    """One expression in a forward that could be part of a fusion.

    `parts` are the expressions inside it, in the order in which Python evaluates them. `operands`
    are the positions of those that may be earlier steps.
    """

    commutes: ClassVar[bool] = False
    is_call: ClassVar[bool] = False  # Its first part is the callee.
    # The callee may have hooks that see its operands, and that ask for their gradients.
    exposes_operands: ClassVar[bool] = False
    # A function of the model that only a plan can vouch for. It may have any effect until then.
    is_unvouched: ClassVar[bool] = False
    # Its pattern is worth fusing in any module. Plain arithmetic is everywhere, and seldom on
    # rows of activations in a module that has no norm.
    is_telling: ClassVar[bool] = False

    # The expression as a function of its parts, with the model's own file and lines.
    as_written: Callable[..., Any]
    # With a `readers_format`, it hands a result and its codes to those readers.
    offer: Callable[..., Tensor]

    def __init__(self, node: ast.expr, parts: Sequence[ast.expr], operands: Sequence[int]) -> None:
        self.node, self.parts, self.operands = node, parts, operands
        self.peeked: Sequence[int] = ()  # Parts of which only the dtype and device matter.
        self.check: Check | None = None
        # A further test, of what `check` has found and of the first operand, which may be a step.
        self.may_wait: Callable[[Any, Any], bool] | None = None
        self.label: str | None = None  # In place of the name that a rule has for it.
        self.refusal: str | None = None  # Why no fusion can have it.
        # It takes so many of PyTorch's ops that its kernel pays alone, and at any size.
        self.is_costly = False
        self.second: Site[Role] | None = None  # That of a second result.
        # What the selection of fusions has found.
        self.is_deferred = False  # A fusion that ends later might absorb it.
        self.readers_format: Format | None = None  # Of the quantised layers that read its result.
        self.order = 0

    def number(self) -> None:
        """Called in the order in which Python would compute the sites."""
        self.order = next(_order)

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        """Whether a call of this object, which the code knows by `name`, is of this kind."""
        return None

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[Role] | None:
        """The site for an expression of this kind. `callee` is given if it is a call."""
        raise NotImplementedError

    @classmethod
    def of_unary_call(cls: type[Kind], node: ast.expr, callee: Meaning | None) -> Kind | None:
        """The site for `callee(x)`, if the callee is of this kind."""
        if not (isinstance(node, ast.Call) and callee and callee.kind is cls):
            return None
        if node.keywords or not is_unary(node):
            return None
        return cls(node, [node.func, *node.args], operands=[1])

    def describe(self, node: Node, plan: Planning) -> Facts[Role] | None:
        """None if no kernel takes the step with these operands."""
        raise NotImplementedError

    def preview(self, facts: Facts[Role], plan: Planning) -> Tensor | None:
        """A tensor with the dtype, shape and order in memory that the step's value will have."""
        return None

    def alone(self, node: Node, plan: Planning) -> Any:
        """Computes a step that is in no fusion."""
        values = map(plan.value, node.parts)
        return plan.recording.call_model(self.as_written, *values, is_predictable=True)

    def arguments(self, parts: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """For a call, its arguments from the values of the parts after the first."""
        assert isinstance(self.node, ast.Call)
        first_named = len(parts) - len(self.node.keywords)
        args: list[Any] = []
        for part, value in zip(self.parts[1:first_named], parts[1:]):
            args += value if isinstance(part, ast.Starred) else [value]
        names = (str(keyword.arg) for keyword in self.node.keywords)
        return args, dict(zip(names, parts[first_named:]))


class Outline(NamedTuple):
    dtype: torch.dtype
    device: torch.device


def outline(x: Any, plan: Planning) -> Outline | None:
    """Of a tensor or a step, if a kernel could take it as an operand.

    A step that no kernel takes is computed now, since its value may well be such a tensor.
    """
    if type(x) is Node and not x.is_computed and (facts := plan.facts(x)):
        first = outline(facts.operands[0], plan)
        return first and Outline(facts.dtype, first.device)
    x = plan.value(x)
    return Outline(x.dtype, x.device) if is_addressable(x) and x.dtype in FLOATS else None


def preview(x: Any, plan: Planning) -> Any:
    """`Site.preview`, or the value itself where that is not to be had."""
    facts = plan.facts(x) if type(x) is Node and not x.is_computed else None
    found = facts and x.site.preview(facts, plan)
    return plan.value(x) if found is None else found


def positional(arguments: Sequence[ast.expr]) -> list[ast.expr]:
    """Those before the first `*`."""
    return list(takewhile(lambda argument: not isinstance(argument, ast.Starred), arguments))


def call_parts(first: ast.expr, call: ast.Call) -> list[ast.expr]:
    return [first, *call.args, *(keyword.value for keyword in call.keywords)]


def keyword_names(call: ast.Call) -> set[str | None]:
    """None stands for a `**`."""
    return {keyword.arg for keyword in call.keywords}


def is_unary(call: ast.Call) -> bool:
    return len(positional(call.args)) == len(call.args) == 1
