"""Kernel time, from one torch.profiler trace in which the variants take turns."""

import json
import re
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.models import wall
from benchmarks.models.results import Kernel, Profile
from benchmarks.models.subject import Step

MOST_ROUNDS = 5
TOP_KERNELS = 15
GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
# torch.cuda._sleep launches this kernel, which no model does. One on each side delimits a step.
MARKER = "spin_kernel"
# The profiler drops what seems to lie outside its window, and the GPU's clock is not the host's.
MARGIN_SECONDS = 0.05

FLOOR = re.compile(
    r"nvjet|gemm|gemv|cublas|cutlass|xmma|splitKreduce|cudnn|flash|fmha|sdpa"
    r"|conv(?!ert)|fprop|dgrad|wgrad|winograd|(im|vol)2col",
    re.IGNORECASE,
)
# Inductor names its pointwise kernels after their neighbours, convolutions and attention included.
# cuDNN's changes of layout are avoidable, so they are no part of the floor either.
NOT_FLOOR = re.compile(
    r"^triton_(?!tem)|normkern|nchwToNhwc|nhwcToNchw|AddPadding|tensorTransform", re.IGNORECASE
)
BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::|c10::|std::")


class Launch(NamedTuple):
    """In microseconds."""

    start: float
    end: float
    name: str


class Trace:
    """Starts the profiler, which slows this process's launches from then on.

    Starting and reading take seconds, and leave the GPU idle. Only `run` needs it to itself.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        # A process's first trace loads the profiler, and is discarded.
        with profile(activities=[ProfilerActivity.CUDA]):
            torch.cuda._sleep(1)
        self._profiler = profile(activities=[ProfilerActivity.CUDA])
        self._profiler.start()
        time.sleep(MARGIN_SECONDS)

    def run(self, steps: dict[str, Step], seconds: float) -> None:
        for order in wall.rounds(steps, seconds, 1, MOST_ROUNDS):
            for name in order:
                _run_between_markers(steps[name])
                self._names.append(name)

    def read(self) -> dict[str, Profile]:
        runs = defaultdict(list)
        for name, launches in zip(self._names, split(self._stop(), len(self._names)), strict=True):
            runs[name].append(launches)
        return {name: summarise(each) for name, each in runs.items()}

    def _stop(self) -> list[dict[str, Any]]:
        """Exporting a trace is much quicker than `profile.events()`."""
        torch.cuda.synchronize()
        time.sleep(MARGIN_SECONDS)
        self._profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            return json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]


def split(events: list[dict[str, Any]], count: int) -> list[list[Launch]]:
    """The launches of each of the `count` steps in a Chrome trace, in the order they started."""
    launches = sorted(
        Launch(event["ts"], event["ts"] + event["dur"], event["name"])
        for event in events
        if event.get("cat") in GPU_CATEGORIES
    )
    markers = [index for index, launch in enumerate(launches) if MARKER in launch.name]
    if len(markers) != 2 * count:
        raise RuntimeError(
            f"the trace has {len(markers)} of {2 * count} markers, in {len(launches)} launches"
        )
    return [launches[first + 1 : last] for first, last in zip(markers[::2], markers[1::2])]


def summarise(runs: list[list[Launch]]) -> Profile:
    times = [_milliseconds_by_kernel(run) for run in runs]
    counts = Counter(launch.name for launch in runs[0])
    outside = sorted(name for name in set().union(*times) if not is_floor(name))
    typical = {name: statistics.median(each[name] for each in times) for name in outside}
    return Profile(
        kernel_ms=statistics.median(sum(each.values()) for each in times),
        outside_floor_ms=statistics.median(sum(each[name] for name in outside) for each in times),
        launches=statistics.median_low(map(len, runs)),
        kernels=[
            Kernel(BOILERPLATE.sub("", name)[:200], typical[name], counts[name])
            for name in sorted(typical, key=typical.__getitem__, reverse=True)[:TOP_KERNELS]
        ],
    )


def is_floor(name: str) -> bool:
    """Whether a kernel is part of a matrix product, of attention or of a convolution."""
    return bool(FLOOR.search(name)) and not NOT_FLOOR.search(name)


def _milliseconds_by_kernel(launches: list[Launch]) -> defaultdict[str, float]:
    """These add up to the union of the intervals.

    With programmatic dependent launch a kernel starts early and waits for the one before it. So
    where two overlap, the time belongs to the earlier one.
    """
    times: defaultdict[str, float] = defaultdict(float)
    busy_until = float("-inf")
    for start, end, name in launches:
        times[name] += max(0.0, end - max(start, busy_until)) / 1e3
        busy_until = max(busy_until, end)
    return times


def _run_between_markers(step: Step) -> None:
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    step()
    torch.cuda.synchronize()
    torch.cuda._sleep(1)
