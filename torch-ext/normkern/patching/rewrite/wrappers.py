"""Tells whether a decorator's wrapper does nothing with its arguments but pass them on."""

from __future__ import annotations

import ast
from types import CellType, FunctionType
from typing import Any

from . import source


def only_passes_on(wrapper: FunctionType) -> bool:
    """Of those in its `*args` and `**kwargs`, in place. It may also print or rename them."""
    tree = source.parse(wrapper)
    packs = {each.arg for each in (tree.args.vararg, tree.args.kwarg) if each is not None}
    positional = [each.arg for each in (*tree.args.posonlyargs, *tree.args.args)]
    positional += [f"*{tree.args.vararg.arg}"] if tree.args.vararg else []
    cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or ())
    inner = wrapper.__wrapped__  # type: ignore[attr-defined]
    callees = {name for name, cell in cells if cell != CellType() and cell.cell_contents is inner}
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def is_harmless(use: ast.AST) -> bool:
        parent: Any = parents[use]
        if isinstance(parent, ast.Starred) or (isinstance(parent, ast.keyword) and not parent.arg):
            call: Any = parents[parent]
            is_inner = getattr(getattr(call, "func", None), "id", None) in callees
            return is_inner and list(map(ast.unparse, call.args)) == positional
        if isinstance(parent, ast.Attribute) and parent.attr == "pop":
            statement = parents[parents[parent]]
            targets = getattr(statement, "targets", [])
            is_renaming = bool(targets) and all(map(is_in_a_pack, targets))
            return is_renaming or isinstance(statement, ast.Expr)
        if isinstance(parent, ast.Subscript) and not isinstance(parent.ctx, ast.Load):
            return is_in_a_pack(parent)
        while isinstance(parent, (ast.Subscript, ast.Attribute)):
            parent = parents[parent]
        return isinstance(parent, (ast.Compare, ast.FormattedValue))

    def is_in_a_pack(target: ast.AST) -> bool:
        return isinstance(target, ast.Subscript) and getattr(target.value, "id", None) in packs

    uses = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in packs)
    return bool(callees) and all(map(is_harmless, uses))
