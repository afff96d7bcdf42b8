"""The spellings of each kind of step."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from ..run import sites
from ..run.rotation import RotationCall
from .names import Meaning, Names


class Form(NamedTuple):
    """An expression, as the call of a site."""

    site: sites.Site
    arguments: Sequence[ast.expr]
    operands: Sequence[ast.expr]  # Those of the arguments that may be steps.
    keywords: Sequence[ast.keyword] = ()
    label: str | None = None  # In place of the name that a rule has for it.
    refusal: str | None = None
    peeked: ast.expr | None = None  # An argument of which only the dtype and device matter.
    second: sites.Site | None = None  # That of the second operand, if it has a result of its own.


def form_of(node: ast.expr, names: Names) -> Form | None:
    if isinstance(node, ast.BinOp):
        return _arithmetic(node)
    if isinstance(node, ast.Call):
        return _call(node, names.meaning(node.func)) or _tensor_method(node)
    return None


def positional(arguments: Sequence[ast.expr]) -> list[ast.expr]:
    """Those before the first `*`."""
    return list(takewhile(lambda argument: not isinstance(argument, ast.Starred), arguments))


def _arithmetic(node: ast.BinOp) -> Form | None:
    sides = [node.left, node.right]
    if isinstance(node.op, ast.Add):
        for one, other in (sides, sides[::-1]):
            if isinstance(one, ast.Constant) and type(one.value) in (int, float) and one.value == 1:
                return Form(sites.PlusOne(one.value, one is node.left), [other], [other])  # type: ignore[arg-type]
        return Form(sites.Arithmetic("add"), sides, sides)
    return Form(sites.Arithmetic("mul"), sides, sides) if isinstance(node.op, ast.Mult) else None


def _call(node: ast.Call, callee: Meaning) -> Form | None:
    arguments, plain, keywords = [node.func, *node.args], positional(node.args), node.keywords
    named = {keyword.arg for keyword in keywords}
    is_unary = len(plain) == len(node.args) == 1
    if callee.kind == "norm" and is_unary and not named:
        return Form(sites.NormCall(), arguments, plain)
    if callee.kind == "channelnorm" and is_unary and not named:
        return Form(sites.ChannelNormCall(), arguments, plain)
    if callee.kind == "quantized" and is_unary and not named:
        return Form(sites.QuantizedLinearCall(callee.detail), arguments, plain)
    if callee.kind == "linear" and is_unary and not named:
        return Form(sites.LinearCall(), arguments, ())
    if callee.kind == "activation" and is_unary and named <= {"approximate"}:
        return Form(sites.ActivationCall(), arguments, plain, keywords, *callee[1:])
    if callee.kind == "rotation":
        site = RotationCall(keys := RotationCall())
        return Form(site, arguments, plain[:2], keywords, refusal=callee.refusal, second=keys)
    if callee.kind == "join" and plain and named <= {"dim"}:
        parts = getattr(plain[0], "elts", [])
        if len(parts) == len(positional(parts)) == 2:
            return Form(sites.JoinCall(), [node.func, *parts, *node.args[1:]], parts, keywords)
    return None


def _tensor_method(node: ast.Call) -> Form | None:
    if not isinstance(node.func, ast.Attribute):
        return None
    method, tensor, plain = node.func.attr, node.func.value, positional(node.args)
    parts = ([tensor, *node.args], [tensor], node.keywords)
    shape = (len(node.args), len(plain), *(keyword.arg for keyword in node.keywords))
    if method in sites.View.KINDS:
        return Form(sites.View(method), *parts)
    if method == "type_as" and shape == (1, 1):
        return Form(sites.Cast(method), *parts, peeked=plain[0])
    takes_dtype = method in ("to", "type") and shape in ((1, 1), (0, 0, "dtype"))
    if takes_dtype or (method in sites.Cast.TO and shape == (0, 0)):
        return Form(sites.Cast(method), *parts)
    return None
