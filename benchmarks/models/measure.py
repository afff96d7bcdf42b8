"""Times the variants in turn, so that a noisy host slows all of them alike."""

import gc
import statistics
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.models.variants import STOCK
from benchmarks.models.workloads import Step, Workload


@dataclass(frozen=True)
class Result:
    workload: str
    shape: str
    variant: str
    milliseconds: float
    peak_bytes: int | None
    difference: float  # Relative L2 distance from the stock model's result.


def measure(
    workload: Workload, models: dict[str, nn.Module], device: torch.device, rounds: int
) -> list[Result]:
    steps = {name: workload.prepare(model) for name, model in models.items()}
    # The first run loads kernels and fills the allocator's cache.
    outputs = {name: _first_run(step) for name, step in steps.items()}
    peaks = {name: _peak_bytes(step, device) for name, step in steps.items()}

    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    gc.disable()
    try:
        for index in range(rounds):
            first = index % len(names)
            for name in names[first:] + names[:first]:
                times[name].append(_milliseconds(steps[name], device))
    finally:
        gc.enable()

    stock = outputs[STOCK]
    return [
        Result(
            workload.name,
            workload.shape,
            name,
            statistics.median(times[name]),
            peaks[name],
            ((outputs[name] - stock).norm() / stock.norm()).item(),
        )
        for name in names
    ]


def _first_run(step: Step) -> Tensor:
    output = step.run().float().cpu()
    step.reset()
    return output


def _peak_bytes(step: Step, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    step.run()
    step.reset()
    return torch.cuda.max_memory_allocated(device)


def _milliseconds(step: Step, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    step.run()
    synchronize(device)
    elapsed = time.perf_counter() - start
    step.reset()
    return elapsed * 1e3
