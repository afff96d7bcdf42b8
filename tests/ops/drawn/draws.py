"""Draws calls from a strategy, with fixed seeds."""

from __future__ import annotations

import dataclasses
from typing import Callable, NamedTuple

import hypothesis


class Draws(NamedTuple):
    """A source of calls. Each is a dataclass with the name of a `plan`, and a `seed`."""

    strategy: Callable  # Of the device.
    check: Callable  # Of a call and the device.
    shards: int  # Test items, for xdist to share out.
    share: float = 1.0  # Of `--cases`.


def draw(strategy, count, seed):
    """The same `count` calls for the same `seed`, each with values of its own.

    They are checked afterwards, so that one run shows every failure and none is shrunk at the cost
    of GPU time.
    """
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,  # In CI it is on by default, with one seed for all callers.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(call):
        drawn.append(dataclasses.replace(call, seed=seed * 1_000_000 + len(drawn)))

    collect()
    return drawn[1:]  # Every seed starts with the same, simplest call.
