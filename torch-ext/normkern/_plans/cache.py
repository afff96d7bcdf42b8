"""The plans of one place in a forward."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

from torch import nn

from .._probe.isolation import can_probe
from .generated import source_of
from .recording import Recording, real
from .signature import Signature

Planner = Callable[[Recording, Sequence[Any]], Sequence[Any]]
Table = dict[Any, Callable[..., Any]]

# Past either limit, the plans are forgotten and made again as they are needed.
_MOST_STRUCTURES = 32
_MOST_KEYS = 4096


class Plans:
    """`run(owner, *values)` returns what `planner` would, as a tuple.

    The planner runs once for each signature, on stand-ins. All layers of a kind share its plans.
    """

    run: Callable[..., tuple[Any, ...]]

    def __init__(self, planner: Planner) -> None:
        self.name = ""  # That by which generated code knows it.
        self._planner = planner
        self._tables: list[Table] = []
        self.run = self._add_structure

    def sources(self) -> list[str]:
        """Of the plans that calls have needed so far."""
        plans = (plan for table in self._tables for plan in list(table.values()))
        return list(dict.fromkeys(map(source_of, plans)))

    def _add_structure(self, owner: nn.Module, *values: Any) -> tuple[Any, ...]:
        if len(self._tables) >= _MOST_STRUCTURES:
            self._tables, self.run = [], self._add_structure
        table: Table = {}
        self._tables.append(table)
        signature = Signature(Recording(owner), values)
        run = self.run = signature.dispatcher(table, partial(self._add_plan, table), self.run)
        return run(owner, *values)

    def _add_plan(self, table: Table, key: Any, owner: nn.Module, *values: Any) -> tuple[Any, ...]:
        recording = Recording(owner)
        signature = Signature(recording, values)
        results = tuple(self._planner(recording, signature.values))
        # While a CUDA graph is captured, a kernel may be declined only for want of its probe.
        if key is not None and all(can_probe(tensor.device) for tensor in signature.tensors):
            if len(table) >= _MOST_KEYS:
                table.clear()
            table[key] = recording.function(results)
        return real(results)
