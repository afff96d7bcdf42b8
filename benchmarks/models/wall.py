"""Wall time. The variants take turns, so that drifting clocks and a noisy host slow all alike."""

import gc
import math
import random
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from benchmarks.models.subject import Step

FEWEST_ROUNDS = 4


class Timing(NamedTuple):
    wall_ms: float
    wall_error: float  # The standard error of that median, as a share of it.
    rounds: int


def measure(
    steps: dict[str, Step], device: str, seconds: float, steps_per_turn: int
) -> dict[str, Timing]:
    times = [
        {name: milliseconds(steps[name], device, steps_per_turn) for name in order}
        for order in rounds(steps, seconds, FEWEST_ROUNDS)
    ]
    return compare(times)


def compare(times: list[dict[str, float]]) -> dict[str, Timing]:
    """From each round's times. A shared host's pace changes by a third within seconds, so a turn
    counts by its ratio to the other turns of its round."""
    paces = [statistics.geometric_mean(each.values()) for each in times]
    usual, count = statistics.median(paces), len(times[0])
    if count == 1:
        return dict.fromkeys(times[0], summarise(paces))
    timings = {
        name: summarise([each[name] * usual / pace for each, pace in zip(times, paces)])
        for name in sorted(times[0])
    }
    # A turn is part of its round's pace, which hides this much of its noise.
    hidden = math.sqrt(count / (count - 1))
    return {name: t._replace(wall_error=t.wall_error * hidden) for name, t in timings.items()}


def rounds(
    names: Iterable[str], seconds: float, fewest: int, most: float = math.inf
) -> Iterator[list[str]]:
    """The order of each round, until the time is up.

    A step inherits its clock speed from the one before, so the order is shuffled, not rotated.
    """
    order, shuffler = list(names), random.Random(0)
    deadline, count = time.perf_counter() + seconds, 0
    while count < fewest or (count < most and time.perf_counter() < deadline):
        yield shuffler.sample(order, len(order))
        count += 1


def summarise(times: list[float]) -> Timing:
    median = statistics.median(times)
    deviation = statistics.median(abs(each / median - 1) for each in times)
    # For normal noise, 1.48 makes this deviation a standard one, and a median's error is 1.25
    # times a mean's.
    return Timing(median, 1.48 * 1.25 * deviation / math.sqrt(len(times)), len(times))


def milliseconds(step: Step, device: str, count: int = 1) -> float:
    """The mean of `count` steps back to back. The host may run ahead, as in a user's loop."""
    synchronize = torch.get_device_module(device).synchronize
    gc.disable()
    try:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        synchronize()
        return (time.perf_counter() - start) * 1e3 / count
    finally:
        gc.enable()
