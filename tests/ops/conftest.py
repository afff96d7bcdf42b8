"""Fixtures for the tests of the ops: seeds, launch plans, a late kernel and GPU memory."""

import pytest
import torch

from normkern._dispatch.limits import impose_limits
from ops.support.late_copy import LATE_COPY
from ops.support.shapes import PLANS, PLANS_WITH_GB10

GIB = 2**30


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
    """`use_plan(name)` imposes one of `PLANS_WITH_GB10` until the test ends."""
    anchor = torch.empty(1, device=device)

    def impose(name):
        limits = zip(PLANS_WITH_GB10[name], suite_limits)
        impose_limits(anchor, *(ours or suites for ours, suites in limits))

    yield impose
    impose_limits(anchor, *suite_limits)


@pytest.fixture
def plans(device, use_plan):
    """`for plan in plans():` runs its body under each launch plan, the default one first."""

    def each_plan():
        # The CPU path has no plan, so there a second run only shows that its bits repeat.
        for name in list(PLANS)[: None if device.type == "cuda" else 2]:
            use_plan(name)
            yield name
        use_plan("default plan")

    return each_plan


@pytest.fixture(scope="module")
def late_copy():
    """A copy that lets the next kernel start at once, and only then takes its time to write."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    kernel = torch.cuda._compile_kernel(LATE_COPY, "late_copy")
    return lambda to, source: kernel((1, 1, 1), (1024, 1, 1), [to, source, to.nbytes])


@pytest.fixture
def reserve(cuda):
    """`reserve(bytes)` skips the test if the GPU lacks them. They go back to the GPU afterwards."""

    def check(needed):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < needed + 2 * GIB:
            pytest.skip(f"needs {needed / GIB:.0f} GiB of free GPU memory")

    yield check
    torch.cuda.empty_cache()
