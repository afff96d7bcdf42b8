"""Turns a rule's pattern into trees, by running it on symbols."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..rules import RULES, Rule

TENSOR_ROLES = ("rows", "factor", "heads", "planes")
_SIGNS = {"add": "+", "mul": "*"}


@dataclass(frozen=True)
class Node:
    """`kind` is that of a site, or a tensor's role. `name` is the rule's variable, if it is one."""

    kind: str
    name: str | None = None
    operands: tuple[Node, ...] = ()

    def __call__(self, *operands: Node) -> Node:
        return Node(self.kind, self.name, operands)

    def __add__(self, other: Node) -> Node:
        is_bare_one = self.kind == "one" and not self.operands
        return self(other) if is_bare_one else Node("add", None, (self, other))

    def __mul__(self, other: Node) -> Node:
        return Node("mul", None, (self, other))

    def text(self, labels: dict[str, str]) -> str:
        parts = [operand.text(labels) for operand in self.operands]
        if self.name is None:
            return f" {_SIGNS[self.kind]} ".join(parts)
        if self.kind == "one":
            return f"(1 + {parts[0]})"
        name = labels.get(self.name, self.name.removeprefix("other_"))
        return f"{name}({', '.join(parts)})" if parts else name


class Pattern(NamedTuple):
    rule: type[Rule]
    result: Node
    kept: Node | None


@functools.cache
def patterns() -> list[Pattern]:
    return [pattern for rule in RULES for pattern in _of_rule(rule)]


def _of_rule(rule: type[Rule]) -> list[Pattern]:
    """One for each choice of its optional variables."""
    roles = {
        name: annotation.split()[0].lower()
        for cls in rule.__mro__[: rule.__mro__.index(Rule)]
        for name, annotation in vars(cls).get("__annotations__", {}).items()
    }
    choices = (
        [Node(role, name), *([None] if hasattr(rule, name) else [])] for name, role in roles.items()
    )
    found = []
    for symbols in itertools.product(*choices):
        instance = rule()
        vars(instance).update(zip(roles, symbols))
        results: Any = instance.pattern()
        found.append(Pattern(rule, *(results if type(results) is tuple else (results, None))))
    return list(dict.fromkeys(found))
