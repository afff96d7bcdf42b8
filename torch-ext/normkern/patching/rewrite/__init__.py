"""Builds the function that takes the place of a forward.

source     gives its syntax tree, and compiles the edited one
dataflow   follows its `values`, by the `forms` of expressions and the meanings of `names`
selection  takes the fusions that `matching` finds among them, from the rules' `patterns`
editing    turns the expressions that matched into calls of sites
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from torch import nn

from ..._probe.dependencies import is_from_torch
from ..._probe.isolation import Skip
from .. import slots
from ..run.calls import ProcessorCall
from ..run.sites import Site
from . import source
from .dataflow import Flow
from .editing import edited
from .names import Names, Questions, is_processor
from .selection import Selection


class Rewrite(NamedTuple):
    function: slots.Method | None = None  # None if there is nothing to fuse.
    labels: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()


_known: dict[Any, list[tuple[Questions, Rewrite]]] = {}


def rewritten(function: Any, roots: tuple[Any, ...]) -> Rewrite:
    """`roots` are the function's first arguments. The last of them is the module to be patched."""
    layers = source.layers(function)
    if not inspect.isfunction(layers[-1]) or (is_from_torch(function) and not roots[-1]._modules):
        return Rewrite()
    key = (function, layers[-1].__code__, len(roots))
    for questions, rewrite in _known.get(key, ()):
        if questions.suit(roots):
            return rewrite
    questions = Questions(roots, _of_processor)
    try:
        rewrite = _rewrite(layers, questions)
    except Skip as skip:
        rewrite = Rewrite(refusals=(str(skip),) if _is_promising(layers[-1], questions) else ())
    questions.roots = ()  # The cache must not keep a model alive.
    _known.setdefault(key, []).append((questions, rewrite))
    return rewrite


def _of_processor(processor: Any, module: nn.Module) -> Rewrite:
    if not is_processor(processor):
        return Rewrite()
    return rewritten(type(processor).__call__, (processor, module))


def _is_promising(function: Any, questions: Questions) -> bool:
    """Whether a function that we cannot read mentions something that a rule would look at."""
    owner = len(questions.roots) - 1
    meanings = (questions.ask((owner, name)) for name in function.__code__.co_names)
    return any(
        meaning.kind in ("norm", "channelnorm", "activation", "rotation") for meaning in meanings
    )


def _rewrite(layers: list[Any], questions: Questions) -> Rewrite:
    *wrappers, function = layers
    count = len(questions.roots)
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount][:count]
    if len(parameters) < count:
        raise Skip(f"its {function.__name__} has no parameter for the module")
    flow = Flow(Names(function, {name: (i,) for i, name in enumerate(parameters)}, questions), {})
    selection = Selection(flow)
    labels, refusals = [*selection.labels()], selection.refusals
    processors: dict[Any, Site] = {}
    for node, rewrite in flow.processors.items():
        refusals += rewrite.refusals
        if rewrite.function is not None:
            processors[node] = ProcessorCall(lambda *roots: _of_processor(*roots).function)
            labels += rewrite.labels
    if not labels:
        return Rewrite(refusals=tuple(refusals))

    result = edited(flow, selection.used, processors, owner=parameters[-1])
    for wrapper in reversed(wrappers):
        result = source.rewrap(wrapper, result)
    return Rewrite(result, tuple(dict.fromkeys(labels)), tuple(refusals))
