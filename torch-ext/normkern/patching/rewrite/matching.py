"""Finds every way in which a pattern can end at a term."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..fusing.fusion import Fusion, Leaf, Link
from ..rules.rule import Layout
from ..steps import Cast
from .patterns import Pattern, Symbol
from .values import Term

# Wan has two in a row. Each that is optional doubles the ways in which a pattern can match.
_MOST_CASTS = 3


class Tree(NamedTuple):
    """A symbol of the pattern, and its term. That is None for a tensor, or a cast on the way."""

    symbol: Symbol
    term: Term | None
    operands: tuple[Tree, ...] = ()


class Match(NamedTuple):
    fusion: Fusion
    terms: list[Term]  # In the order of the fusion's steps.


def matches(pattern: Pattern, last: Term) -> Iterator[Match]:
    for tree in _trees(pattern.result, [last]):
        match = _flatten(pattern, tree)
        if match is not None:
            yield match


def _trees(symbol: Symbol, terms: Sequence[Term], casts: int = 0) -> Iterator[Tree]:
    if isinstance(symbol.kind, Layout):
        yield Tree(symbol, None)
    for term in terms:
        if type(term.site) is Cast and casts < _MOST_CASTS:
            inside = _trees(symbol, term.operands[0], casts + 1)
            yield from (Tree(symbol, term, (tree,)) for tree in inside)
        elif type(term.site) is symbol.kind:
            for order in (symbol.operands, symbol.operands[::-1])[: 1 + term.site.commutes]:
                for operands in itertools.product(*map(_trees, order, term.operands)):
                    yield Tree(symbol, term, operands)


def _flatten(pattern: Pattern, root: Tree) -> Match | None:
    """None if the model needs a value that the kernel would not keep."""
    fusion = Fusion(pattern.rule, "")
    terms: list[Term] = []
    labels: dict[str, str] = {}

    def add(tree: Tree, parent: int, position: int) -> bool:
        symbol, term, index = tree.symbol, tree.term, len(terms)
        if term is None:
            assert isinstance(symbol.kind, Layout)
            fusion.leaves.append(Leaf(parent, position, str(symbol.name), symbol.kind))
            return True
        if type(term.site) is Cast:
            if pattern.rule.is_exact:  # It has no probe, which would see what the cast does.
                return False
        elif symbol.name is not None:
            fusion.roles.append((symbol.name, index))
            labels.update({symbol.name: term.site.label} if term.site.label else {})
        terms.append(term)
        if index > 0:
            fusion.links.append(Link(parent, position, term.site))
            if term.is_shared_by(terms[parent].site):
                if symbol != pattern.kept or fusion.kept is not None:
                    return False
                fusion.kept, fusion.kept_escapes = index, term.escapes
        return all(add(operand, index, i) for i, operand in enumerate(tree.operands))

    if not add(root, 0, 0):
        return None
    fusion.label = pattern.result.text(labels)
    return Match(fusion, terms)
