"""Generates the code of an expression: statements, and then what is left to evaluate.

A step needs statements of its own, and so does the guard of a call. Whatever Python would have
evaluated before those goes into a temporary variable first, which keeps the order of evaluation.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any, Callable, Protocol

from torch import Tensor

from ...quantization.joined import has_few_rows
from ..fusing import effects
from ..fusing.planner import Planner
from ..steps import LinearCall, ProductCall, QuantizedCall, Site
from ..steps.site import Meaning, call_parts, is_unary, keyword_names
from . import syntax
from .dataflow import Flow, Helper
from .names import Other
from .siblings import Group
from .waiting import Held, Holders, Waiting, merged
from .writer import Writer

_MAY_HAVE_EFFECTS = (ast.Call, ast.Starred, *syntax.COMPREHENSIONS)
_MAY_BE_HARMLESS = (Other.HARMLESS, Other.UNKNOWN)


class Context(Protocol):
    """What expressions need from the function around them."""

    flow: Flow
    owner: str
    sites: dict[ast.AST, Site[Any]]  # Those that are in use.
    helpers: dict[ast.AST, Helper]
    groups: dict[ast.AST, Group]  # By each of their calls.
    processor_for: Callable[[Any, Any], Any]

    def step(self, site: Site[Any], parts: list[ast.expr], found: str | None) -> ast.expr: ...

    def call_helper(self, helper: Helper, call: ast.Call, given: Holders, target: str) -> None: ...


class Expressions:
    def __init__(self, context: Context, writer: Writer, waiting: Waiting) -> None:
        self._context, self._writer, self._waiting = context, writer, waiting
        self._locals = set(context.flow.names.function.__code__.co_varnames) - context.flow.captured
        # For each group that has begun, its variable and the calls that are still to come.
        self._begun: dict[Group, tuple[str, set[ast.AST]]] = {}

    def value(self, node: ast.expr) -> ast.expr:
        """What is left is never a step."""
        result = self.lowered(node)
        self._compute([result])
        return result

    def lowered(self, node: ast.expr, into: str | None = None) -> ast.expr:
        """What is left may be a variable that holds a step. `into` may take a temporary's place."""
        if isinstance(node, (ast.Name, ast.Constant)) or syntax.is_none_test(node):
            self._consume(getattr(node, "left", None))
            return node
        if syntax.only_peeks(node):
            return self._peek(node)
        if group := self._context.groups.get(node):
            return self._result(lambda target: self._sibling(node, group, target), node, None)
        if site := self._context.sites.get(node):
            lower = self._quantized if isinstance(site, QuantizedCall) else self._step
            return self._result(lambda target: lower(site, target), node, into)  # type: ignore[arg-type]
        if isinstance(node, ast.Call):
            return self._call(node, into)
        if isinstance(node, ast.Starred):
            return ast.Starred(self.unpacked(node.value), ast.Load())
        parts = syntax.evaluated_parts(node)
        if isinstance(node, ast.IfExp) and self._has_steps([node.body, node.orelse]):
            return self._result(lambda target: self._choice(node, target), node, into)
        if isinstance(node, ast.BoolOp) and self._needs_statements(parts[1:]):
            return self._result(lambda target: self._short_circuit(node, parts, target), node, None)
        is_chain = isinstance(node, ast.Compare) and self._needs_statements(parts[2:])
        if is_chain or isinstance(node, (*syntax.SCOPES, ast.JoinedStr)):
            return self.untouched(node)
        return syntax.replaced(node, dict(zip(parts, self._values(parts))))

    def parts(self, nodes: Sequence[ast.expr]) -> list[ast.expr]:
        """Expressions that Python evaluates one after the other. They may be steps."""
        results = []
        for index, node in enumerate(nodes):
            result = self.lowered(node)
            must_run = self._needs_statements(nodes[index + 1 :])
            results.append(self.named(result) if must_run or self._holds_up(result) else result)
        return results

    def untouched(self, node: Any) -> Any:
        """For code that stays as it is."""
        self._waiting.compute(syntax.loaded_names(node))
        if any(isinstance(inside, _MAY_HAVE_EFFECTS) for inside in syntax.running_nodes(node)):
            self._waiting.settle()
        return node

    def unpacked(self, node: ast.expr) -> ast.expr:
        result = self.value(node)
        if self._waiting and not isinstance(result, (ast.Tuple, ast.List)):
            result = self.named(result)
            self._settle_unless("$f($x)", f=effects.unpacks_plainly, x=result)
        return result

    def named(self, node: ast.expr) -> ast.expr:
        """Evaluates it now, unless it would be the same later."""
        if isinstance(node, ast.Starred):
            as_tuple = self._writer.expression("($x,)", x=node)
            is_done = isinstance(node.value, ast.Name) and self._writer.temporaries_in(node)
            return node if is_done else ast.Starred(self.named(as_tuple), ast.Load())
        name = node.id if isinstance(node, ast.Name) else None
        if (
            isinstance(node, ast.Constant)
            or name in self._locals
            or name in self._writer.temporaries
        ):
            return node
        return self._result(lambda target: self.assign(target, node), node, None)

    def assign(self, target: str, value: ast.expr) -> None:
        held = self._waiting.held_by(value)
        if getattr(value, "id", None) != target:
            self._writer.line(f"{target} = $value", value=value)
            self.release([value])
        self._hold(target, held)

    def release(self, values: Sequence[ast.expr]) -> None:
        """After the last statement that reads them."""
        for value in values:
            self._consume(value)
        temporaries = self._writer.temporaries_in(*values)
        self._writer.free(temporaries)
        for name in temporaries:
            self._hold(name, None)

    def branches(self, test: ast.expr, *writers: Callable[[], None]) -> None:
        """An `if` and its `else`."""
        statement, before, ends = ast.If(test, [], []), self._waiting.holders, []
        for block, write in zip((statement.body, statement.orelse), writers):
            self._waiting.holders = dict(before)
            with self._writer.inside(block):
                write()
            ends.append(self._waiting.holders)
        self._waiting.holders = merged(*ends)
        self._writer.add(statement)

    def _result(self, write: Callable[[str], None], node: ast.expr, into: str | None) -> ast.Name:
        target = into or self._writer.temporary(syntax.hint(node))
        with self._writer.at(node):
            write(target)
        self._waiting.mentions[target] += 1
        return ast.Name(target, ast.Load())

    def _step(self, site: Site[Any], target: str) -> None:
        parts, waiting = self.parts(site.parts), self._waiting
        lazy = [parts[position] for position in (*site.operands, *site.peeked)]
        self._compute(part for part in parts if not any(part is each for each in lazy))
        parts = list(map(self.named, parts)) if site.check else parts
        for part in lazy:
            self._consume(part)
        operands = tuple(filter(None, (waiting.held_by(parts[i]) for i in site.operands)))
        inside = (each.sites for each in filter(None, map(waiting.held_by, lazy)))
        held = Held(frozenset([site]), frozenset([site]).union(*inside), operands)

        if site.is_unvouched:
            waiting.drop_ahead()

        def put_off_or_compute(found: str | None = None) -> None:
            step = self._context.step(site, parts, found)
            every = (s for each in waiting.holders.values() for s in each.sites)
            others = waiting.sharing(every if site.is_unvouched else held.sites, [target])
            if not site.is_deferred:
                waiting.run([target], [step], others, "compute", lambda plan: plan.compute(1))
                waiting.mark_computed([held])
            elif site.is_unvouched:
                waiting.run([target], [step], others, "vouch", Planner.vouch)
            else:
                self._writer.line(f"{target} = $step", step=step)
            self._hold(target, held if site.is_deferred else None)

        if site.check is None:
            put_off_or_compute()
        else:
            found = self._writer.names.fresh("_found")
            test = self._checked(f"({found} := $check($owner, $callee))", site.check, parts[0])
            if site.may_wait is not None:
                template = f"$test and $may_wait({found}, $x)"
                test = self._writer.expression(
                    template, test=test, may_wait=site.may_wait, x=lazy[0]
                )
            as_written = syntax.replaced(site.node, dict(zip(site.parts, parts)))
            otherwise = self._multiply if type(site) is LinearCall else self._unknown
            self.branches(
                test, lambda: put_off_or_compute(found), lambda: otherwise(as_written, target)
            )
        self._finish(parts, target)

    def _quantized(self, site: QuantizedCall, target: str) -> None:
        layer, x = parts = list(map(self.named, self.parts(site.parts)))
        self._compute([layer])
        self._consume(x)
        waiting = self._waiting

        def multiply() -> None:
            held, rows = waiting.held_by(x), x
            if held and not waiting.is_live(ast.unparse(x)):
                others, rows = waiting.sharing(held.sites, [target]), ast.Name(target, ast.Load())
                waiting.run([target], [x], others, "encode", lambda plan: plan.encode(site.format))
                waiting.mark_computed([held])
            self._compute([x])
            self._writer.line(f"{target} = $layer.forward($rows)", layer=layer, rows=rows)
            self._hold(target, None)

        assert site.check is not None
        as_written = ast.Call(layer, [x], [])
        test = self._checked("$check($owner, $callee)", site.check, layer)
        self.branches(test, multiply, lambda: self._unknown(as_written, target))
        self._finish(parts, target)

    def _sibling(self, node: Any, group: Group, target: str) -> None:
        writer, x = self._writer, node.args[0]
        self._compute([x])
        if group not in self._begun:
            name = writer.names.fresh("_ahead")
            call: Any = writer.expression("$f($x)", f=effects.try_together, x=x)
            call.args += [each.func for each in group]
            writer.line(f"{name} = $test($x) and $call", test=has_few_rows, x=x, call=call)
            self._begun[group] = name, set(group)
            self._waiting.ahead.append(name)
        name, to_come = self._begun[group]
        to_come.remove(node)
        if not to_come:
            self._waiting.ahead.remove(name)

        def by_itself() -> None:
            if isinstance(site := self._context.sites.get(node), QuantizedCall):
                self._quantized(site, target)
            else:
                self._linear(self._values([node.func, x]), target)

        position = group.index(node)
        self.branches(
            writer.expression(name),
            lambda: writer.line(f"{target} = {name}.pop({position})"),
            by_itself,
        )

    def _call(self, node: ast.Call, into: str | None) -> ast.expr:
        if getattr(node.func, "id", None) == "super" and not node.args:
            return node
        if helper := self._context.helpers.get(node):
            return self._result(lambda target: self._helper(node, helper, target), node, into)
        meaning = self._context.flow.callees.get(node, Meaning(Other.UNKNOWN))
        is_method = (
            isinstance(node.func, ast.Attribute)
            and meaning.kind is Other.UNKNOWN
            and effects.is_reading_method(node.func.attr)
        )
        nodes = call_parts(node.func.value if is_method else node.func, node)  # type: ignore[attr-defined]
        parts = self._values(nodes)
        if meaning.kind in (LinearCall, ProductCall) and is_unary(node) and not node.keywords:
            if not self._waiting:
                return self._writer.expression(
                    "$f($a, $b)", f=effects.call_linear, a=parts[0], b=parts[1]
                )
            return self._result(lambda target: self._linear(parts, target), node, into)

        may_be_harmless = meaning.kind in _MAY_BE_HARMLESS or isinstance(meaning.kind, type)
        if not may_be_harmless or keyword_names(node) & {"out", None}:
            self._waiting.settle_for_a_call()
        elif self._waiting:
            parts[0] = self.named(parts[0])
            test = "$type($x) is $Tensor" if is_method else "$is_harmless($x)"
            self._settle_unless(test, x=parts[0], Tensor=Tensor, is_harmless=effects.is_harmless)
        if node in self._context.flow.processors:
            parts[0] = self._checked(
                "$check($owner, $callee)", self._context.processor_for, parts[0]
            )
        return syntax.replaced(node, dict(zip(nodes, parts)))

    def _linear(self, parts: list[ast.expr], target: str) -> None:
        layer, x = parts = list(map(self.named, parts))
        self._multiply(ast.Call(layer, [x], []), target)
        self._finish(parts, target)

    def _multiply(self, call: Any, target: str) -> None:
        """Of what was a Linear when `patch` looked. Steps go on waiting if it still is one."""
        layer, (x,) = call.func, call.args
        self._compute([x])
        result = self._writer.temporary("product") if target in syntax.loaded_names(x) else target
        self._writer.line(f"{result} = $f($layer, $x)", f=effects.try_linear, layer=layer, x=x)
        self._hold(result, None)
        with self._writer.only_if(self._writer.expression(f"{result} is None")):
            self._settle_unless("$is_harmless($x)", x=layer, is_harmless=effects.is_harmless)
            self._writer.line(f"{result} = $layer($x)", layer=layer, x=x)
        self.assign(target, ast.Name(result, ast.Load()))

    def _helper(self, node: ast.Call, helper: Helper, target: str) -> None:
        nodes = call_parts(node.func, node)
        parts = list(map(self.named, self.parts(nodes)))
        self._compute(part for old, part in zip(nodes, parts) if old not in helper.parameters)
        given = {
            helper.parameters[old]: held
            for old, part in zip(nodes, parts)
            if (held := self._waiting.held_by(part))
        }
        for part in parts:
            self._consume(part)
        call = syntax.replaced(node, dict(zip(nodes, parts)))

        def call_the_copy() -> None:
            self._waiting.drop_ahead()
            self._context.call_helper(helper, call, given, target)
            self._hold(target, None)

        test = self._checked("$check($owner, $callee)", helper.check(), parts[0])
        self.branches(test, call_the_copy, lambda: self._unknown(call, target))
        self._finish(parts, target)

    def _unknown(self, call: ast.expr, target: str) -> None:
        """The callee is not what it was when `patch` looked."""
        self._waiting.compute(syntax.loaded_names(call))
        self._waiting.settle_for_a_call()
        self._writer.line(f"{target} = $call", call=call)
        self._hold(target, None)

    def _choice(self, node: ast.IfExp, target: str) -> None:
        def branch(value: ast.expr) -> Callable[[], None]:
            def write() -> None:
                with self._writer.at(value):
                    self.assign(target, self.lowered(value))

            return write

        self.branches(self.condition(node.test), branch(node.body), branch(node.orelse))

    def _short_circuit(self, node: ast.BoolOp, parts: list[ast.expr], target: str) -> None:
        self.assign(target, self.value(parts[0]))
        for part in parts[1:]:
            test = self._writer.expression(target if type(node.op) is ast.And else f"not {target}")
            self.branches(test, lambda p=part: self.assign(target, self.value(p)), lambda: None)  # type: ignore[misc]

    def condition(self, node: ast.expr) -> ast.expr:
        """For an `if`. It keeps no temporary alive through the branches."""
        test = self.value(node)
        if not self._writer.temporaries_in(test):
            return test
        name = self._writer.names.fresh("_is_true")
        self.assign(name, self._writer.expression("not not $test", test=test))
        return ast.Name(name, ast.Load())

    def _peek(self, node: Any) -> ast.expr:
        waiting, held = self._waiting, self._waiting.held_by(node.value)
        self._consume(node.value)
        if held is None:
            return node

        def write(target: str) -> None:
            names = [node.value.id, *waiting.sharing(held.sites, [node.value.id])]
            waiting.run([target], [], names, "peek", Planner.peek)

        return ast.Attribute(self._result(write, node.value, None), node.attr, ast.Load())

    def _values(self, nodes: Sequence[ast.expr]) -> list[ast.expr]:
        parts = self.parts(nodes)
        self._compute(parts)
        return parts

    def _compute(self, parts: Iterable[ast.expr]) -> None:
        self._waiting.compute(part.id for part in parts if isinstance(part, ast.Name))

    def _finish(self, parts: Sequence[ast.expr], target: str) -> None:
        """After the statements that have turned `parts` into `target`."""
        temporaries = [name for name in self._writer.temporaries_in(*parts) if name != target]
        self._writer.free(temporaries)
        for name in temporaries:
            self._hold(name, None)
        self._waiting.drop_dead(besides=target)

    def _consume(self, node: ast.AST | None) -> None:
        if isinstance(node, ast.Name):
            self._waiting.mentions[node.id] -= 1

    def _hold(self, name: str, held: Held | None) -> None:
        self._waiting.holders.pop(name, None)
        if held is not None:
            self._waiting.holders[name] = held

    def _checked(self, template: str, check: Any, callee: ast.expr) -> ast.expr:
        return self._writer.expression(
            template, check=check, owner=self._context.owner, callee=callee
        )

    def _settle_unless(self, template: str, **parts: Any) -> None:
        self._waiting.settle_unless(self._writer.expression(template, type=type, **parts))

    def _holds_up(self, result: ast.expr) -> bool:
        """Whether leaving it for later would keep a temporary alive for longer than Python does."""
        return not isinstance(result, ast.Name) and bool(self._writer.temporaries_in(result))

    def _has_steps(self, nodes: Sequence[ast.expr]) -> bool:
        return self._needs_statements(nodes) or any(map(self._waiting.held_by, nodes))

    def _peeks_at_a_step(self, node: ast.AST) -> bool:
        is_peek = isinstance(node, ast.Attribute) and syntax.only_peeks(node)
        return is_peek and self._waiting.held_by(node.value) is not None  # type: ignore[attr-defined]

    def _needs_statements(self, nodes: Sequence[ast.expr]) -> bool:
        context, effects_matter = self._context, bool(self._waiting)
        return any(
            inside in context.sites
            or inside in context.helpers
            or inside in context.groups
            or (effects_matter and isinstance(inside, _MAY_HAVE_EFFECTS))
            or self._peeks_at_a_step(inside)
            for node in nodes
            for inside in ast.walk(node)
        )
