"""Turns a rule's pattern into trees, by running it on symbols."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..rules import RULES
from ..rules.rule import Layout, Rule
from ..steps import Add, Mul, PlusOne, Site


@dataclass(frozen=True)
class Symbol:
    """A tensor or a step in a pattern. `name` is the rule's variable, if it is one."""

    kind: Layout | type[Site[Any]]
    name: str | None = None
    operands: tuple[Symbol, ...] = ()

    def __call__(self, *operands: Symbol) -> Symbol:
        return Symbol(self.kind, self.name, operands)

    def __add__(self, other: Symbol) -> Symbol:
        is_bare_one = self.kind is PlusOne and not self.operands
        return self(other) if is_bare_one else Symbol(Add, None, (self, other))

    def __mul__(self, other: Symbol) -> Symbol:
        return Symbol(Mul, None, (self, other))

    def text(self, labels: dict[str, str]) -> str:
        parts = [operand.text(labels) for operand in self.operands]
        if self.name is None:
            return (" + " if self.kind is Add else " * ").join(parts)
        if self.kind is PlusOne:
            return f"(1 + {parts[0]})"
        name = labels.get(self.name, self.name.removeprefix("other_"))
        return f"{name}({', '.join(parts)})" if parts else name


class Pattern(NamedTuple):
    rule: type[Rule]
    result: Symbol
    kept: Symbol | None


@functools.cache
def patterns() -> list[Pattern]:
    return [pattern for rule in RULES for pattern in _of_rule(rule)]


def _of_rule(rule: type[Rule]) -> list[Pattern]:
    """One for each choice of its optional variables."""
    variables = rule.variables()
    choices = (
        [Symbol(kind, name), *[None] * is_optional]
        for name, (kind, is_optional) in variables.items()
    )
    found = []
    for symbols in itertools.product(*choices):
        instance = rule()
        vars(instance).update(zip(variables, symbols))
        results: Any = instance.pattern()
        found.append(Pattern(rule, *(results if type(results) is tuple else (results, None))))
    return list(dict.fromkeys(found))
