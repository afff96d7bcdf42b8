"""Finds every way in which a pattern can end at a term."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..run.fusion import Fusion, Leaf, Link
from .patterns import TENSOR_ROLES, Node, Pattern
from .values import Term


class Tree(NamedTuple):
    """A node of the pattern, and its term. That is None for a tensor, or a cast on the way."""

    node: Node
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


def _trees(node: Node, terms: Sequence[Term]) -> Iterator[Tree]:
    if node.kind in TENSOR_ROLES:
        yield Tree(node, None)
    for term in terms:
        if term.site.kind == "cast":
            yield from (Tree(node, term, (tree,)) for tree in _trees(node, term.operands[0]))
        elif term.site.kind == node.kind:
            commutes = node.kind in ("add", "mul")
            for order in (node.operands, node.operands[::-1])[: 1 + commutes]:
                for operands in itertools.product(*map(_trees, order, term.operands)):
                    yield Tree(node, term, operands)


def _flatten(pattern: Pattern, root: Tree) -> Match | None:
    """None if the model needs a value that the kernel would not keep."""
    fusion = Fusion(pattern.rule, "")
    terms: list[Term] = []
    labels: dict[str, str] = {}

    def add(tree: Tree, parent: int, position: int) -> bool:
        node, term, index = tree.node, tree.term, len(terms)
        if term is None:
            fusion.leaves.append(Leaf(parent, position, str(node.name), node.kind))
            return True
        if term.site.kind == "cast":
            if pattern.rule.is_exact:  # It has no probe, which would see what the cast does.
                return False
        elif node.name is not None:
            fusion.roles.append((node.name, index))
            labels.update({node.name: term.label} if term.label else {})
        terms.append(term)
        if index > 0:
            fusion.links.append(Link(parent, position, term.site))
            if term.is_shared_by(terms[parent].site):
                if node != pattern.kept or fusion.kept is not None:
                    return False
                fusion.kept, fusion.kept_escapes = index, term.escapes
        return all(add(operand, index, i) for i, operand in enumerate(tree.operands))

    if not add(root, 0, 0):
        return None
    fusion.label = pattern.result.text(labels)
    return Match(fusion, terms)
