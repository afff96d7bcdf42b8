from __future__ import annotations

import pytest
import torch

from normkern._operators.limits import impose_limits

# Multiprocessors and blocks per cluster that send a small input down each kind of launch.
PLANS = {
    "default plan": (0, 0),
    "many-rows plan": (1, 0),
    "few-rows plan": (100_000, 0),
    "plan without clusters": (1, 1),
}


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On tensors this small, threads spend longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def plans(device, suite_limits):
    """`for plan in plans():` runs its body under each launch plan, the default one first."""
    anchor = torch.empty(1, device=device)

    def each_plan():
        for name, limits in PLANS.items():
            impose_limits(anchor, *(ours or suites for ours, suites in zip(limits, suite_limits)))
            yield name
        impose_limits(anchor, *suite_limits)

    yield each_plan
    impose_limits(anchor, *suite_limits)
