"""Builds the function that takes the place of a forward.

source       gives its syntax tree, and compiles the new one
dataflow     follows its `values`, by the meanings of its `names`
selection    takes the fusions that `matching` finds among them, from the rules' `patterns`
statements   generates the new function, with its `expressions`, through a `writer`
escapes      proves that nothing can write to a result whose codes layers share, past `wrappers`
waiting      knows which variables hold steps at each point, given their `liveness`
siblings     finds the quantised layers that can share a launch
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, Callable
from weakref import WeakSet

from torch import nn

from ..._plans import guards
from ..._probe.dependencies import is_from_torch
from ..._probe.isolation import Skip
from .. import slots
from ..notes import note, notes
from ..steps import ActivationCall, ChannelNormCall, NormCall, RotationCall
from . import source, syntax
from .dataflow import Flow
from .names import Names, Questions, is_processor
from .selection import Selection
from .statements import Generator, Output


@dataclass(eq=False)
class Rewrite:
    is_current: Callable[[], bool]  # Whether the stock function still has the same code.
    function: slots.Method | None = None  # None if there is nothing to fuse.
    labels: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()
    pays_at_any_size: bool = False
    output: Output | None = None

    def sources(self) -> list[str]:
        if self.output is None:
            return []
        functions = [ast.unparse(tree) + "\n" for tree in self.output.trees]
        plans = self.output.plans
        return functions + [f"# {each.name}\n{text}" for each in plans for text in each.sources()]


_NOTHING = Rewrite(lambda: True)


class Rewriter:
    """Rewrites each kind of forward once, however many layers of one model repeat it."""

    def __init__(self, skipped: Iterable[nn.Module]) -> None:
        self._skipped = WeakSet(skipped)
        self._known: dict[Any, list[tuple[Questions, Rewrite]]] = {}

    def __call__(self, function: Any, *roots: Any) -> Rewrite:
        """`roots` are the function's first arguments. The last is the module to be patched."""
        layers = source.layers(function)
        if not inspect.isfunction(layers[-1]) or (
            is_from_torch(function) and not roots[-1]._modules
        ):
            return _NOTHING
        known = self._known.setdefault((function, len(roots)), [])
        for questions, rewrite in known:
            if rewrite.is_current() and questions.suit(roots):
                return rewrite
        questions, rewrite = (
            Questions(roots, self._of_processor, self._skipped),
            Rewrite(guards.of_code(layers)),
        )
        try:
            self._fill_in(rewrite, layers, questions)
        except Skip as skip:
            rewrite.refusals = (str(skip),) if _is_promising(layers[-1], questions) else ()
        questions.roots = ()  # The cache must not keep a model alive.
        known.append((questions, rewrite))
        return rewrite

    def processor_for(self, owner: nn.Module, processor: Any) -> Any:
        """What to call in its place. Users swap processors, so each is rewritten when it comes."""
        generated, original = notes(owner).generated, type(processor).__call__
        rewrite = generated.get(original)
        if rewrite is None or not rewrite.is_current():
            rewrite = generated[original] = self._of_processor(processor, owner)
            for refusal in rewrite.refusals if rewrite.function is None else ():
                note(owner, refusal)
        return processor if rewrite.function is None else MethodType(rewrite.function, processor)

    def _of_processor(self, processor: Any, module: nn.Module) -> Rewrite:
        return (
            self(type(processor).__call__, processor, module)
            if is_processor(processor)
            else _NOTHING
        )

    def _fill_in(self, rewrite: Rewrite, layers: list[Any], questions: Questions) -> None:
        *wrappers, function = layers
        count = len(questions.roots)
        parameters = function.__code__.co_varnames[: function.__code__.co_argcount][:count]
        if len(parameters) < count:
            raise Skip(f"its {function.__name__} has no parameter for the module")
        flow = Flow(
            Names(function, {name: (i,) for i, name in enumerate(parameters)}, questions), {}
        )
        if syntax.assigns_anywhere(flow.tree, parameters[-1]):
            raise Skip(f"its {function.__name__} assigns to `{parameters[-1]}`")
        selection = Selection(flow)
        labels, refusals = [*selection.labels()], selection.refusals
        rewrite.pays_at_any_size = selection.pays_at_any_size()
        for of_processor in flow.processors.values():
            rewrite.pays_at_any_size |= of_processor.pays_at_any_size
            labels += of_processor.labels
            refusals += of_processor.refusals
        if labels:
            output = Output(selection, self.processor_for)
            fused = Generator(flow, output, owner=parameters[-1]).build()
            rewrite.function, rewrite.output = _wrapped(fused, wrappers), output
        rewrite.labels, rewrite.refusals = tuple(dict.fromkeys(labels)), tuple(refusals)


def _wrapped(function: FunctionType, wrappers: list[Any]) -> FunctionType:
    for wrapper in reversed(wrappers):
        function = source.rewrap(wrapper, function)
    return function


def _is_promising(function: Any, questions: Questions) -> bool:
    """Whether a function that we cannot read mentions something that a rule would look at."""
    owner = len(questions.roots) - 1
    kinds = (questions.ask((owner, name)).kind for name in function.__code__.co_names)
    return any(kind in (NormCall, ChannelNormCall, ActivationCall, RotationCall) for kind in kinds)
