"""Shares the GPU's memory among the workloads' processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

from benchmarks import machine
from benchmarks.models.workloads import WORKLOADS

# A process's CUDA context, and the kernels and workspaces of the libraries that it loads.
PROCESS_GIB = 0.9
# The workloads' needs are estimates, and a process that runs out of memory loses its result.
SPARE_GIB = 3


def usable_gib() -> float:
    return machine.free_memory("cuda") / 2**30 - SPARE_GIB


def resident_gib(names: list[str]) -> float:
    return sum(PROCESS_GIB + WORKLOADS[name].weights_gib for name in names)


def waves(names: list[str], free_gib: float, most: int) -> list[list[str]]:
    """Groups of workloads that fit on the GPU together, with room for any one of them to run."""
    groups: list[list[str]] = []
    for name in names:
        for group in groups:
            joined = [*group, name]
            working = max(WORKLOADS[each].working_gib for each in joined)
            if len(joined) <= most and resident_gib(joined) + working <= free_gib:
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


class Budget:
    """The memory that a wave's weights leave for its activations."""

    def __init__(self, gib: float) -> None:
        self._gib = gib
        self._held: list[float] = []
        self._released = Condition()

    @contextmanager
    def holding(self, gib: float) -> Iterator[None]:
        """Waits for room. A request for more than there is runs alone."""
        with self._released:
            self._released.wait_for(lambda: not self._held or sum(self._held) + gib <= self._gib)
            self._held.append(gib)
        try:
            yield
        finally:
            with self._released:
                self._held.remove(gib)
                self._released.notify_all()
