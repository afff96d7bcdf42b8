"""Remembers what the probes have found, without keeping a model alive."""

from __future__ import annotations

import sys
from typing import Any, Callable, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from torch import nn

from .isolation import Skip, isolated
from .standin import StandIn

Finding = TypeVar("Finding")


class Verdict(NamedTuple):
    """`finding` holds for every module that `standin` stands for."""

    standin: StandIn
    finding: Any


class _OfOneClass(list[Verdict]):
    """Unlike a plain list, it can be referred to weakly."""


class Verdicts(Generic[Finding]):
    """Probes each kind of module once, however many layers repeat it.

    A class that is made at run time may refer to its one instance, as those of `weight_norm` do.
    So its verdicts last only while a patched model holds one of them.
    """

    # Of one class. Beyond it, an attribute that changes at every step would be probed at each.
    _MOST_WHILE_RUNNING = 32

    def __init__(
        self, probe: Callable[[StandIn], Finding], standin: type[StandIn] = StandIn
    ) -> None:
        self._probe, self._standin = probe, standin
        self._known: WeakValueDictionary[tuple[int, str], _OfOneClass] = WeakValueDictionary()
        self._lasting: list[_OfOneClass] = []

    def __call__(
        self, module: nn.Module, method: str = "forward", *, while_running: bool = True
    ) -> Finding | Skip:
        return self.verdict(module, method, while_running=while_running).finding

    def verdict(
        self, module: nn.Module, method: str = "forward", *, while_running: bool = True
    ) -> Verdict:
        known = self._known.setdefault((id(type(module)), method), _OfOneClass())
        for verdict in known:
            if verdict.standin.stands_for(module):
                return verdict
        if while_running and len(known) >= self._MOST_WHILE_RUNNING:
            return Verdict(known[0].standin, Skip("its attributes keep changing"))
        standin = self._standin(module, method)
        verdict = Verdict(standin, isolated(self._probe, standin))
        standin.settle(among=known)
        if not known and _is_importable(type(module)):
            self._lasting.append(known)
        known.append(verdict)
        return verdict


def _is_importable(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {}).get(cls.__qualname__) is cls
