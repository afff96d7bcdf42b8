"""Proves that a result reaches nothing that could write to it, so that layers may share its codes.

A write through `.data`, NumPy or another library's kernel leaves no trace on a tensor. So this
follows the result through the source of every forward that gets it, and accepts only uses that are
known to read. What it has taken each callee to be becomes a guard. Each call tests that when it
offers the codes, and again when a layer takes them, since the call itself may change the model.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import operator
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Callable, NamedTuple

from torch import Tensor, nn

from ..._plans import guards
from ..._plans.generated import Namespace, all_of
from ..._probe.isolation import Skip
from ...quantization import sharing
from ..fusing.effects import READING_MODULES
from ..handle import Handle
from . import source, syntax
from .names import Names, Path
from .wrappers import only_passes_on

_DEEPEST = 8
_FACTS = {"device", "dtype", "is_cuda", "ndim", "requires_grad", "shape"}
_READING_METHODS = {"clone", "dim", "is_contiguous", "new_zeros", "numel", "pow", "size", "stride"}
_VIEWS = {"contiguous", "flatten", "float", "permute", "reshape", "to", "transpose", "type_as"}
_VIEWS |= {"squeeze", "type", "unflatten", "unsqueeze", "view"}
_READING_FUNCTIONS = (isinstance, len, nn.functional.linear)
_COMPARISONS: dict[type, Any] = {ast.Is: operator.is_, ast.IsNot: operator.is_not}
_COMPARISONS |= {ast.Eq: operator.eq, ast.NotEq: operator.ne}
_ROWS = object()  # The value of an expression that may be the result, or a view of it.

Variables = dict[str, Any]


class Offer:
    """Of one expression's results to the quantised layers that will read them."""

    def __init__(self, names: Names, tree: ast.FunctionDef, node: ast.expr) -> None:
        self._start = (names.function, tree, node, names.paths_from_owner())
        # Each owner has its own. A guard is right for any module, so a reused id does no harm.
        self._guards: dict[int, Callable[[nn.Module], Any]] = {}

    def offer(
        self, owner: nn.Module, rows: Tensor, bits: int, codes: sharing.Codes | None
    ) -> Tensor:
        """Returns the rows. If other code may get them, each layer quantises them for itself."""
        guard = self._guards.get(id(owner))
        if guard is None:
            guard = self._guards[id(owner)] = _Proof().guard(owner, *self._start)
        if guard(owner):
            sharing.offer(rows, bits, codes, owner, guard)
        return rows


class _EscapeError(Exception):
    """The result may reach code that is not known only to read it."""


class _Known(NamedTuple):
    """An object, its variable in the guard, and the tests that bind and vouch for that."""

    value: Any
    name: str
    tests: tuple[str, ...]
    receiver: _Known | None = None  # Of a method.


class _Proof:
    def __init__(self) -> None:
        self.names = Namespace(["owner"])
        self._tests: dict[str, None] = {}
        self._attributes: dict[tuple[str, str], _Known | None] = {}
        self._depth = 0
        self.assigned: set[str] = set()  # The attributes that the followed functions set.

    def guard(
        self,
        owner: nn.Module,
        function: FunctionType,
        tree: ast.FunctionDef,
        result: ast.expr,
        paths: Mapping[str, Path],
    ) -> Callable[[nn.Module], Any]:
        root = _Known(owner, "owner", (f"type(owner) is {self.names.name(type(owner))}",))
        variables = {name: functools.reduce(self.attribute, p, root) for name, p in paths.items()}
        try:
            if _Body(self, function, tree, variables, result).returns_rows():
                raise _EscapeError
            # A call could change such an attribute and change it back, between two of the tests.
            for (_, name), known in self._attributes.items():
                if name in self.assigned and known and known.tests[-1] in self._tests:
                    raise _EscapeError
        except (_EscapeError, Skip):
            self._tests = {"False": None}
        return self.names.function("only_reads", ["owner"], all_of(list(self._tests), "True"))

    def rely_on(self, *tests: str) -> None:
        self._tests.update(dict.fromkeys(tests))

    def named(self, namespace: dict[str, Any], name: str) -> _Known | None:
        """A global variable, or a builtin."""
        if name in namespace:
            return self._found(namespace[name], f"{self.names.name(namespace)}.get({name!r})", ())
        is_free = f"{name!r} not in {self.names.name(namespace)}"
        value = vars(builtins).get(name)
        return value and _Known(value, self.names.name(value), (is_free,))

    def attribute(self, holder: Any, name: str) -> Any:
        if type(holder) is not _Known or not hasattr(holder.value, "__dict__"):
            return None
        if (holder.name, name) not in self._attributes:
            self._attributes[holder.name, name] = self._attribute(holder, name)
        return self._attributes[holder.name, name]

    def _attribute(self, holder: _Known, name: str) -> _Known | None:
        value, state = holder.value, f"{holder.name}.__dict__"
        of_class = inspect.getattr_static(type(value), name, None)
        if isinstance(value, type) or not (of_class is None or inspect.isfunction(of_class)):
            return None
        if name in vars(value):
            return self._found(vars(value)[name], f"{state}.get({name!r}, ...)", holder.tests)
        tests = (*holder.tests, f"{name!r} not in {state}")
        if of_class is not None:
            method = self._found(of_class, f"type({holder.name}).{name}", tests)
            return method._replace(receiver=holder)
        if not isinstance(value, nn.Module) or type(value).__getattr__ is not nn.Module.__getattr__:
            return None
        if name in value._parameters or name in value._buffers:
            return None
        # A child that is missing counts as None, since the code that uses it only raises.
        return self._found(value._modules.get(name), f"{holder.name}._modules.get({name!r})", tests)

    def _found(self, value: Any, expression: str, before: tuple[str, ...]) -> _Known:
        """Functions count by their identity, and other objects by their class."""
        name, constant = self.names.fresh("found"), self.names.name
        if isinstance(value, (FunctionType, BuiltinFunctionType, ModuleType)):
            return _Known(value, name, (*before, f"({name} := {expression}) is {constant(value)}"))
        test = f"type({name} := {expression}) is {constant(type(value))}"
        return _Known(value, name, (*before, test))

    def call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Of a call that is given the result."""
        if type(callee) is not _Known or self._depth == _DEEPEST:
            raise _EscapeError
        value, name = callee.value, callee.name
        self.rely_on(*callee.tests)
        # A call of None, as in a branch for a part that this model lacks, only raises.
        if value is None or any(value is function for function in _READING_FUNCTIONS):
            return None
        if inspect.isfunction(value):
            receiver = [callee.receiver] if callee.receiver else []
            return self._follow(value, [*receiver, *args], kwargs)
        is_module = isinstance(value, nn.Module)
        method = "forward" if is_module else "__call__"
        function = READING_MODULES.get(
            type(value), inspect.getattr_static(type(value), method, None)
        )
        self.rely_on(f"type({name}).{method} is {self.names.name(function)}")
        if is_module:
            # A patched forward computes what the class's does.
            own = f"getattr({name}.__dict__.get('forward'), '__self__', None)"
            is_ours = f"type({own}) is {self.names.name(Handle)}"
            self.rely_on(*guards.without_hooks(self.names, name))
            self.rely_on(f"('forward' not in {name}.__dict__ or {is_ours})")
        if type(value) in READING_MODULES:
            return None
        if not inspect.isfunction(function):
            raise _EscapeError
        return self._follow(function, [callee, *args], kwargs)

    def _follow(self, function: FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
        code = function.__code__
        self.rely_on(f"{self.names.name(function)}.__code__ is {self.names.name(code, 'code')}")
        named = code.co_varnames[
            code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount
        ]
        others = [*args[code.co_argcount :], *(v for k, v in kwargs.items() if k not in named)]
        inner = getattr(function, "__wrapped__", None)
        if inspect.isfunction(inner) and only_passes_on(function):
            _refuse_rows(*args[: code.co_argcount], *map(kwargs.get, named))
            _refuse_rows(self._follow(inner, args, kwargs))
            return None
        _refuse_rows(*others)
        variables = dict(zip(code.co_varnames[: code.co_argcount], args))
        variables.update((name, value) for name, value in kwargs.items() if name in named)
        self._depth += 1
        body = _Body(self, function, source.parse(function), variables, None)
        result = _ROWS if body.returns_rows() else None
        self._depth -= 1
        return result


class _Body:
    """One function. A variable's value is `_ROWS`, a `_Known`, or None for anything else."""

    def __init__(
        self,
        proof: _Proof,
        function: FunctionType,
        tree: ast.FunctionDef,
        variables: Variables,
        result: ast.expr | None,
    ) -> None:
        self._proof, self._function, self._tree, self._result = proof, function, tree, result
        self._variables, self._returns_rows = variables, False
        self._captured = syntax.captured_names(tree)

    def returns_rows(self) -> bool:
        _refuse_rows(*map(self._variables.get, self._captured))
        attributes = (node for node in ast.walk(self._tree) if isinstance(node, ast.Attribute))
        self._proof.assigned |= {node.attr for node in attributes if type(node.ctx) is not ast.Load}
        self._block(self._tree.body)
        return self._returns_rows

    def _block(self, statements: list[ast.stmt], seen: list[Variables] | None = None) -> None:
        """`seen` collects the variables after each statement, at any depth."""
        for node in statements:
            self._statement(node, seen)
            if seen is not None:
                seen.append(dict(self._variables))

    def _statement(self, node: ast.stmt, seen: list[Variables] | None) -> None:
        if pairs := syntax.plain_assignments(node):
            values = [self._value(value) for _, value in pairs]
            for (target, _), value in zip(pairs, values):
                _refuse_rows(value if target.id in self._captured else None)
                self._variables[target.id] = value
        elif isinstance(node, ast.Return):
            self._returns_rows |= node.value is not None and self._value(node.value) is _ROWS
        elif isinstance(node, ast.If) and (answer := self._settled(node.test)) is not None:
            self._block(node.body if answer else node.orelse, seen)
        elif isinstance(node, ast.If):
            self._value(node.test)
            before, self._variables = self._variables, dict(self._variables)
            self._block(node.body, seen)
            taken, self._variables = self._variables, before
            self._block(node.orelse, seen)
            self._variables = _merged(taken, self._variables)
        elif isinstance(node, ast.For) and (children := self._children(node)):
            for child in children:
                self._variables[ast.unparse(node.target)] = child
                self._block(node.body, seen)
        elif syntax.blocks(node):
            self._repeated(node)
        elif not isinstance(node, (*syntax.SCOPES, ast.Delete)):
            if isinstance(node, ast.AugAssign):
                _refuse_rows(self._value(node.target))
            self._other(node)
            if isinstance(node, ast.Assign):  # It is certain to replace what they held.
                stored = (name for target in node.targets for name in _unpacked_names(target))
                self._variables.update(dict.fromkeys(stored))

    def _settled(self, test: ast.expr) -> bool | None:
        """The value of `self.option`, or of its comparison with a constant, for a plain option."""
        subject = test
        answer: Callable[[Any], bool] = bool
        if isinstance(test, ast.Compare) and len(test.ops) == 1:
            compare, other = _COMPARISONS.get(type(test.ops[0])), test.comparators[0]
            if compare is None or not isinstance(other, ast.Constant):
                return None
            subject, answer = test.left, lambda value: compare(value, other.value)
        option = self._value(subject) if isinstance(subject, ast.Attribute) else None
        if type(option) is not _Known or type(option.value) not in (type(None), bool, str):
            return None
        self._proof.rely_on(*option.tests, f"{option.name} == {option.value!r}")
        return answer(option.value)

    def _other(self, node: ast.AST) -> None:
        """Its expressions may go anywhere."""
        _refuse_rows(*map(self._value, syntax.expressions(node)))
        self._forget(node)

    def _forget(self, node: Any) -> None:
        for name in syntax.stored_names(node):
            self._variables[name] = _either(self._variables.get(name), None)

    def _repeated(self, node: ast.stmt) -> None:
        """Any statement of a loop, a `with` or a `try` is taken to follow any other."""
        before = None
        while before is None or not _are_same(before, self._variables):
            self._other(node)
            before = dict(self._variables)
            seen = [before]
            for block in syntax.blocks(node):
                self._variables = dict(before)
                self._block(block, seen)
            self._variables = _merged(*seen)

    def _children(self, loop: ast.For) -> list[Any]:
        """Those that a plain loop over a list of modules visits."""
        jumps = any(isinstance(node, (ast.Break, ast.Continue)) for node in ast.walk(loop))
        listed = self._value(loop.iter)
        if jumps or loop.orelse or type(loop.target) is not ast.Name or type(listed) is not _Known:
            return []
        if type(listed.value) not in (nn.ModuleList, nn.Sequential):
            return []
        keys = list(listed.value._modules)
        self._proof.rely_on(*listed.tests, f"list({listed.name}._modules) == {keys!r}")
        return [self._proof.attribute(listed, key) for key in keys]

    def _value(self, node: ast.expr) -> Any:
        value = self._evaluate(node)
        return _ROWS if node is self._result else value

    def _evaluate(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            code = self._function.__code__
            if node.id in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                return self._variables.get(node.id)
            return self._proof.named(self._function.__globals__, node.id)
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, syntax.SCOPES):  # It could reach the result only as a captured name.
            if any(self._variables.get(name) is _ROWS for name in syntax.loaded_names(node)):
                raise _EscapeError
            return None
        values = [self._value(part) for part in syntax.expressions(node)]
        is_load = isinstance(getattr(node, "ctx", None), ast.Load)
        if isinstance(node, ast.Attribute) and is_load:
            _refuse_rows(None if node.attr in _FACTS else values[0])
            return self._proof.attribute(values[0], node.attr)
        if isinstance(node, (ast.IfExp, ast.BoolOp, ast.UnaryOp)) or (
            isinstance(node, ast.Subscript) and is_load
        ):
            return _either(None, *values)
        if not _only_reads_operands(node, values):
            _refuse_rows(*values)
        if isinstance(node, ast.NamedExpr):
            self._forget(node)
        return None

    def _call(self, node: ast.Call) -> Any:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else None
        receiver = self._value(node.func.value if method else node.func)  # type: ignore[attr-defined]
        args = [self._value(argument) for argument in node.args]
        kwargs = {k.arg or f"**{i}": self._value(k.value) for i, k in enumerate(node.keywords)}
        if receiver is _ROWS and (method in _READING_METHODS or method in _VIEWS):
            return _ROWS if method in _VIEWS else None
        _refuse_rows(receiver, kwargs.get("out"))
        if _either(None, *args, *kwargs.values()) is not _ROWS:
            return None
        if any(isinstance(argument, ast.Starred) for argument in node.args):
            raise _EscapeError
        callee = self._proof.attribute(receiver, method) if method else receiver
        return self._proof.call(callee, args, kwargs)


def _unpacked_names(target: ast.expr) -> list[str]:
    return [part.id for part in getattr(target, "elts", ()) if isinstance(part, ast.Name)]


def _only_reads_operands(node: ast.expr, values: list[Any]) -> bool:
    """The operator of an object of unknown type may do anything to its other operand."""
    if not isinstance(node, (ast.BinOp, ast.Compare)):
        return False
    parts = zip(syntax.expressions(node), values)
    is_plain = all(value is _ROWS or isinstance(part, ast.Constant) for part, value in parts)
    return is_plain or syntax.is_none_test(node)


def _refuse_rows(*values: Any) -> None:
    if _either(None, *values) is _ROWS:
        raise _EscapeError


def _either(first: Any, *others: Any) -> Any:
    if first is _ROWS or any(other is _ROWS for other in others):
        return _ROWS
    return first if all(other is first for other in others) else None


def _merged(*states: Variables) -> Variables:
    names = {name for state in states for name in state}
    return {name: _either(*(state.get(name) for state in states)) for name in names}


def _are_same(first: Variables, second: Variables) -> bool:
    return all(first.get(name) is second.get(name) for name in {*first, *second})
