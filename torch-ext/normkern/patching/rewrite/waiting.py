"""Which variables may hold a step at each point, and the code that computes those steps.

Two things keep that code right, whatever the dataflow has found. Every read of such a variable
computes its step first. And every step is computed before anything that could have an effect.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from ..._plans.cache import Plans
from ..._plans.step import Step
from ..fusing import effects
from ..fusing.planner import Fusions, Planner
from ..steps import ActivationCall, Site
from . import syntax
from .writer import Writer

Goal = Callable[[Planner], list[Any]]
Key = TypeVar("Key")


@dataclass(frozen=True, eq=False)
class Held:
    """A value that may be a step. Variables that are aliases share one."""

    last: frozenset[Site[Any]]  # What it may be.
    sites: frozenset[Site[Any]]  # Those, and all that may be waiting inside it.
    operands: tuple[Held, ...] = ()  # They are certainly computed when it is.

    def with_operands(self) -> set[Held]:
        found, waiting = set(), [self]
        while waiting:
            if (held := waiting.pop()) not in found:
                found.add(held)
                waiting += held.operands
        return found


Holders = dict[str, Held]


def merged(first: dict[Key, Held], second: dict[Key, Held]) -> dict[Key, Held]:
    """After two branches."""
    if not (first and second):
        return first or second
    pairs = {name: (first.get(name), second.get(name)) for name in {**first, **second}}
    joined = {pair: _either(*pair) for pair in pairs.values()}
    return {name: joined[pair] for name, pair in pairs.items()}


def _either(first: Held | None, second: Held | None) -> Held:
    both = [held for held in (first, second) if held is not None]
    if first is second:
        return both[0]
    return Held(both[0].last | both[-1].last, both[0].sites | both[-1].sites)


class Waiting:
    def __init__(self, writer: Writer, owner: str, fusions: Fusions, plans: list[Plans]) -> None:
        self.holders: Holders = {}
        # The variables with the results of layers that were run ahead of their calls. Those are
        # dropped wherever steps are settled.
        self.ahead: list[str] = []
        # The variables that may be read later: after this statement, and in the rest of it.
        self.read_later: frozenset[str] = frozenset()
        self.mentions: Counter[str] = Counter()
        self._writer, self._owner, self._fusions, self._plans = writer, owner, fusions, plans

    def __bool__(self) -> bool:
        """Whether anything depends on what has effects."""
        return bool(self.holders or self.ahead)

    def drop_ahead(self) -> None:
        for name in self.ahead:
            self._writer.line(f"{name} = None")

    def held_by(self, node: ast.AST) -> Held | None:
        return self.holders.get(node.id) if isinstance(node, ast.Name) else None

    def is_live(self, name: str) -> bool:
        return name in self.read_later or self.mentions[name] > 0

    def drop_dead(self, besides: str | None = None) -> None:
        """A step that nothing will read must not keep its operands alive."""
        for name in [n for n in self.holders if n != besides and not self.is_live(n)]:
            del self.holders[name]
            if name not in self._writer.temporaries:
                self._writer.line(f"{name} = None")

    def compute(self, names: Iterable[str]) -> None:
        """Before code that reads those variables."""
        self._compute_if_waiting(names, "compute", Planner.compute)

    def settle(self) -> None:
        """Before code that may have any effect."""
        self.drop_ahead()
        self._compute_if_waiting(filter(self.is_live, self.holders), "settle", Planner.interrupt)

    def settle_for_a_call(self) -> None:
        """The same, but an activation goes on waiting if the callee cannot reach its input."""
        self.drop_ahead()
        live = {name: held for name, held in self.holders.items() if self.is_live(name)}
        activations = [n for n, h in live.items() if {*map(type, h.last)} == {ActivationCall}]
        others = (name for name in live if name not in activations)
        self._compute_if_waiting(others, "settle", Planner.interrupt)
        for name in filter(self.holders.__contains__, activations):
            test = self._writer.expression(
                f"$isinstance({name}, $Step) and not $is_private($owner, {name})",
                isinstance=isinstance,
                Step=Step,
                is_private=effects.is_private,
                owner=self._owner,
            )
            with self._writer.only_if(test):
                self._run_on([name], "settle", lambda planner: planner.interrupt(1))

    def settle_unless(self, test: ast.expr) -> None:
        """For a call that is harmless if `test` is true."""
        before = dict(self.holders)
        with self._writer.only_if(syntax.negated(test)):
            self.settle_for_a_call()
        self.holders = before

    def run(
        self, targets: list[str], values: list[ast.expr], others: list[str], hint: str, goal: Goal
    ) -> None:
        """Writes the call of a new cache of plans. `others` get their new values too."""
        fusions, writer = self._fusions, self._writer
        plans = Plans(lambda recording, variables: goal(Planner(fusions, recording, variables)))
        self._plans.append(plans)
        plans.name = writer.names.name(plans, f"{hint}_{len(self._plans)}")
        call: Any = writer.expression(f"{plans.name}.run({self._owner})")
        call.args += [*values, *(ast.Name(name, ast.Load()) for name in others)]
        writer.line(f"({', '.join([*targets, *others])},) = $call", call=call)

    def sharing(self, sites: Iterable[Site[Any]], besides: Iterable[str] = ()) -> list[str]:
        """The live variables that may hold one of those steps, or have it as an operand."""
        sites, besides = set(sites), set(besides)
        names = (name for name in self.holders if name not in besides and self.is_live(name))
        return [name for name in names if not sites.isdisjoint(self.holders[name].sites)]

    def mark_computed(self, values: Iterable[Held]) -> None:
        done = set().union(*(held.with_operands() for held in values))
        self.holders = {name: held for name, held in self.holders.items() if held not in done}

    def _compute_if_waiting(
        self, names: Iterable[str], hint: str, method: Callable[[Planner, int], list[Any]]
    ) -> None:
        wanted = [name for name in dict.fromkeys(names) if name in self.holders]
        if not wanted:
            return
        tests = " or ".join(f"$isinstance({name}, $Step)" for name in wanted)
        with self._writer.only_if(self._writer.expression(tests, isinstance=isinstance, Step=Step)):
            self._run_on(wanted, hint, lambda planner: method(planner, len(wanted)))
        self.mark_computed([self.holders[name] for name in wanted])

    def _run_on(self, wanted: list[str], hint: str, goal: Goal) -> None:
        others = self.sharing((s for name in wanted for s in self.holders[name].sites), wanted)
        self.run(wanted, [ast.Name(name, ast.Load()) for name in wanted], others, hint, goal)
