from __future__ import annotations

import pytest
import torch

from normkern._dispatch.limits import impose_limits

from .cases import PLANS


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
def use_plan(device, suite_limits):
    """`use_plan(name)` imposes one of `PLANS` until the test ends."""
    anchor = torch.empty(1, device=device)

    def impose(name):
        impose_limits(anchor, *(ours or suites for ours, suites in zip(PLANS[name], suite_limits)))

    yield impose
    impose_limits(anchor, *suite_limits)


@pytest.fixture
def plans(use_plan):
    """`for plan in plans():` runs its body under each launch plan, the default one first."""

    def each_plan():
        for name in PLANS:
            use_plan(name)
            yield name
        use_plan("default plan")

    return each_plan
