"""Generates the function that takes the place of a forward, or of a helper that it calls."""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Sequence
from types import FunctionType
from typing import Any, Callable

from ..._plans.cache import Plans
from ..._plans.step import Part, Step
from ..steps import QuantizedCall, Site
from . import siblings, source, syntax
from .dataflow import Flow, Helper
from .escapes import Offer
from .expressions import Expressions
from .liveness import Later
from .selection import Selection
from .waiting import Held, Holders, Waiting, merged
from .writer import Writer

Items = dict[int, Held]  # By their position in a tuple.


class Output:
    """What the functions of one forward have in common, and what is generated for them."""

    def __init__(self, selection: Selection, processor_for: Callable[[Any, Any], Any]) -> None:
        self.selection, self.processor_for = selection, processor_for
        self.plans: list[Plans] = []
        self.trees: list[ast.FunctionDef] = []


class Generator:
    """Of one function. `owner` names the parameter that holds the patched module.

    A helper has none, and gets a further parameter for it.
    """

    def __init__(self, flow: Flow, output: Output, owner: str | None = None) -> None:
        self.flow, self.processor_for, self._output = flow, output.processor_for, output
        used = output.selection.used
        self.sites = {
            node: site
            for node, site in flow.sites_by_node.items()
            if site in used or isinstance(site, QuantizedCall)
        }
        self.groups: dict[ast.AST, siblings.Group] = {
            call: group for group in siblings.groups(flow, used) for call in group
        }
        self.helpers = {
            n: h for n, h in flow.helpers.items() if not used.isdisjoint(h.flow.sites())
        }
        self._writer = Writer(flow.tree)
        self.owner = owner or self._writer.names.fresh("_owner")
        self._is_helper = owner is None
        self._waiting = Waiting(self._writer, self.owner, output.selection.fusions, output.plans)
        self._expressions = Expressions(self, self._writer, self._waiting)
        self._bound = {arg.arg for arg in ast.walk(flow.tree.args) if isinstance(arg, ast.arg)}
        self._passengers: list[str] = []  # A helper's parameters for its caller's steps.
        # The steps that may be in the tuple that it returns, and in those of its helpers' calls.
        self._returned: Items = {}
        self._received: dict[Flow, Items] = {}
        # The variables that are read after a `with` around this code, if it suppresses an error.
        self._survivors: frozenset[str] = frozenset()

    def build(self) -> FunctionType:
        tree, writer = copy.copy(self.flow.tree), self._writer
        passengers = frozenset(self._passengers)
        body = [node for node in tree.body if not syntax.is_docstring(node)] or tree.body
        if self._block(body, Later(passengers, passengers, passengers)) and self._is_helper:
            self._return(ast.Constant(None))
        tree.body, tree.decorator_list, tree.returns = writer.block, [], None
        tree.args = syntax.replaced(tree.args, {})
        for argument in ast.walk(tree.args):
            vars(argument).update({"annotation": None} if isinstance(argument, ast.arg) else {})
        if self._is_helper:
            added = [self.owner, *self._passengers]
            tree.args.kwonlyargs = [*tree.args.kwonlyargs, *map(ast.arg, added)]
            tree.args.kw_defaults = [*tree.args.kw_defaults, *[None] * len(added)]
        syntax.fill_empty_blocks(tree)
        self._output.trees.insert(0, tree)
        return source.build(tree, self.flow.names.function, writer.names.constants)

    def step(self, site: Site[Any], parts: list[ast.expr], found: str | None) -> ast.expr:
        """The expression that makes the site's step from its parts."""
        parameters = [f"part_{index}" for index in range(len(parts))]
        loads: list[Any] = [ast.Name(name, ast.Load()) for name in parameters]
        loads = [
            ast.Starred(n, ast.Load()) if type(p) is ast.Starred else n
            for n, p in zip(loads, parts)
        ]
        expression = syntax.replaced(site.node, dict(zip(site.parts, loads)))
        site.as_written = source.expression_function(
            expression, parameters, self.flow.names.function
        )

        name = type(site).__name__.removesuffix("Call")
        site.as_written.__name__ = f"{name.lower()}_as_written"

        kinds = [Part.ARGUMENT if isinstance(site.node, ast.Call) else Part.OPERAND] * len(parts)
        kinds[0] = Part.PASSED if site.is_call else kinds[0]
        values = [ast.Tuple([p], ast.Load()) if type(p) is ast.Starred else p for p in parts]
        if site.readers_format is not None:
            site.offer = Offer(self.flow.names, self.flow.tree, site.node).offer
        if found:
            values.append(ast.Name(found, ast.Load()))
            kinds.append(Part.FINDING)
        members = {"__slots__": (), "parts": tuple(kinds), "site": site}
        step = type(name, (Step,), members)
        return self._writer.expression("$step($x)", step=step, x=ast.Tuple(values, ast.Load()))

    def call_helper(self, helper: Helper, call: ast.Call, given: Holders, target: str) -> None:
        """The caller's other steps go along, since the helper may have to compute them."""
        waiting = self._waiting
        others = [name for name in waiting.holders if waiting.is_live(name) and name != target]
        inner = Generator(helper.flow, self._output)
        inner._passengers = [inner._writer.names.fresh(f"_callers_{name}") for name in others]
        inner._bound.update(inner._passengers)
        inner._waiting.holders = {
            **given,
            **dict(zip(inner._passengers, map(waiting.holders.__getitem__, others))),
        }
        added = zip([inner.owner, *inner._passengers], [self.owner, *others])
        keywords = [*call.keywords, *(ast.keyword(k, ast.Name(v, ast.Load())) for k, v in added)]
        receiver = [self._writer.expression("$f.__self__", f=call.func)] if helper.is_method else []
        function = self._writer.expression("$f", f=inner.build())
        self._received[helper.flow] = inner._returned
        self._writer.line(
            f"({', '.join([target, *others])},) = $call",
            call=ast.Call(function, [*receiver, *call.args], keywords),
        )

    def _block(self, statements: Sequence[ast.stmt], later: Later) -> bool:
        """Returns whether its end can be reached."""
        for node, after in zip(statements, later.of_each(statements)):
            with self._writer.at(node):
                self._begin(after.before(node))
                self._waiting.drop_dead()
                if not self._statement(node, after):
                    return False
        self._begin(later.after)
        self._waiting.drop_dead()
        return True

    def _begin(self, read_later: frozenset[str], *parts: ast.AST) -> None:
        self._waiting.read_later = read_later
        self._waiting.mentions = Counter(name for p in parts for name in syntax.loaded_names(p))

    def _statement(self, node: ast.stmt, later: Later) -> bool:
        if isinstance(node, ast.If):
            return self._if(node, later)
        if syntax.blocks(node):
            self._compound(node, later)
            return True
        if isinstance(node, (ast.Break, ast.Continue)):
            self._waiting.settle()
            self._writer.add(node)
            return False
        self._begin(later.past(node), node)
        if pairs := syntax.plain_assignments(node):
            self._assign(pairs)
        elif node in self.flow.handovers:
            self._hand_over(node)
        elif isinstance(node, ast.Return):
            self._return(node.value or ast.Constant(None))
        else:
            self._simple(node)
        self._bound = self._bound.union(syntax.stored_names(node)) - syntax.deleted_names(node)
        return not isinstance(node, (ast.Return, ast.Raise))

    def _assign(self, pairs: list[tuple[ast.Name, ast.expr]]) -> None:
        expressions, waiting = self._expressions, self._waiting
        names = [target.id for target, _ in pairs]
        is_captured = not self.flow.captured.isdisjoint(names)
        survives = not self._survivors.isdisjoint(names)
        if len(pairs) == 1 and not (is_captured or survives):
            expressions.assign(names[0], expressions.lowered(pairs[0][1], into=names[0]))
            return
        values = expressions.parts([value for _, value in pairs])
        if survives:  # If a step fails, the variable has to keep the value that it had.
            waiting.settle()
        if is_captured:
            waiting.compute(value.id for value in values if isinstance(value, ast.Name))
        held = dict(zip(names, map(waiting.held_by, values)))
        value = values[0] if len(values) == 1 else ast.Tuple(values, ast.Load())
        self._writer.line(f"{', '.join(names)} = $value", value=value)
        expressions.release(values)
        waiting.holders = {n: h for n, h in {**waiting.holders, **held}.items() if h is not None}

    def _hand_over(self, node: Any) -> None:
        """Steps stay in a tuple only from a helper's `return` until its caller unpacks that."""
        value, holders = node.value, self._waiting.holders
        if names := syntax.names_in_tuple(value):
            self._leave(value)
            # Another `return` may give something else in the same place. So computing an item
            # does not prove that the caller's own steps, which it may hold here, are computed.
            held = {index: holders[name] for index, name in enumerate(names) if name in holders}
            items = {index: Held(each.last, each.sites) for index, each in held.items()}
            self._returned = merged(self._returned, items)
        elif names := syntax.unpacked_names(node):
            self._simple(node)
            items, last = self._items_of(value), {name: i for i, name in enumerate(names)}
            self._waiting.holders.update((name, items[i]) for name, i in last.items() if i in items)
        else:
            self._return(value)
            self._returned = merged(self._returned, self._items_of(value))

    def _items_of(self, call: ast.Call) -> Items:
        return self._received[self.helpers[call].flow] if call in self.helpers else {}

    def _return(self, value: ast.expr) -> None:
        self._leave(self._expressions.value(value))

    def _leave(self, value: ast.expr) -> None:
        if self._is_helper:
            value = self._writer.expression(f"($value, {', '.join(self._passengers)})", value=value)
        self._writer.add(ast.Return(value))

    def _simple(self, node: ast.stmt) -> None:
        """A statement that evaluates one expression, and may then store it anywhere."""
        expressions, value = self._expressions, syntax.evaluated_first(node, self.flow.captured)
        result = value
        if value is not None:
            unpacks = any(
                isinstance(t, (ast.Tuple, ast.List)) for t in getattr(node, "targets", ())
            )
            result = expressions.unpacked(value) if unpacks else expressions.value(value)
        expressions.untouched(syntax.replaced(node, {value: ast.Constant(None)}))
        survives = not self._survivors.isdisjoint(syntax.stored_names(node))
        # A call that is made for its effect may switch a mode, as a `with` does.
        if syntax.writes(node) or isinstance(node, ast.Expr) or survives:
            self._waiting.settle()
        self._writer.add(syntax.replaced(node, {value: result} if result else {}))
        expressions.release([result] if result else [])
        for name in syntax.stored_names(node):
            self._waiting.holders.pop(name, None)

    def _if(self, node: ast.If, later: Later) -> bool:
        waiting, writer = self._waiting, self._writer
        branches = later.before_all(node.body) | later.before_all(node.orelse)
        self._begin(branches, node.test)
        statement = ast.If(self._expressions.condition(node.test), [], [])
        before, ends = (waiting.holders, self._bound), []
        for old, block in ((node.body, statement.body), (node.orelse, statement.orelse)):
            waiting.holders, self._bound = dict(before[0]), set(before[1])
            with writer.inside(block):
                if self._block(old, later):
                    ends.append((block, waiting.holders, self._bound))
        self._bound = set.intersection(*(bound for _, _, bound in ends)) if ends else set()
        after: Holders = {}
        for block, waiting.holders, _ in ends:
            with writer.inside(block):  # Later code cannot ask a variable that may have no value.
                waiting.compute([name for name in waiting.holders if name not in self._bound])
            after = merged(after, waiting.holders)
        waiting.holders = after
        writer.add(statement)
        return bool(ends)

    def _compound(self, node: ast.stmt, later: Later) -> None:
        """No step waits across the edge of a loop, a `with` or a `try`."""
        self._waiting.settle()
        # What a block may delete or leave unassigned is not certain to have a value.
        bound, survivors = self._bound - syntax.deleted_names(node), self._survivors
        if isinstance(node, ast.With) and self.flow.names.may_suppress_errors(node):
            self._survivors |= later.after
        statement = syntax.replaced(node, {})
        for old, block in zip(syntax.blocks(node), syntax.blocks(statement)):
            block.clear()
            self._waiting.holders, self._bound = {}, set(bound)
            with self._writer.inside(block):
                if self._block(old, later.inside(node)):
                    self._waiting.settle()
        self._waiting.holders, self._bound, self._survivors = {}, bound, survivors
        self._writer.add(statement)
