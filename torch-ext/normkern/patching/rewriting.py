"""Gives a module a copy of its own forward in which fusable expressions call a kernel.

Only those expressions change. Branches, arguments and the calls of other children, with their
hooks and adapters, stay as the author wrote them.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Callable, NamedTuple, Union

from torch import nn

from . import dataflow, source
from .activations import Activation, of_function
from .expressions import Site, dotted_name, sites, unary_call
from .fusions import gating, modulation
from .norms import Norm
from .report import Skip, Unrelated


class NormChild(NamedTuple):
    norm: Norm
    cls: type[nn.Module]


class Refusal(NamedTuple):
    """A norm or an activation that cannot be fused."""

    is_norm: bool
    reason: str


Callee = Union[Activation, NormChild, Refusal]


class _Fusion(NamedTuple):
    """A call, and the products that use its result: directly, or through `assignment`."""

    call: ast.Call
    callee: Callee
    uses: list[Site]
    assignment: ast.Assign | None


def rewrite(
    forward: Any, attributes: Mapping[str, Callee], children: Collection[str]
) -> tuple[Callable[..., Any], str]:
    """The new forward and its description. `attributes` says what `self.<name>` computes."""
    if not source.multiplies(forward):
        raise Unrelated("its forward has nothing to fuse")
    function = source.parse(forward)
    if not function.args.args:
        raise Unrelated("its forward does not name self")
    owner = function.args.args[0].arg
    callees = {f"{owner}.{name}": callee for name, callee in attributes.items()}
    callees.update(_global_activations(function, forward))

    fusions = list(_fusions(function, callees, owner))
    is_block = _is_block(function, callees, owner)
    reasons = [_objection(fusion.callee, is_block) for fusion in fusions]
    accepted = [fusion for fusion, reason in zip(fusions, reasons) if reason is None]
    if not accepted:
        raise Skip(reasons[0]) if reasons else Unrelated("its forward has nothing to fuse")

    editor = _Editor(owner, children)
    for fusion in accepted:
        editor.add(fusion)
    rewritten = source.build(editor.visit(function), forward, editor.helpers)
    return rewritten, "; ".join(dict.fromkeys(_describe(fusion.callee) for fusion in accepted))


def _global_activations(function: ast.FunctionDef, forward: Any) -> dict[str, Activation]:
    """Names such as `F.silu`. Each call checks that the name still means that function."""
    found = {}
    for name, _ in filter(None, map(unary_call, ast.walk(function))):
        first, *rest = name.split(".")
        value = forward.__globals__.get(first)
        for part in rest:
            value = getattr(value, "__dict__", {}).get(part)
        if (activation := of_function(value)) is not None:
            found[name] = activation
    return found


def _fusions(
    function: ast.FunctionDef, callees: Mapping[str, Callee], owner: str
) -> Iterator[_Fusion]:
    candidates = list(sites(function))
    taken: set[ast.AST] = set()
    values: list[tuple[Any, list[Any], list[ast.stmt], ast.Assign | None]] = [
        *((site.operand, [site.operand], [], None) for site in candidates),
        *((a.value, reads, span, a) for a, reads, span in dataflow.temporaries(function)),
    ]
    for call, reads, span, assignment in values:
        name, argument = unary_call(call) or ("", call)
        if name not in callees:
            continue
        is_norm = _is_norm(callees[name])
        fitting = [s for s in candidates if s.is_modulation == is_norm and s.node not in taken]
        found = (next((s for s in fitting if s.operand is read), None) for read in reads)
        uses = [use for use in found if use is not None]
        later = [other for use in uses if not use.operand_is_last for other in use.others]
        if len({use.node for use in uses}) < len(reads):
            continue
        if not dataflow.may_change(argument, [*span, *later], owner):
            taken.update(use.node for use in uses)
            taken.update(use.node.left for use in uses if len(use.others) == 2)
            yield _Fusion(call, callees[name], uses, assignment)


def _is_norm(callee: Callee) -> bool:
    return callee.is_norm if isinstance(callee, Refusal) else isinstance(callee, NormChild)


def _is_block(function: ast.FunctionDef, callees: Mapping[str, Callee], owner: str) -> bool:
    """An adaptive norm projects its conditioning first, and at most its result afterwards."""
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    calls.sort(key=lambda call: (call.lineno, call.col_offset))
    names = [dotted_name(call.func) or "" for call in calls]
    norms = {name for name, callee in callees.items() if _is_norm(callee)}
    from_first_norm = itertools.dropwhile(lambda name: name not in norms, names)
    return sum(name.startswith(f"{owner}.") and name not in norms for name in from_first_norm) > 1


def _objection(callee: Callee, is_block: bool) -> str | None:
    if is_block and _is_norm(callee):
        return "it modulates inside a block's own forward, which is left alone"
    return callee.reason if isinstance(callee, Refusal) else None


def _describe(callee: Callee) -> str:
    if isinstance(callee, Activation):
        return f"fused {callee.name}(gate) * up"
    return "fused norm(x) * (1 + scale) + shift"


class _Editor(ast.NodeTransformer):
    """Replaces each use with a call of a helper, keeping the order in which operands run."""

    def __init__(self, owner: str, children: Collection[str]) -> None:
        self.owner = ast.Name(owner, ast.Load())
        self._children = {f"{owner}.{name}" for name in children}
        self.helpers: dict[str, Callable[..., Any]] = {}
        self._replacements: dict[ast.AST, ast.Call] = {}

    def add(self, fusion: _Fusion) -> None:
        call, callee, uses, assignment = fusion
        if assignment is not None:
            assignment.value = call.args[0]
        for use in uses:
            name = f"_normkern_fused_{len(self.helpers)}"
            if isinstance(callee, Activation):
                self.helpers[name] = gating(callee, up_first=use.operand_is_last)
            elif isinstance(callee, NormChild):
                self.helpers[name] = modulation(*callee)

            operands = [copy.deepcopy(call.func), use.operand if assignment else call.args[0]]
            replacement = ast.Call(ast.Name(name, ast.Load()), [self.owner], [])
            if use.operand_is_last:
                named = zip(("up", "act", "gate"), [*use.others, *operands])
                replacement.keywords = [ast.keyword(key, value) for key, value in named]
            else:
                replacement.args += [*operands, *use.others]
            self._replacements[use.node] = ast.copy_location(replacement, use.node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self.generic_visit(self._replacements.get(node, node))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if dotted_name(node) not in self._children or not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        # Module.__getattr__ takes a microsecond, and a gated MLP would call it four times.
        modules, name = f"{self.owner.id}._modules", node.attr
        text = f"{modules}[{name!r}] if {name!r} in {modules} else {dotted_name(node)}"
        lookup = ast.parse(text, mode="eval").body
        for part in ast.walk(lookup):
            ast.copy_location(part, node)
        return lookup
