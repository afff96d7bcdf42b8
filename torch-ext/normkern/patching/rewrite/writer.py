"""Collects the statements of a generated function, and frees their temporary variables."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..._plans.generated import Namespace
from . import syntax

_MARK = "_normkern_placeholder_"
_NAMING = ("id", "arg", "name", "asname")  # The fields in which a tree may name a variable.


class Writer:
    """Each statement gets the line of the model's code for which it stands.

    So a traceback, a debugger or a coverage tool sees only lines that the stock code would run.
    """

    def __init__(self, tree: ast.FunctionDef) -> None:
        words = (getattr(n, key, None) for n in ast.walk(tree) for key in _NAMING)
        self.names = Namespace(word for word in words if isinstance(word, str))
        self.block: list[ast.stmt] = []
        self.place: ast.AST = tree.body[-1]
        self.temporaries: set[str] = set()

    def temporary(self, hint: str) -> str:
        name = self.names.fresh(f"_{hint.lstrip('_')}")
        self.temporaries.add(name)
        return name

    def temporaries_in(self, *nodes: ast.AST) -> list[str]:
        names = (name for node in nodes for name in syntax.loaded_names(node))
        return [name for name in dict.fromkeys(names) if name in self.temporaries]

    def expression(self, template: str, **parts: Any) -> ast.expr:
        return self._filled(ast.parse(template.replace("$", _MARK), mode="eval").body, parts)

    def line(self, template: str, **parts: Any) -> None:
        """Each `$name` stands for one of `parts`: an expression, a variable's name or an object."""
        self.block.append(self._filled(ast.parse(template.replace("$", _MARK)).body[0], parts))

    def add(self, statement: ast.stmt) -> None:
        self.block.append(self._located(statement))

    def free(self, temporaries: Iterable[str]) -> None:
        """The stock code would have dropped these values from its stack by now."""
        if names := ", ".join(temporaries):
            self.line(f"del {names}")

    @contextmanager
    def inside(self, block: list[ast.stmt]) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        outer, self.place = self.place, node if hasattr(node, "lineno") else self.place
        yield
        self.place = outer

    @contextmanager
    def only_if(self, test: ast.expr) -> Iterator[None]:
        statement = self._located(ast.If(test, [], []))
        with self.inside(statement.body):
            yield
        self.block += [statement] if statement.body else []

    def _filled(self, tree: Any, parts: dict[str, Any]) -> Any:
        replacements: dict[ast.AST, ast.expr] = {}
        for node in ast.walk(tree):
            for field in ("lineno", "col_offset", "end_lineno", "end_col_offset"):
                vars(node).pop(field, None)
            if isinstance(node, ast.Name) and node.id.startswith(_MARK):
                part = parts[node.id.removeprefix(_MARK)]
                if not isinstance(part, ast.AST):
                    part = ast.Name(part if type(part) is str else self.names.name(part), node.ctx)
                replacements[node] = part
        return self._located(syntax.replaced(tree, replacements))

    def _located(self, tree: Any) -> Any:
        place: Any = self.place
        end = place.end_col_offset if place.end_lineno == place.lineno else place.col_offset
        node: Any
        for node in ast.walk(tree):
            if "lineno" in node._attributes and not hasattr(node, "lineno"):
                node.lineno, node.col_offset = place.lineno, place.col_offset
                node.end_lineno, node.end_col_offset = place.lineno, end
        return tree
