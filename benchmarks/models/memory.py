"""Shares the GPU's memory among the workloads' processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

from benchmarks import machine
from benchmarks.models.results import Record
from benchmarks.models.variants import QUANTIZED
from benchmarks.models.workloads import WORKLOADS

# A process's CUDA context, and the kernels and workspaces of the libraries that it loads.
PROCESS_GIB = 0.9
# The workloads' needs are estimates, and a process that runs out of memory loses its result.
SPARE_GIB = 3


def usable_gib() -> float:
    return machine.free_memory("cuda") / 2**30 - SPARE_GIB


def resident_gib(records: list[Record]) -> float:
    total = 0.0
    for record in records:
        workload = WORKLOADS[record.workload]
        quantized = sum(name in QUANTIZED for name in record.variants)
        total += PROCESS_GIB + workload.weights_gib + quantized * workload.codes_gib
    return total


def waves(records: list[Record], free_gib: float) -> list[list[Record]]:
    """Groups of workloads that fit on the GPU together, with room for any one of them to run."""
    groups: list[list[Record]] = []
    for record in records:
        for group in groups:
            joined = [*group, record]
            working = max(WORKLOADS[each.workload].working_gib for each in joined)
            if resident_gib(joined) + working <= free_gib:
                group.append(record)
                break
        else:
            groups.append([record])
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
