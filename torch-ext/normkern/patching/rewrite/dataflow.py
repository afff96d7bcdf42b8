"""Follows values through a function, to find which expressions can feed which."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from ..._plans import guards
from ..._probe.isolation import Skip
from ..notes import note
from ..steps import KINDS, NormCall, Site
from ..steps.site import Check, Meaning, positional
from . import source, syntax
from .names import Names, Other
from .values import NUMBER, UNKNOWN, Reader, Term, Value, Variables, either, unread

_DEEPEST_HELPER = 2
Parts = dict[ast.expr, list[Term]]


class Helper(NamedTuple):
    """A call of a method or function whose body the dataflow follows too."""

    function: FunctionType
    is_method: bool
    flow: Flow
    parameters: dict[ast.expr, str]  # By the argument that each receives.

    def check(self) -> Check:
        """Whether a call's callee is still that function, with the same code."""
        original, is_method = self.function, self.is_method
        is_unchanged = guards.of_code([original])

        def is_same(owner: nn.Module, callee: Any) -> bool:
            is_bound = type(callee) is MethodType
            function = callee.__func__ if is_bound else callee
            if function is original and is_bound is is_method and is_unchanged():
                return True
            note(owner, f"its {original.__name__} has changed")
            return False

        return is_same


class Flow:
    """Of one function. It only guides the rewrite: what keeps that right is in `statements`.

    `results` is the number of variables into which a helper's caller unpacks its result, if any.
    """

    def __init__(
        self, names: Names, arguments: dict[str, Value], depth: int = 0, results: int = 0
    ) -> None:
        self.names, self.tree, self._depth = names, source.parse(names.function), depth
        self.terms: list[Term] = []
        self.sites_by_node: dict[ast.AST, Site[Any]] = {}
        self.callees: dict[ast.AST, Meaning] = {}
        self.helpers: dict[ast.AST, Helper] = {}
        self.processors: dict[ast.AST, Any] = {}  # The rewrite of each one's class.
        self.captured = syntax.captured_names(self.tree)
        self.results: list[Value] = [{} for _ in range(results)]
        # The returns and the unpacking assignments that may pass steps from a helper to its caller.
        self.handovers: set[ast.stmt] = set()
        self._variables, self._nesting = Variables(), 0
        for name, value in arguments.items():
            self._assign(name, value)
        self._block(self.tree.body)

    def all_terms(self) -> Iterator[Term]:
        yield from self.terms
        for helper in self.helpers.values():
            yield from helper.flow.all_terms()

    def sites(self) -> set[Site[Any]]:
        return {term.site for term in self.all_terms()}

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Returns whether its end can be reached."""
        return all(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.If):
            return self._branches(node)
        if syntax.blocks(node):
            # No fusion reaches into or out of a loop, a `with` or a `try`.
            self._forget()
            self._read_parts(node)
            self._nesting += 1
            for block in syntax.blocks(node):
                self._forget(is_reached=self._block(block))
            self._nesting -= 1
        elif isinstance(node, (ast.Break, ast.Continue)):
            self._forget()
        elif pairs := syntax.plain_assignments(node):
            values = [self._evaluate(value) for _, value in pairs]
            for (target, _), value in zip(pairs, values):
                self._assign(target.id, value)
        elif self._nesting or not self._hands_over(node):
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                self._variables.read(self._variables.value(node.target.id))
            parts = self._read_parts(node)
            are_numbers = isinstance(node, ast.Assign) and parts[node.value] == [NUMBER]
            for name in syntax.stored_names(node):
                self._variables[name] = unread(NUMBER if are_numbers else UNKNOWN)
        return not isinstance(node, (ast.Return, ast.Raise))

    def _branches(self, node: ast.If) -> bool:
        self._read(node.test)
        before, ends = self._variables, []
        for block in (node.body, node.orelse):
            self._variables = before.branch()
            if self._block(block):
                ends.append(self._variables)
        # Steps need not wait for the fusions that only a model without this norm would have.
        tested = syntax.tested_for_presence(node.test)
        has_the_norm = tested is not None and self.names.meaning(tested).kind is NormCall
        self._variables = Variables.merged(ends[:1] if has_the_norm else ends)
        return bool(ends)

    def _hands_over(self, node: ast.stmt) -> bool:
        """Follows the items of a tuple out of a helper, if the statement is part of that."""
        names = syntax.unpacked_names(node)
        if names and self.captured.isdisjoint(names):
            for name, value in zip(names, self._items(node.value, len(names))):  # type: ignore[attr-defined]
                self._assign(name, value)
        elif isinstance(node, ast.Return) and node.value is not None and self.results:
            count = len(self.results)
            if type(node.value) is not ast.Call and len(syntax.names_in_tuple(node.value)) != count:
                return False
            self.results = list(map(either, self.results, self._items(node.value, count)))
        else:
            return False
        self.handovers.add(node)
        return True

    def _items(self, node: ast.expr, count: int) -> list[Value]:
        if isinstance(node, ast.Tuple):
            return list(map(self._evaluate, node.elts))
        are_numbers = self._variables.read(self._evaluate(node, count)) == [NUMBER]
        results = self.helpers[node].flow.results if node in self.helpers else [{}] * count
        return [value or unread(NUMBER if are_numbers else UNKNOWN) for value in results]

    def _assign(self, name: str, value: Value) -> None:
        if name in self.captured:
            value = unread(NUMBER if self._variables.read(value) == [NUMBER] else UNKNOWN)
        self._variables[name] = value

    def _forget(self, is_reached: bool = True) -> None:
        """Whatever comes next may read any variable."""
        for name in self._variables if is_reached else ():
            self._variables.read(self._variables.value(name))
        self._variables = Variables()

    def _read(self, node: ast.expr, reader: Reader | None = None) -> list[Term]:
        return self._variables.read(self._evaluate(node), reader)

    def _read_parts(self, node: ast.AST, reader: Reader | None = None) -> Parts:
        return {part: self._read(part, reader) for part in syntax.expressions(node)}

    def _evaluate(self, node: ast.expr, results: int = 0) -> Value:
        if isinstance(node, ast.Name):
            return self._variables.value(node.id)
        if isinstance(node, ast.IfExp):
            self._read(node.test)
            return either(self._evaluate(node.body), self._evaluate(node.orelse))
        if syntax.only_peeks(node):
            return unread(UNKNOWN)
        callee = None
        if isinstance(node, ast.Call):
            callee = self.callees[node] = self.names.meaning(node.func)
        if site := next(filter(None, (kind.spelled(node, callee) for kind in KINDS)), None):
            return unread(self._site(site))
        parts = self._read_parts(node, reader := Reader())
        if isinstance(node, ast.Call):
            self._call(node, parts, reader, results)
        return unread(NUMBER if self._is_number(node, parts) else UNKNOWN)

    def _is_number(self, node: ast.expr, parts: Parts) -> bool:
        if isinstance(node, ast.Attribute) and self.names.path(node) is not None:
            return self.names.meaning(node).kind is Other.NUMBER
        is_operator = isinstance(node, (ast.BinOp, ast.UnaryOp))
        return syntax.is_number(node) or (
            is_operator and all(p == [NUMBER] for p in parts.values())
        )

    def _site(self, site: Site[Any]) -> Term:
        reader, parts = Reader({site, site.second or site}), []
        for position, part in enumerate(site.parts):
            is_peeked = position in site.peeked and isinstance(part, ast.Name)
            is_operand = position in site.operands
            parts.append([] if is_peeked else self._read(part, reader if is_operand else None))
        operands = [parts[position] for position in site.operands]
        for term in (term for terms in operands if site.exposes_operands for term in terms):
            term.let_escape()
        site.number()
        if site.second is not None:
            self.terms += [Term(site.second, [keys]) for keys in operands[1:]]
            operands = operands[:1] or [[UNKNOWN]]
        if [NUMBER] in operands:
            return NUMBER if all(operand == [NUMBER] for operand in operands) else UNKNOWN
        self.sites_by_node[site.node] = site
        self.terms.append(Term(site, operands))
        return self.terms[-1]

    def _call(self, node: ast.Call, parts: Parts, reader: Reader, results: int) -> None:
        callee = self.callees[node]
        if callee.kind is Other.PROCESSOR and node.args and self.names.path(node.args[0]) == (0,):
            self.processors[node] = callee.detail
        elif callee.kind is Other.HOLDS_QUANTIZED:
            for term in {term for terms in parts.values() for term in terms} - {UNKNOWN, NUMBER}:
                term.site.readers_format = callee.detail
        elif callee.kind in (Other.METHOD, Other.FUNCTION) and self._is_worth_following(
            callee, parts
        ):
            with suppress(Skip):  # It is then a call like any other.
                self.helpers[node] = self._helper(node, callee, parts, results)
                reader.sites = self.helpers[node].flow.sites()

    def _is_worth_following(self, callee: Meaning, parts: Parts) -> bool:
        if self._depth == _DEEPEST_HELPER or hasattr(callee.detail, "__wrapped__"):
            return False
        takes_a_norm = any(
            type(term.site) is NormCall for terms in parts.values() for term in terms
        )
        is_in_this_file = callee.detail.__globals__ is self.names.function.__globals__
        return callee.kind is Other.METHOD or is_in_this_file or takes_a_norm

    def _helper(self, node: ast.Call, callee: Meaning, parts: Parts, results: int) -> Helper:
        is_method = callee.kind is Other.METHOD
        # A method that comes from a variable has a receiver too, of which nothing is known.
        receiver = [getattr(node.func, "value", ast.Constant(None))] if is_method else []
        code = callee.detail.__code__
        given = dict(zip(code.co_varnames[: code.co_argcount], receiver + positional(node.args)))
        named = code.co_varnames[
            code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount
        ]
        given.update(
            (keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg in named
        )
        paths = {name: path for name, part in given.items() if (path := self.names.path(part))}
        values = {name: unread(*parts.get(part, [UNKNOWN])) for name, part in given.items()}
        names = Names(callee.detail, paths, self.names.questions)
        flow = Flow(names, values, self._depth + 1, results)
        parameters = {part: name for name, part in given.items() if name not in flow.captured}
        return Helper(callee.detail, is_method, flow, parameters)
