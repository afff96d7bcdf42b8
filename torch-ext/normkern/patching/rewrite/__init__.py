"""Builds the function that takes the place of a forward.

source     gives its syntax tree, and compiles the edited one
dataflow   follows its values, by the `forms` of expressions and the meanings of `names`
matching   finds the rules' `patterns` among them
editing    turns the expressions that matched into calls of sites
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..._probe.dependencies import is_from_torch
from ..._probe.isolation import Skip
from .. import slots
from ..rules import RULES
from ..run.calls import ProcessorCall
from ..run.rotation import RotationCall
from ..run.sites import Site
from . import source
from .dataflow import Flow, Term
from .editing import edited
from .matching import Match, matches
from .names import Names, Questions, is_processor
from .patterns import patterns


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
    return any(meaning.kind in ("norm", "activation", "rotation") for meaning in meanings)


def _rewrite(layers: list[Any], questions: Questions) -> Rewrite:
    *wrappers, function = layers
    count = len(questions.roots)
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount][:count]
    if len(parameters) < count:
        raise Skip(f"its {function.__name__} has no parameter for the module")
    flow = Flow(Names(function, {name: (i,) for i, name in enumerate(parameters)}, questions))
    flow.follow({})

    flows = list(flow.with_helpers())
    terms = [term for each in flows for term in each.terms]
    found, refusals = _matches(terms, questions)
    rotations = [term for term in terms if getattr(term.site, "second", None)]
    refusals += [term.refusal for term in rotations if term.refusal]
    rotations = [term for term in rotations if not term.refusal]
    used = {term.site for match in found for term in match.terms} | {t.site for t in rotations}
    labels = [*_labels(found), *("rotate(x)" for term in rotations if not _is_fused(term, found))]

    processors: dict[Any, Site] = {}
    for node, rewrite in flow.processors.items():
        refusals += rewrite.refusals
        if rewrite.function is not None:
            processors[node] = ProcessorCall(lambda *roots: _of_processor(*roots).function)
            labels += rewrite.labels
    for each in reversed(flows):
        for helper in each.helpers.values():
            inside = [t.site for t in helper.flow.terms] + [h.site for h in helper.flow.helpers.values()]
            used |= {helper.site} if used.intersection(inside) else set()
    if not labels:
        return Rewrite(refusals=tuple(refusals))

    result = edited(flow, used, processors, owner=parameters[-1])
    for wrapper in reversed(wrappers):
        result = source.rewrap(wrapper, result)
    return Rewrite(result, tuple(dict.fromkeys(labels)), tuple(refusals))


def _matches(terms: list[Term], questions: Questions) -> tuple[list[Match], list[str]]:
    """Tells the sites of their fusions. Returns those, and why others cannot be had."""
    found, refusals = [], []
    for term in terms:
        here = [m for rule in RULES for pattern in patterns(rule) for m in matches(pattern, term)]
        for match in sorted(here, key=lambda match: -len(match.terms)):
            if reasons := [term.refusal for term in match.terms if term.refusal]:
                refusals += reasons
            elif _is_in_a_block(match, questions):
                found.append(match)
                term.site.fusions.append(match.fusion)
                for absorbed in match.terms[1:]:
                    absorbed.site.is_deferred = True
    return found, refusals


def _is_in_a_block(match: Match, questions: Questions) -> bool:
    """Plain arithmetic is everywhere, and seldom on rows of activations where there is no norm."""
    has_a_call = any(term.site.kind in ("norm", "activation") for term in match.terms)
    return has_a_call or questions.has_norm()


def _labels(found: Sequence[Match]) -> Iterator[str]:
    """Of the largest fusion that each step is in."""
    covered: set[Term] = set()
    for match in sorted(found, key=lambda match: -len(match.terms)):
        if covered.isdisjoint(match.terms):
            covered.update(match.terms)
            yield match.fusion.label


def _is_fused(term: Term, found: Sequence[Match]) -> bool:
    return isinstance(term.site, RotationCall) and any(term in match.terms for match in found)
