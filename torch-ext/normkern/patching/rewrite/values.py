"""What the dataflow knows of each variable, and of who reads the results of sites."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..steps import Cast, Site

# Of the casts that a variable may hold after an `if`, only the latest are followed.
_MOST_CASTS = 3


@dataclass(eq=False)
class Reader:
    """An expression that reads a value, and the sites to which it may hand that value."""

    sites: set[Site[Any]] = field(default_factory=set)


@dataclass(eq=False)
class Term:
    """The result of a site. Each operand lists the terms that it can be, on one path or another."""

    site: Site[Any]
    operands: Sequence[Sequence[Term]] = ()
    escapes: bool = False  # Something reads it that is not a site.
    sharers: set[Reader] = field(default_factory=set)  # Those that are not its only reader.

    def is_shared_by(self, site: Site[Any]) -> bool:
        return any(site in reader.sites for reader in self.sharers)

    def let_escape(self) -> None:
        if self.escapes:
            return
        self.escapes = True
        # A cast to the dtype that a tensor has returns that very tensor.
        for operand in self.operands[0] if type(self.site) is Cast else ():
            operand.let_escape()


UNKNOWN, NUMBER = (Term(Site(ast.Constant(None), (), ())) for _ in range(2))
# The terms that an expression can be, and for each the readers that it may have had so far.
Value = dict[Term, frozenset[Reader]]


def unread(*terms: Term) -> Value:
    return dict.fromkeys(terms, frozenset())


def either(*values: Value) -> Value:
    result: Value = {}
    for value in values:
        for term, readers in value.items():
            result[term] = result.get(term, readers) | readers
    casts = sorted((t for t in result if type(t.site) is Cast), key=lambda t: t.site.order)
    for term in casts[:-_MOST_CASTS]:
        del result[term]
        term.let_escape()
    return result


class Variables(dict[str, Value]):
    """At one point of a function."""

    def value(self, name: str) -> Value:
        return dict(self.get(name) or unread(UNKNOWN))

    def read(self, value: Value, reader: Reader | None = None) -> list[Term]:
        reader = reader or Reader()
        for term, earlier in value.items():
            if term is UNKNOWN or term is NUMBER:
                continue
            if earlier:
                term.sharers |= {*earlier, reader}
            if not reader.sites:
                term.let_escape()
            for held in self.values():
                if term in held:
                    held[term] |= {reader}
        return list(value)

    def branch(self) -> Variables:
        return Variables({name: self.value(name) for name in self})

    @staticmethod
    def merged(ends: Sequence[Variables]) -> Variables:
        names = dict.fromkeys(name for end in ends for name in end)
        return Variables({name: either(*(end.value(name) for end in ends)) for name in names})
