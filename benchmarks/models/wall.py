"""Wall time. The variants take turns, so that drifting clocks and a noisy host slow all alike."""

import gc
import math
import random
import statistics
import time
from collections.abc import Iterable, Iterator

import torch

from benchmarks.models.subject import Step

FEWEST_ROUNDS = 4


def rounds(names: Iterable[str], seconds: float, most: float = math.inf) -> Iterator[list[str]]:
    """The order of each round, until the time is up.

    A step inherits its clock speed from the one before, so the order is shuffled, not rotated.
    """
    order, shuffler = list(names), random.Random(0)
    deadline, count = time.perf_counter() + seconds, 0
    while count < FEWEST_ROUNDS or (count < most and time.perf_counter() < deadline):
        yield shuffler.sample(order, len(order))
        count += 1


def medians(steps: dict[str, Step], device: str, seconds: float) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for order in rounds(steps, seconds):
        for name in order:
            times[name].append(milliseconds(steps[name], device))
    return {name: statistics.median(each) for name, each in times.items()}


def paired_speedup(step: Step, baseline: Step, device: str, seconds: float) -> tuple[float, float]:
    """The speed-up of `step` and its standard error, for two steps that are too close for medians.

    Each ratio comes from four runs in the order ABBA or BAAB, in which a steady drift cancels.
    """
    steps, ratios = {"step": step, "baseline": baseline}, []
    for order in rounds(steps, seconds):
        total = dict.fromkeys(steps, 0.0)
        for name in order + order[::-1]:
            total[name] += milliseconds(steps[name], device)
        ratios.append(total["baseline"] / total["step"])
    median = statistics.median(ratios)
    deviation = statistics.median(abs(ratio - median) for ratio in ratios)
    # For normal noise, 1.48 makes this deviation a standard one, and a median's error is 1.25
    # times a mean's.
    return median, 1.48 * 1.25 * deviation / math.sqrt(len(ratios))


def milliseconds(step: Step, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    gc.disable()
    try:
        synchronize()
        start = time.perf_counter()
        step.run()
        synchronize()
        elapsed = time.perf_counter() - start
    finally:
        gc.enable()
    step.reset()
    return elapsed * 1e3
