"""Turns a forward into its syntax tree, and an edited tree back into a function."""

from __future__ import annotations

import ast
import dis
import inspect
from collections.abc import Iterable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, cast

from .report import Skip

# Python picks among these by what the rest of the file imports, to the same effect.
_PADDING = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "CALL_METHOD": "CALL_FUNCTION"}


def multiplies(function: Any) -> bool:
    """Far quicker to learn than anything that needs the source."""
    steps = dis.get_instructions(function)
    return any(step.opname == "BINARY_MULTIPLY" or step.argrepr == "*" for step in steps)


def parse(function: Any) -> ast.FunctionDef:
    """Raises `Skip` unless the tree is certainly that of the code which runs."""
    if not isinstance(function, FunctionType) or function.__closure__:
        raise Skip("its forward is decorated, or calls super()")
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        # Dedenting would change any string that spans lines.
        indented = lines[0][0].isspace()
        tree = ast.parse("if True:\n" * indented + "".join(lines))
        ast.increment_lineno(tree, first - 1 - indented)
        definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        compiled = _compile(definition, function, ())
    except (OSError, SyntaxError, StopIteration) as error:
        raise Skip("the source of its forward is not available") from error
    if _instructions(compiled) != _instructions(function.__code__):
        raise Skip("the source of its forward is not the code that runs")
    return definition


def build(definition: ast.FunctionDef, original: Any, helpers: Mapping[str, Any]) -> FunctionType:
    """`original` with the body of `definition`, which may call `helpers` by their names."""
    code = _compile(definition, original, helpers)
    closure = tuple(CellType(helpers[name]) for name in code.co_freevars)
    function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


def _compile(definition: ast.FunctionDef, original: Any, free_names: Iterable[str]) -> CodeType:
    tree = ast.parse(f"def scope({', '.join(free_names)}): pass")
    cast(ast.FunctionDef, tree.body[0]).body = [definition]
    code = compile(ast.fix_missing_locations(tree), original.__code__.co_filename, "exec")
    for name in ("scope", definition.name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    return [
        (_SYNONYMS.get(step.opname, step.opname), _operand(step))
        for step in dis.get_instructions(code)
        if step.opname not in _PADDING
    ]


def _operand(step: dis.Instruction) -> Any:
    if isinstance(step.argval, CodeType):
        return _instructions(step.argval)
    return None if step.opcode in dis.hasjrel else step.argval
