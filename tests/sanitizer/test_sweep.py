"""The sanitizer's calls stay valid as the ops change, though they themselves need a GPU."""

import torch
from ops.support.probes import OperatorCalls

from normkern._jit.sources import COMMON, own_sources

from .launch import launch
from .sweep import family_of, sweep


def is_smallest(call):
    return call.rows <= 8 and call.width <= call.options.get("head_width", 32)


def test_each_family_has_calls():
    assert set(map(family_of, sweep())) == own_sources().units.keys() - {COMMON}


def test_each_call_is_one_operator_that_writes_finite_values():
    for call in filter(is_smallest, sweep()):
        with OperatorCalls() as seen:
            outputs = launch(call, torch.device("cpu"))
        assert len(seen.calls) == 2, call  # The first only imposes the plan.
        assert outputs and all(output.float().isfinite().all() for output in outputs), call
