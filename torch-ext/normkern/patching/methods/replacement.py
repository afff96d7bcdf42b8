"""What runs in place of a method that a probe has recognised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic
from weakref import WeakValueDictionary

from torch import Tensor, nn

from ..._plans import guards
from ..._plans.cache import Plans
from ..._plans.generated import source_of
from ..._plans.recording import Recording
from ..._plans.step import Part, Step
from ..._probe.isolation import Skip
from ..._probe.standin import attribute
from ..._probe.verdicts import Finding, Verdict, Verdicts
from .. import slots
from ..notes import NOTES, Notes, note, note_in_plan, notes
from ..payoff import SizeRule


class Call(Step):
    """What the guard has found, the positional arguments, and the keywords with their values."""

    __slots__ = ()
    parts = (Part.FINDING, Part.ARGUMENT, Part.ARGUMENT)


class Replacement(Generic[Finding]):
    """A subclass says how the kernels do a call. `run` takes the method's place."""

    verdicts: Verdicts[Finding]

    def __init__(self, name: str, key: str | None = None) -> None:
        """A module's notes have its code under `key`, or else under the method's `name`."""
        self.name, self._key = name, key or name
        self.run = self._as_function()  # One object, by which a patched module is known.
        self._known: WeakValueDictionary[int, _Known] = WeakValueDictionary()

    def parameters(self, finding: Finding) -> Sequence[str | None]:
        """The names of the tensors that a call reads from the module."""
        return ()

    def context(self, module: nn.Module) -> tuple[Any, ...]:
        """Constants on which a plan depends, and about which the probe knows nothing."""
        return ()

    def guard(self, verdict: Verdict) -> guards.Guard:
        return guards.of_module(*verdict, self.parameters(verdict.finding))

    def otherwise(self, module: nn.Module) -> slots.Method:
        """What runs the calls that the kernels do not take."""
        return getattr(type(module), self.name)

    def launch(self, found: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """`found` is the finding, its parameters and the context. `Skip` declines the call."""
        raise NotImplementedError

    def install(self, module: nn.Module, size: SizeRule | None = None) -> None:
        slots.install(module, self.name, self.run, size)
        notes(module).generated.pop(self._key, None)
        notes(module).verdicts[self._key] = self.verdicts.verdict(module, self.name)

    def found_in(self, module: nn.Module, finding: Finding) -> tuple[Any, ...]:
        """What the guard of `finding` returns, without its tests."""
        names = self.parameters(finding)
        return finding, *(attribute(module, name) if name else None for name in names)

    def _as_function(self) -> slots.Method:
        """The dynamo of torch 2.10 cannot trace a closure that holds a bound method."""

        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            own: Notes = module.__dict__[NOTES]
            known = own.generated.get(self._key)
            if found := (known and known.guard(module)) or self._recognise(module):
                call = Call((found + self.context(module), args, tuple(kwargs.items())))
                (result,) = own.generated[self._key].plans.run(module, call)
                if result is not None:
                    return result
            return self.otherwise(module)(module, *args, **kwargs)

        return run

    def _recognise(self, module: nn.Module) -> tuple[Any, ...] | None:
        own = notes(module)
        verdict = own.verdicts[self._key] = self.verdicts.verdict(module, self.name)
        if isinstance(verdict.finding, Skip):
            note(module, verdict.finding)
            return None
        known = self._known.get(id(verdict.finding)) or _Known(self, verdict)
        own.generated[self._key] = self._known[id(verdict.finding)] = known
        return self.found_in(module, verdict.finding)

    def plan(self, recording: Recording, values: Sequence[Any]) -> Sequence[Any]:
        ((found, args, keywords),) = values
        reason = "the kernels do not take its tensors' shapes"
        try:
            with recording.attempt():
                return [self.launch(found, args, dict(keywords))]
        except Skip as skip:
            reason = str(skip)
        note_in_plan(recording, reason)
        return [None]


class _Known:
    """The code that the modules with one verdict share."""

    def __init__(self, replacement: Replacement[Any], verdict: Verdict) -> None:
        self.guard = replacement.guard(verdict)
        self.plans = Plans(replacement.plan)

    def sources(self) -> list[str]:
        return [source_of(self.guard), *self.plans.sources()]
