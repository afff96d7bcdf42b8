"""Checks in each call that a callee is still what a probe has found it to be."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Callable, NamedTuple

from torch import nn

from ..._plans.guards import Guard
from ..._probe.isolation import Skip
from ..notes import note
from .site import Check

_MOST_CALLEES = 4096


class Vouched(NamedTuple):
    found: tuple[Any, ...]  # What the guard would return.
    key: Hashable  # Callees with the same key share a guard.
    guard: Callable[[], Guard]  # Makes that guard.


def guarded(name: str, vouch: Callable[[Any], Vouched | Skip]) -> Check:
    """A check that asks `vouch`, and with it the probes, only when a cached guard fails."""
    by_key: dict[Hashable, Guard] = {}
    by_callee: dict[int, Guard] = {}  # An id may be reused, and then merely picks a wrong guard.
    latest: Guard | None = None

    def check(owner: nn.Module, callee: Any) -> Any:
        nonlocal latest
        guard = by_callee.get(id(callee), latest)
        if guard is not None and (found := guard(callee)):
            return found
        vouched = vouch(callee)
        if isinstance(vouched, Skip):
            note(owner, vouched)
            return None
        if len(by_callee) >= _MOST_CALLEES:
            by_callee.clear()
        latest = by_key.get(vouched.key) or by_key.setdefault(vouched.key, vouched.guard())
        by_callee[id(callee)] = latest
        return vouched.found

    check.__name__ = name
    return check
