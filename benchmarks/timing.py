"""Clocks: CUDA graph replays for the GPU's time, batches of eager calls for the host's."""

import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.case import Call

# A replay makes enough calls to move this much, so that the cost of launching it vanishes.
BYTES_PER_REPLAY = 2 * 2**30
MOST_CALLS_PER_REPLAY = 256
L2_MULTIPLE = 4

MILLISECONDS_PER_TIMING = 15.0
FEWEST_REPLAYS, MOST_REPLAYS = 3, 25

# The profiler drops what seems to lie outside its window, and the GPU's clock is not the host's.
PROFILER_MARGIN_SECONDS = 0.05

# A batch is too short to fill the launch queue, so the host never waits for the GPU within one.
HOST_BATCHES, HOST_CALLS_PER_BATCH = 25, 100


class CaptureError(RuntimeError):
    """A graph capture failed, which leaves the process's CUDA allocator unusable."""


def plan_rotation(bytes_moved: int, l2_bytes: int, effort: float = 1.0) -> tuple[int, int]:
    """How many sets of buffers a replay goes through, and how many times."""
    calls = math.ceil(effort * min(BYTES_PER_REPLAY / bytes_moved, MOST_CALLS_PER_REPLAY))
    sets = min(max(2, math.ceil(L2_MULTIPLE * l2_bytes / bytes_moved)), calls)
    return sets, calls // sets


def capture(call: Call) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Records `call` on the current stream, where autograd also runs a backward pass.

    Returns the graph, and the result that its replays fill.
    """
    graph = torch.cuda.CUDAGraph()
    try:
        graph.capture_begin(capture_error_mode="relaxed")
        result = call()
        graph.capture_end()
    except Exception as error:
        raise CaptureError(str(error)) from error
    return graph, result


def gpu_microseconds(make_call: Callable[[], Call], bytes_moved: int, effort: float = 1.0) -> float:
    """The median time of a call. Each `make_call()` must bring its own inputs.

    An `effort` below one makes the replays shorter and fewer.
    """
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    sets, rounds = plan_rotation(bytes_moved, l2_bytes, effort)
    calls = [make_call() for _ in range(sets)]
    calls[0]()

    def rotate() -> None:
        for _ in range(rounds):
            # A round's results live until its end, so each is written to a buffer of its own.
            results = [call() for call in calls]
            del results

    graph, _ = capture(rotate)
    (estimate,) = _replay_milliseconds(graph, 1)
    replays = min(
        max(int(effort * MILLISECONDS_PER_TIMING / estimate), FEWEST_REPLAYS), MOST_REPLAYS
    )
    return statistics.median(_replay_milliseconds(graph, replays)) * 1e3 / (sets * rounds)


def kernel_microseconds(call: Call) -> float:
    """The mean time of a call's kernels and copies, without the gaps in which the GPU is idle."""
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time.sleep(PROFILER_MARGIN_SECONDS)
        for _ in range(FEWEST_REPLAYS):
            call()
        torch.cuda.synchronize()
        time.sleep(PROFILER_MARGIN_SECONDS)
    on_gpu = (event for event in profiler.events() if event.device_type.name == "CUDA")
    return float(sum(event.time_range.elapsed_us() for event in on_gpu)) / FEWEST_REPLAYS


def host_microseconds(call: Call, wait_for_device: Callable[[], None]) -> float:
    """The median time that a call keeps the host busy."""
    seconds = []
    for _ in range(HOST_BATCHES):
        wait_for_device()
        start = time.perf_counter()
        for _ in range(HOST_CALLS_PER_BATCH):
            call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6 / HOST_CALLS_PER_BATCH


def _replay_milliseconds(graph: torch.cuda.CUDAGraph, replays: int) -> list[float]:
    # Nothing waits between replays, so the GPU always has the next one queued.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]
