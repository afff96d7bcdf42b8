"""Shares the GPU's memory among the workloads' processes."""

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


def needed_gib(record: Record) -> float:
    workload = WORKLOADS[record.workload]
    codes = workload.codes_gib * sum(name in QUANTIZED for name in record.variants)
    return PROCESS_GIB + workload.weights_gib + codes + workload.working_gib


def waves(records: list[Record], free_gib: float) -> list[list[Record]]:
    """Groups of workloads that can all run on the GPU at once."""
    groups: list[list[Record]] = []
    for record in records:
        for group in groups:
            if sum(map(needed_gib, [*group, record])) <= free_gib:
                group.append(record)
                break
        else:
            groups.append([record])
    return groups
