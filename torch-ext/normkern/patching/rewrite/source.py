"""Turns a function into its syntax tree, and an edited tree back into a function."""

from __future__ import annotations
import __future__

import ast
import bisect
import dis
import functools
import inspect
import tokenize
from collections.abc import Iterable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, cast

from ..._probe.isolation import Skip
from ..._probe.tracers import is_compiled

# Python picks among these by what the rest of the file imports, to the same effect.
_PADDING = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "CALL_METHOD": "CALL_FUNCTION"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_READS_ITS_FRAME = {"locals", "globals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}
_READS_ITS_FRAME |= {"breakpoint", "set_trace"}
# The rewriter follows the syntax tree by recursion, and its time grows with the size of the tree.
_DEEPEST, _LARGEST = 80, 20_000
_TOO_LARGE = f"its {{}} is nested over {_DEEPEST} deep, or has over {_LARGEST} nodes of syntax"


def parse(function: FunctionType) -> ast.FunctionDef:
    """A new tree. Raises `Skip` unless it is certainly that of the code which runs."""
    code = function.__code__
    lines = _checked_source(code, code.co_filename)
    if isinstance(lines, str):
        raise Skip(lines.format(function.__name__))
    return _parse(*lines)


def build(
    tree: ast.FunctionDef, original: FunctionType, helpers: Mapping[str, Any]
) -> FunctionType:
    """`original` with the body of `tree`, which may use `helpers` by their names."""
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or ()))
    cells.update((name, CellType(helper)) for name, helper in helpers.items())
    code = _compile(tree, original.__code__, cells)
    return _copy(original, code, [cells[name] for name in code.co_freevars])


def expression_function(
    expression: ast.expr, parameters: Iterable[str], like: FunctionType
) -> FunctionType:
    """A traceback shows it under the name of `like`, and at the expression's own line."""
    tree = cast(ast.FunctionDef, ast.parse(f"def f({', '.join(parameters)}): pass").body[0])
    tree.name, tree.body = like.__code__.co_name, [ast.Return(expression)]
    for node in (tree, *tree.args.args, *tree.body):
        ast.copy_location(node, expression)
    return FunctionType(_compile(tree, like.__code__, ()), like.__globals__)


def layers(function: Any) -> list[Any]:
    """The wrappers that decorators have made, the outermost first, and then the function itself."""
    found = [function]
    while hasattr(found[-1], "__wrapped__") and found[-1].__wrapped__ not in found:
        found.append(found[-1].__wrapped__)
    return found


def rewrap(wrapper: Any, inner: FunctionType) -> FunctionType:
    """A copy of a decorator's wrapper, which calls `inner` in place of what it wraps."""
    if is_compiled(wrapper):
        raise Skip(f"its {inner.__name__} is compiled")
    cells = list(getattr(wrapper, "__closure__", None) or ())
    wrapping = [index for index, cell in enumerate(cells) if _holds(cell, wrapper.__wrapped__)]
    if not (inspect.isfunction(wrapper) and wrapping):
        raise Skip(f"its {inner.__name__} has a decorator that cannot be copied")
    for index in wrapping:
        cells[index] = CellType(inner)
    return _copy(wrapper, wrapper.__code__, cells)


def _holds(cell: CellType, value: Any) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _copy(original: FunctionType, code: CodeType, cells: list[CellType]) -> FunctionType:
    function = FunctionType(code, original.__globals__, None, original.__defaults__, tuple(cells))
    function.__kwdefaults__ = original.__kwdefaults__
    functools.update_wrapper(function, original)
    return function


@functools.cache
def _checked_source(code: CodeType, _filename: str) -> tuple[list[str], int] | str:
    """The lines and the number of the first, or why not. Code objects compare without the file."""
    if code.co_flags & _SUSPENDS or _READS_ITS_FRAME.intersection(code.co_names):
        return "its {} is a generator, or inspects its own variables"
    try:
        lines = inspect.getsourcelines(code)
        tree = _parse(*lines)
        if _is_too_large(tree):
            return _TOO_LARGE
        compiled = _compile(tree, code, code.co_freevars)
    except RecursionError:
        return _TOO_LARGE
    except (OSError, SyntaxError, StopIteration, ValueError, tokenize.TokenError):
        return "the source of its {} is not available"
    if _instructions(compiled) != _instructions(code):
        return "the source of its {} is not the code that runs"
    return lines


def _is_too_large(tree: ast.AST) -> bool:
    level, size = [tree], 0
    for _ in range(_DEEPEST):
        size += len(level)
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return bool(level) or size > _LARGEST


def _parse(lines: list[str], first: int) -> ast.FunctionDef:
    # Dedenting would change any string that spans lines.
    indented = lines[0][0].isspace()
    tree = ast.parse("if True:\n" * indented + "".join(lines))
    ast.increment_lineno(tree, first - 1 - indented)
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))


def _compile(tree: ast.FunctionDef, original: CodeType, free_names: Iterable[str]) -> CodeType:
    module = ast.parse(f"def scope({', '.join(free_names)}): pass")
    scope = cast(ast.FunctionDef, module.body[0])
    scope.body = [tree]
    if tree.name not in free_names:  # It would otherwise hide a global of the same name.
        scope.body.insert(0, ast.Global([tree.name]))
    flags = original.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, True)
    for name in ("scope", tree.name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    offsets = [step.offset for step in steps]

    def operand(step: dis.Instruction) -> Any:
        if isinstance(step.argval, CodeType):
            return _instructions(step.argval)
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return bisect.bisect_left(offsets, step.argval)
        # Up to Python 3.10, a nested function's qualified name is a constant of the outer one.
        return None if isinstance(step.argval, str) and "<locals>" in step.argval else step.argval

    return [(_SYNONYMS.get(step.opname, step.opname), operand(step)) for step in steps]
