"""Decides whether a call's result can be left for a later product to compute.

Fusing puts off `act(gate)` or `norm(x)` until the other operands are there. That is safe if
nothing else reads the result, and nothing changes the argument in the meantime.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from .expressions import dotted_name


def temporaries(
    function: ast.FunctionDef,
) -> Iterator[tuple[ast.Assign, list[ast.Name], list[ast.stmt]]]:
    """Each `name = ...` of the body, all reads of that value, and the statements up to the last."""
    if any(
        isinstance(n, (ast.Lambda, ast.FunctionDef)) for s in function.body for n in ast.walk(s)
    ):
        return
    for index, statement in enumerate(function.body):
        if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
            continue
        target = statement.targets[0]
        if isinstance(target, ast.Name):
            reads, span = _lifetime(target.id, function.body[index + 1 :])
            if reads and all(isinstance(s, (ast.Assign, ast.Return)) for s in span):
                yield statement, reads, span


def may_change(argument: ast.expr, meanwhile: Iterable[ast.AST], owner: str) -> bool:
    """Whether evaluating `meanwhile` might write to the tensor that `argument` gave."""
    # A child's result is a new tensor. Anything else may be a view of the variables in it.
    aliases = set() if _calls_child(argument, owner) else _variables(argument) - {owner}
    for node in (node for tree in meanwhile for node in ast.walk(tree)):
        if isinstance(node, (ast.Subscript, ast.Attribute)) and isinstance(node.ctx, ast.Store):
            return True
        if isinstance(node, ast.Call):
            in_place = isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_")
            if in_place or any(keyword.arg in ("out", "inplace") for keyword in node.keywords):
                return True
            if any(
                aliases & _handed_over(a) for a in (*node.args, *(k.value for k in node.keywords))
            ):
                return True
    return False


def _lifetime(name: str, statements: list[ast.stmt]) -> tuple[list[ast.Name], list[ast.stmt]]:
    reads: list[ast.Name] = []
    span: list[ast.stmt] = []
    for index, statement in enumerate(statements):
        mentions = [n for n in ast.walk(statement) if isinstance(n, ast.Name) and n.id == name]
        if mentions and not isinstance(statement, (ast.Assign, ast.Return)):
            return [], []
        loads = [mention for mention in mentions if isinstance(mention.ctx, ast.Load)]
        if loads:
            reads, span = reads + loads, statements[: index + 1]
        if len(loads) < len(mentions):
            targets = statement.targets if isinstance(statement, ast.Assign) else []
            rebinds = any(target in mentions for target in targets)
            return (reads, span) if rebinds else ([], [])
    return reads, span


def _calls_child(node: ast.expr, owner: str) -> bool:
    return isinstance(node, ast.Call) and (dotted_name(node.func) or "").startswith(f"{owner}.")


def _variables(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _handed_over(argument: ast.expr) -> set[str]:
    is_query = isinstance(argument, ast.Attribute) and argument.attr in ("dtype", "device", "shape")
    return set() if is_query else _variables(argument)
