"""What every test folder shares: devices, launch limits and the split between xdist workers."""

from __future__ import annotations

import os

import pytest
import torch

from normkern._operators.limits import impose_limits

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption(
        "--gb10",
        action="store_true",
        help="plan every launch as a GB10 would: 48 multiprocessors and no clusters",
    )


def pytest_configure(config):
    # xdist keeps a group on one worker only under --dist=loadgroup, and two `huge` tests at once
    # would run out of memory. Its workers read the command line again, so they are told as well.
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "loadgroup"
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True
        torch.set_num_threads(max(1, os.cpu_count() // config.workerinput["workercount"]))


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[CUDA])
def cuda(request):
    """In place of `device`, for a test that has no meaning on the CPU."""
    return torch.device(request.param)


@pytest.fixture(scope="session", autouse=True)
def suite_limits(pytestconfig):
    """The multiprocessors and blocks per cluster that this run imposes; 0 is the device's own."""
    if not pytestconfig.getoption("gb10"):
        return 0, 0
    limits = 48, 1
    for name in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        impose_limits(torch.empty(1, device=name), *limits)
    return limits
