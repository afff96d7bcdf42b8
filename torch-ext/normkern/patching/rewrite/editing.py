"""Edits a function's tree so that it calls the sites that are in use.

Two things keep the result right, whatever the dataflow has found. A step can only be in a variable
that `holds_steps`, and every read of those takes its value. And once a step may be waiting,
everything that could have an effect goes through the frame.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence
from types import FunctionType
from typing import Any

from ..run.calls import FRAME
from ..run.frame import Frame
from ..run.sites import Site
from . import source, syntax
from .dataflow import Flow, Helper
from .forms import Form


def edited(flow: Flow, used: Collection[Site], processors: Mapping[Any, Site], owner: str) -> Any:
    """The function, with a frame for the module in its parameter `owner`."""
    editor = _Editor(flow, used, processors, may_wait=False)
    start = ast.Call(editor.constant(Frame), [_load(owner)], [])
    return editor.build([ast.Assign([ast.Name(FRAME, ast.Store())], start)])


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _frame(method: str, *arguments: ast.expr, keywords: Sequence[ast.keyword] = ()) -> ast.Call:
    return ast.Call(ast.Attribute(_load(FRAME), method, ast.Load()), [*arguments], [*keywords])


class _Editor:
    def __init__(
        self, flow: Flow, used: Collection[Site], processors: Mapping[Any, Site], may_wait: bool
    ) -> None:
        self._flow, self._used, self._processors = flow, used, processors
        self._may_wait = may_wait
        self._constants: dict[str, Any] = {}

    def holds_steps(self, name: str) -> bool:
        return any(term.site.is_deferred for term in self._flow.assigned.get(name, ()))

    def constant(self, value: Any) -> ast.Name:
        name = f"_normkern_{len(self._constants)}"
        self._constants[name] = value
        return _load(name)

    def build(self, prologue: list[ast.stmt]) -> FunctionType:
        tree = self._flow.tree
        tree.body = prologue + self._block(tree.body)
        return source.build(tree, self._flow.names.function, self._constants)

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [ast.copy_location(new, old) for old in statements for new in self._statement(old)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.If):
            node.test = self._expression(node.test)
            before, node.body = self._may_wait, self._block(node.body)
            after_body, self._may_wait = self._may_wait, before
            node.orelse = self._block(node.orelse)
            self._may_wait |= after_body
            return [node]
        if pairs := syntax.plain_assignments(node):
            values = [self._expression(v, may_be_step=self.holds_steps(t.id)) for t, v in pairs]
            is_single = pairs[0][1] is node.value  # type: ignore[attr-defined]
            node.value = values[0] if is_single else ast.Tuple(values, ast.Load())  # type: ignore[attr-defined]
            return [node]

        # A call that is made for its effect may switch a mode, as a `with` does.
        is_effect = isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant)
        is_barrier = syntax.blocks(node) or syntax.writes(node) or is_effect
        before_it = self._settle() if is_barrier else []
        if isinstance(node, ast.AugAssign) and self.holds_steps(
            name := getattr(node.target, "id", "")
        ):
            before_it.append(
                ast.Assign([ast.Name(name, ast.Store())], _frame("value", _load(name)))
            )
        self._edit_parts(node)
        self._may_wait &= not is_barrier  # Its own expressions have been given their values.
        for block in syntax.blocks(node):
            block[:] = self._block(block)
            if at_exit := self._settle():
                block[:] = [ast.copy_location(ast.Try(block[:], [], [], at_exit), node)]
        return [*before_it, node]

    def _settle(self) -> list[ast.stmt]:
        may_wait, self._may_wait = self._may_wait, False
        return [ast.Expr(_frame("settle"))] if may_wait else []

    def _edit_parts(self, node: ast.AST) -> None:
        """Replaces each expression that is directly inside it."""
        if isinstance(node, syntax.SCOPES):
            return

        def edit(part: Any) -> Any:
            if isinstance(part, ast.expr):
                return self._expression(part)
            if isinstance(part, ast.AST) and not isinstance(part, ast.stmt):
                self._edit_parts(part)
            return part

        for field, part in ast.iter_fields(node):
            setattr(node, field, [*map(edit, part)] if isinstance(part, list) else edit(part))

    def _expression(self, node: ast.expr, may_be_step: bool = False) -> ast.expr:
        return ast.copy_location(self._replacement(node, may_be_step), node)

    def _replacement(self, node: ast.expr, may_be_step: bool) -> ast.expr:
        if isinstance(node, ast.Name):
            needs_value = isinstance(node.ctx, ast.Load) and self.holds_steps(node.id)
            return _frame("value", node) if needs_value and not may_be_step else node
        if syntax.only_peeks(node):
            return node
        if isinstance(node, ast.IfExp):
            parts = (self._expression(part, may_be_step) for part in (node.body, node.orelse))
            return ast.IfExp(self._expression(node.test), *parts)
        if isinstance(node, syntax.COMPREHENSIONS) and self._may_wait:
            return ast.BoolOp(ast.Or(), [_frame("settle"), node])

        form, helper = self._flow.forms.get(node), self._flow.helpers.get(node)
        if form is not None and self._needs_site(form):
            call = self._enter(
                form.site, form.arguments, form.keywords, [*form.operands, form.peeked]
            )
            self._may_wait |= form.site.is_deferred
            return _frame("value", call) if form.site.is_deferred and not may_be_step else call
        if isinstance(node, ast.Call):
            if helper is not None and not helper.flow.sites().isdisjoint(self._used):
                return self._enter(
                    helper.site, [node.func, *node.args], node.keywords, self._copy(helper)
                )
            if node in self._processors:
                return self._enter(
                    self._processors[node], [node.func, *node.args], node.keywords, ()
                )
        self._edit_parts(node)
        if (
            isinstance(node, ast.Call)
            and self._may_wait
            and getattr(node.func, "id", "") != "super"
        ):
            return _frame("call", node.func, *node.args, keywords=node.keywords)
        return node

    def _needs_site(self, form: Form) -> bool:
        # In `x + f(norm(x))`, Python's own `+` would need x before the norm could absorb it.
        is_left_early = form.site.kind in ("add", "mul") and self.holds_steps(
            getattr(form.operands[0], "id", "")
        )
        return form.site in self._used or form.site.kind in ("linear", "quantized") or is_left_early

    def _enter(
        self,
        site: Site,
        arguments: Sequence[ast.expr],
        keywords: Sequence[ast.keyword],
        operands: Collection[ast.expr | None],
    ) -> ast.Call:
        given = [self._expression(part, part in operands) for part in arguments]
        named = [
            ast.keyword(k.arg, self._expression(k.value, k.value in operands)) for k in keywords
        ]
        return ast.Call(self.constant(site.enter), [_load(FRAME), *given], named)

    def _copy(self, helper: Helper) -> list[ast.expr]:
        """Gives the site its copy of the helper. Returns the arguments that may be steps."""
        editor = _Editor(helper.flow, self._used, self._processors, may_wait=True)
        signature = helper.flow.tree.args
        signature.kwonlyargs.append(ast.arg(FRAME))
        signature.kw_defaults.append(None)
        helper.site.copy = editor.build([])
        return [part for part, name in helper.parameters.items() if editor.holds_steps(name)]
