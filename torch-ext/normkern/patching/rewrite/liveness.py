"""Which variables may still be read. When in doubt, a variable may."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from . import syntax


class Later(NamedTuple):
    """The variables that may be read after a statement, by the way in which it is left."""

    after: frozenset[str] = frozenset()
    after_a_jump: frozenset[str] = frozenset()  # A `break` or a `continue`.
    after_a_return: frozenset[str] = frozenset()  # A helper hands these back to its caller.

    def before(self, node: ast.stmt) -> frozenset[str]:
        if isinstance(node, ast.If):
            branches = self.before_all(node.body) | self.before_all(node.orelse)
            return branches.union(syntax.loaded_names(node.test))
        if isinstance(node, (ast.Break, ast.Continue)):
            return self.after_a_jump
        if blocks := syntax.blocks(node):
            header = (name for e in syntax.expressions(node) for name in syntax.loaded_names(e))
            start = self._replace(after=frozenset())
            return self.after.union(header, *map(start.before_all, blocks))
        return self.past(node).union(syntax.loaded_names(node))

    def before_all(self, block: Sequence[ast.stmt]) -> frozenset[str]:
        return self.of_each(block)[0].before(block[0]) if block else self.after

    def of_each(self, block: Sequence[ast.stmt]) -> list[Later]:
        found = [self]
        for node in reversed(block[1:]):
            found.append(self._replace(after=found[-1].before(node)))
        return found[::-1]

    def past(self, node: ast.stmt) -> frozenset[str]:
        """Those whose present values may be read once a simple statement has run."""
        if isinstance(node, (ast.Return, ast.Raise)):
            return self.after_a_return
        targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        names = (name for t in targets for name in getattr(t, "elts", [t]))
        stored = {name.id for name in names if isinstance(name, ast.Name)}
        return self.after - (stored if getattr(node, "value", 0) else set())

    def inside(self, node: ast.stmt) -> Later:
        """For the blocks of a loop, a `with` or a `try`."""
        if isinstance(node, ast.With):
            return self
        anywhere = self.before(node) | self.after_a_jump
        return self._replace(after=anywhere, after_a_jump=anywhere)
