"""Questions about a syntax tree that need nothing but the tree."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, *COMPREHENSIONS)


def captured_names(function: ast.FunctionDef) -> set[str]:
    """Those that other code or a handler can read, or that change within an expression."""
    names: set[str] = set()
    node: Any
    for node in (node for statement in function.body for node in ast.walk(statement)):
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            names.update(node.names)
        elif isinstance(node, ast.NamedExpr):
            names.add(node.target.id)
        elif type(node).__name__ in ("Try", "TryStar"):
            names.update(stored_names(node))
        elif isinstance(node, SCOPES):
            names |= _outer_names(node)
    return names


def _outer_names(scope: ast.AST) -> set[str]:
    names = {node.id for node in ast.walk(scope) if isinstance(node, ast.Name)}
    if not isinstance(scope, (ast.FunctionDef, ast.Lambda)):
        return names
    header = [scope.args, *getattr(scope, "decorator_list", ())]
    in_header = {n.id for part in header for n in ast.walk(part) if isinstance(n, ast.Name)}
    return names - {argument.arg for argument in scope.args.args} | in_header


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements that run as part of this one."""
    if isinstance(node, SCOPES):
        return []
    clauses = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    found = (getattr(c, field, None) for c in clauses for field in ("body", "orelse", "finalbody"))
    return [block for block in found if block]


def fill_empty_blocks(tree: ast.AST) -> None:
    """Some statements, such as `x = x`, generate no code."""
    node: Any
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and not (node.handlers or node.finalbody):
            node.finalbody = [ast.Pass()]
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]


def expressions(node: ast.AST) -> Iterator[ast.expr]:
    """Those directly inside it, and not in a block or a scope of their own."""
    if not isinstance(node, SCOPES):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, (ast.expr, ast.stmt)):
                yield from expressions(child)
            elif isinstance(child, ast.expr) and not _is_stored_name(child):
                yield child


def stored_names(node: ast.stmt) -> list[str]:
    """Those that it assigns or deletes. A function that it defines has variables of its own."""
    if isinstance(node, ast.AnnAssign) and node.value is None:
        return []
    return [name.id for name in running_nodes(node) if _is_stored_name(name)]  # type: ignore[attr-defined]


def assigns_anywhere(function: ast.FunctionDef, name: str) -> bool:
    return any(_is_stored_name(n) and getattr(n, "id", None) == name for n in ast.walk(function))


def deleted_names(node: ast.stmt) -> set[str]:
    """The end of an `except ... as name` deletes that name too."""
    nodes = list(running_nodes(node))
    caught = {n.name for n in nodes if isinstance(n, ast.ExceptHandler) and n.name}
    return caught | {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Del}


def _is_stored_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)


def plain_assignments(node: ast.stmt) -> list[tuple[ast.Name, ast.expr]]:
    """The pairs in `a = x` or `a, b = x, y`. Any other statement has none."""
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        target, value = node.targets[0], node.value
    elif isinstance(node, ast.AnnAssign) and node.value is not None:
        target, value = node.target, node.value
    else:
        return []
    pairs = [(target, value)]
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        pairs = list(zip(target.elts, value.elts)) if len(target.elts) == len(value.elts) else []
    plain = [(t, v) for t, v in pairs if isinstance(t, ast.Name) and not isinstance(v, ast.Starred)]
    return plain if len(plain) == len(pairs) else []


def unpacked_names(node: ast.stmt) -> list[str]:
    """Those on the left of `a, b = f(x)`. Any other statement has none."""
    if isinstance(node, ast.Assign) and len(node.targets) == 1 and type(node.value) is ast.Call:
        return names_in_tuple(node.targets[0])
    return []


def names_in_tuple(node: ast.expr | None) -> list[str]:
    """None, unless it is a tuple of nothing but names."""
    items = node.elts if isinstance(node, ast.Tuple) else []
    names = [item.id for item in items if isinstance(item, ast.Name)]
    return names if len(names) == len(items) else []


def tested_for_presence(test: ast.expr) -> ast.expr | None:
    """The `x` of `x is not None`."""
    if isinstance(test, ast.Compare) and [type(op) for op in test.ops] == [ast.IsNot]:
        return test.left if getattr(test.comparators[0], "value", ...) is None else None
    return None


def writes(node: ast.stmt) -> bool:
    """Whether the statement itself changes an object, and not only a variable."""
    if isinstance(node, ast.FunctionDef):
        return bool(node.decorator_list)
    targets = (n for n in ast.walk(node) if isinstance(n, (ast.Attribute, ast.Subscript)))
    return isinstance(node, (ast.AugAssign, ast.ClassDef)) or any(
        not isinstance(t.ctx, ast.Load) for t in targets
    )


def only_peeks(node: ast.AST) -> bool:
    """Whether it asks of a variable only what is known of a step before it has a value."""
    return is_none_test(node) or (
        isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Load)
        and isinstance(node.value, ast.Name)
        and node.attr in ("dtype", "device")
    )


def is_none_test(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare) and isinstance(node.left, ast.Name) and len(node.ops) == 1:
        is_none = getattr(node.comparators[0], "value", ...) is None
        return is_none and isinstance(node.ops[0], (ast.Is, ast.IsNot))
    return False


def running_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """All of the tree, but for the bodies of the functions that it defines."""
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        body = node.body if isinstance(node, (ast.FunctionDef, ast.Lambda)) else []
        later = body if isinstance(body, list) else [body]
        waiting += reversed([child for child in ast.iter_child_nodes(node) if child not in later])


def loaded_names(node: ast.AST) -> list[str]:
    """Once for each mention. Deleting or incrementing a variable needs its value too."""
    names = []
    for inside in running_nodes(node):
        if isinstance(inside, ast.AugAssign) and isinstance(inside.target, ast.Name):
            names.append(inside.target.id)
        elif isinstance(inside, ast.Name) and not isinstance(inside.ctx, ast.Store):
            names.append(inside.id)
    return names


def evaluated_parts(node: ast.AST) -> list[ast.expr]:
    """The expressions directly inside an expression, in the order of their evaluation."""
    children: Any = ast.iter_child_nodes(node)
    if isinstance(node, ast.Dict):
        children = (part for pair in zip(node.keys, node.values) for part in pair)
    parts: list[ast.expr] = []
    for child in children:
        items = child.elts if isinstance(child, ast.Tuple) else [child]
        if isinstance(child, ast.keyword) or any(isinstance(item, ast.Slice) for item in items):
            parts += evaluated_parts(child)  # It has no value of its own.
        elif isinstance(child, ast.expr) and not _is_stored_name(child):
            parts.append(child)
    return parts


def evaluated_first(node: ast.stmt, captured: set[str]) -> ast.expr | None:
    """The expression that a simple statement evaluates before anything else, if there is one."""
    if isinstance(node, ast.AugAssign):
        is_local = isinstance(node.target, ast.Name) and node.target.id not in captured
        return node.value if is_local else None
    return node.test if isinstance(node, ast.Assert) else getattr(node, "value", None)


def hint(node: ast.AST) -> str:
    """A word for the variable that holds its value."""
    if isinstance(node, ast.Call):
        return f"of_{hint(node.func)}"
    word = getattr(node, "attr", None) or getattr(node, "id", None)
    return word or type(getattr(node, "op", node)).__name__.lower()


def negated(test: ast.expr) -> ast.expr:
    if isinstance(test, ast.Compare) and [type(op) for op in test.ops] == [ast.Is]:
        return ast.Compare(test.left, [ast.IsNot()], test.comparators)
    return ast.UnaryOp(ast.Not(), test)


def is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def replaced(node: Any, replacements: Mapping[Any, ast.expr]) -> Any:
    """A copy of the tree, in which those nodes have been replaced."""
    if isinstance(node, list):
        return [replaced(item, replacements) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if node in replacements:
        return replacements[node]
    fields = {name: replaced(value, replacements) for name, value in ast.iter_fields(node)}
    return ast.copy_location(type(node)(**fields), node)


def is_number(node: ast.expr) -> bool:
    """Whether its spelling shows it to be a number or a shape."""
    node = node.value if isinstance(node, ast.Subscript) else node
    name = node.func if isinstance(node, ast.Call) else node
    counting = ("shape", "size", "ndim", "dim", "numel", "len", "int")
    is_count = getattr(name, "attr", getattr(name, "id", None)) in counting
    return isinstance(node, ast.Constant) or is_count
