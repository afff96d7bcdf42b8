"""Finds the quantised layers that read one variable in turn, as those of Q, K and V do.

The first call of such a group computes the results of all. The others take theirs, unless
something that may have an effect has run in between.
"""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator
from typing import Any

from ...quantization.joined import MOST_LAYERS
from ..steps import QuantizedCall, Site
from ..steps.quantized import LayerCall
from . import syntax
from .dataflow import Flow

Group = tuple[ast.Call, ...]

_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Compare, ast.Assert, *syntax.SCOPES)


def groups(flow: Flow, used: Container[Site[Any]]) -> list[Group]:
    """Without the calls that a fusion has."""
    calls = {
        node: site.kind.joins
        for node, site in flow.sites_by_node.items()
        if isinstance(site, LayerCall)
        and site.kind.joins is not None
        and (isinstance(site, QuantizedCall) or site not in used)
        and _has_plain_parts(flow, site)
    }
    found = _in_block(flow.tree.body, calls) if calls else ()
    return [tuple(group[:MOST_LAYERS]) for group in found if len(group) > 1]


def label(group: Group) -> str:
    names = (syntax.hint(call.func) for call in group)
    return f"{', '.join(names)} in one launch"


def _has_plain_parts(flow: Flow, site: Site[Any]) -> bool:
    """Whether its layer and its input are the same wherever in the group they are read."""
    layer, x = site.parts
    if not isinstance(x, ast.Name) or flow.names.path(layer) is None:
        return False
    (root,) = syntax.loaded_names(layer)
    is_local = x.id in flow.names.function.__code__.co_varnames and x.id not in flow.captured
    return is_local and not syntax.assigns_anywhere(flow.tree, root)


def _in_block(block: list[ast.stmt], calls: dict[Any, Any]) -> Iterator[list[Any]]:
    """A group's calls lie in one block, so that all of them run if the first does."""
    growing: dict[tuple[str, Any], list[Any]] = {}
    for statement in block:
        for inner in syntax.blocks(statement):
            yield from _in_block(inner, calls)
        nodes: list[Any] = list(ast.walk(statement))
        is_certain = not syntax.blocks(statement) and not any(
            isinstance(node, (*_CONDITIONAL, ast.NamedExpr)) for node in nodes
        )
        own = [node for node in nodes if is_certain and node in calls]
        for call in sorted(own, key=lambda call: (call.lineno, call.col_offset)):
            growing.setdefault((call.args[0].id, calls[call]), []).append(call)
        stored = syntax.stored_names(statement)
        yield from [growing.pop(key) for key in list(growing) if key[0] in stored]
    yield from growing.values()
