"""Follows values through a function, to find which expressions can feed which."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from ..._probe.isolation import Skip
from ..run.calls import HelperCall
from ..run.rotation import RotationCall
from ..run.sites import Site
from . import source, syntax
from .forms import Form, form_of, positional
from .names import Meaning, Names, Path

_DEEPEST_HELPER = 2


@dataclass(eq=False)
class Term:
    """The result of a site. Each operand lists the terms that it can be, on one path or another."""

    site: Site
    operands: Sequence[Sequence[Term]] = ()
    label: str | None = None
    refusal: str | None = None
    is_shared: bool = False  # On some path it is read twice.
    escapes: bool = False  # It is read by something that is not a site.


UNKNOWN, NUMBER = Term(Site()), Term(Site())
# The terms that an expression can be, and for each whether it may have been read before.
Value = dict[Term, bool]


class Flow:
    """Of one function. It only guides the rewrite: what keeps that right is in `editing`."""

    def __init__(self, names: Names, depth: int = 0) -> None:
        self.names, self.tree, self._depth = names, source.parse(names.function), depth
        self.terms: list[Term] = []
        self.forms: dict[ast.AST, Form] = {}
        self.helpers: dict[ast.AST, Helper] = {}
        self.processors: dict[ast.AST, Any] = {}  # The rewrite of each one's class.
        self.assigned: dict[str, set[Term]] = defaultdict(set)
        self._captured = syntax.captured_names(self.tree)
        self._variables: dict[str, Value] = {}

    def follow(self, arguments: dict[str, Value]) -> None:
        for name, value in arguments.items():
            self._assign(ast.Name(name), value)
        self._block(self.tree.body)

    def with_helpers(self) -> Iterator[Flow]:
        yield self
        for helper in self.helpers.values():
            yield from helper.flow.with_helpers()

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Returns whether its end can be reached."""
        return all(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.If):
            return self._branches(node)
        if syntax.blocks(node):
            # No fusion reaches into or out of a loop, a `with` or a `try`.
            self._forget()
            for expression in syntax.expressions(node):
                self._read(self._evaluate(expression))
            for block in syntax.blocks(node):
                self._forget(is_reached=self._block(block))
        elif pairs := syntax.plain_assignments(node):
            values = [self._evaluate(value) for _, value in pairs]
            for (target, _), value in zip(pairs, values):
                self._assign(target, value)
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                self._read(self._variables.get(node.target.id, {}))
            values = [self._read(self._evaluate(part)) for part in syntax.expressions(node)]
            are_numbers = isinstance(node, ast.Assign) and values[-1] == [NUMBER]
            for name in syntax.stored_names(node):
                self._variables[name] = {NUMBER if are_numbers else UNKNOWN: False}
        return not isinstance(node, (ast.Return, ast.Raise))

    def _branches(self, node: ast.If) -> bool:
        self._read(self._evaluate(node.test))
        before, ends = self._variables, []
        for block in (node.body, node.orelse):
            self._variables = {name: dict(value) for name, value in before.items()}
            if self._block(block):
                ends.append(self._variables)
        names = dict.fromkeys(name for end in ends for name in end)
        unknown = {UNKNOWN: False}
        self._variables = {n: _either(*(end.get(n, unknown) for end in ends)) for n in names}
        return bool(ends)

    def _assign(self, target: ast.Name, value: Value) -> None:
        if target.id in self._captured:
            value = {NUMBER if self._read(value) == [NUMBER] else UNKNOWN: False}
        self._variables[target.id] = value
        self.assigned[target.id].update(value)

    def _forget(self, is_reached: bool = True) -> None:
        for value in self._variables.values() if is_reached else ():
            self._read(dict(value))
        self._variables = {}

    def _read(self, value: Value, by_site: bool = False) -> list[Term]:
        for term, was_read in value.items():
            term.is_shared |= was_read
            if not by_site:
                _let_escape(term)
            for held in self._variables.values():
                if term in held:
                    held[term] = True
        return list(value)

    def _evaluate(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name):
            return dict(self._variables.get(node.id, {UNKNOWN: False}))
        if isinstance(node, ast.IfExp):
            self._read(self._evaluate(node.test))
            return _either(self._evaluate(node.body), self._evaluate(node.orelse))
        if syntax.only_peeks(node) or isinstance(node, syntax.SCOPES):
            return {UNKNOWN: False}
        form = form_of(node, self.names)
        if form is not None:
            return {self._site(node, form): False}
        values = {part: self._evaluate_and_read(part) for part in syntax.expressions(node)}
        if isinstance(node, ast.Call):
            self._call(node, self.names.meaning(node.func), values)
        of_numbers = bool(values) and all(terms == [NUMBER] for terms in values.values())
        is_number = syntax.is_number(node) or (of_numbers and not isinstance(node, ast.Call))
        if isinstance(node, ast.Attribute) and self.names.path(node) is not None:
            is_number |= self.names.meaning(node).kind == "number"
        return {NUMBER if is_number else UNKNOWN: False}

    def _evaluate_and_read(self, node: ast.expr, by_site: bool = False) -> list[Term]:
        return self._read(self._evaluate(node), by_site)

    def _site(self, node: ast.expr, form: Form) -> Term:
        values = {}
        for part in (*form.arguments, *(keyword.value for keyword in form.keywords)):
            if not (part is form.peeked and isinstance(part, ast.Name)):
                values[part] = self._evaluate_and_read(part, by_site=part in form.operands)
        operands = [values[part] for part in form.operands]
        if [NUMBER] in operands:
            return NUMBER if all(operand == [NUMBER] for operand in operands) else UNKNOWN
        self.forms[node] = form
        if isinstance(form.site, RotationCall) and form.site.second is not None:
            self.terms += [Term(form.site.second, [keys]) for keys in operands[1:]]
            operands = operands[:1] or [[UNKNOWN]]
        self.terms.append(Term(form.site, operands, form.label, form.refusal))
        return self.terms[-1]

    def _call(self, node: ast.Call, callee: Meaning, values: dict[ast.expr, list[Term]]) -> None:
        first = node.args and self.names.path(node.args[0])
        if callee.kind == "processor" and first == (0,):
            self.processors[node] = callee.detail
        if callee.kind not in ("method", "function") or self._depth == _DEEPEST_HELPER:
            return
        is_near = callee.kind == "method" or callee.detail.__globals__ is self.names.function.__globals__
        takes_a_step = any(set(terms) - {UNKNOWN, NUMBER} for terms in values.values())
        if (is_near or takes_a_step) and not hasattr(callee.detail, "__wrapped__"):
            try:
                self.helpers[node] = self._helper(node, callee.detail, callee.kind, values)
            except Skip:
                pass  # It is then a call like any other.

    def _helper(
        self, node: ast.Call, function: FunctionType, kind: str, values: dict[ast.expr, list[Term]]
    ) -> Helper:
        code, site = function.__code__, HelperCall(function)
        site.is_method = kind == "method"
        receiver = [node.func.value] if site.is_method else []  # type: ignore[attr-defined]
        given = dict(zip(code.co_varnames[: code.co_argcount], receiver + positional(node.args)))
        named = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
        given.update((k.arg, k.value) for k in node.keywords if k.arg in named)  # type: ignore[misc]
        paths: dict[str, Path] = {n: p for n, arg in given.items() if (p := self.names.path(arg))}
        flow = Flow(Names(function, paths, self.names.questions), self._depth + 1)
        flow.follow({n: dict.fromkeys(values.get(arg, [UNKNOWN]), False) for n, arg in given.items()})
        return Helper(site, flow, {argument: name for name, argument in given.items()})


@dataclass
class Helper:
    site: HelperCall
    flow: Flow
    parameters: dict[ast.expr, str]  # By the argument that each receives.


def _either(*values: Value) -> Value:
    terms = dict.fromkeys(term for value in values for term in value)
    return {term: any(value.get(term, False) for value in values) for term in terms}


def _let_escape(term: Term) -> None:
    term.escapes = True
    # A cast to the dtype that a tensor has returns that very tensor.
    for operand in term.operands[0] if term.operands and term.site.kind == "cast" else ():
        _let_escape(operand)
