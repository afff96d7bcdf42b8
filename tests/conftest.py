"""What every test folder shares: the build, devices, launch limits and xdist's split."""

from __future__ import annotations

import os
import subprocess
import sys
from collections import Counter, defaultdict

import local_variant
import pytest
import torch

# Not in a hook: pytest imports the other conftest files, and with them normkern, before any runs.
VARIANT = local_variant.import_as_normkern()
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# Not in pyproject.toml, which kernel-builder's ci-test does not get.
MARKERS = (
    "gpu: needs a CUDA GPU",
    "huge: takes tens of GB of GPU memory, so all of these share one xdist worker",
    "kernels_ci: the subset that kernel-builder's CI runs, in under a minute",
    "real_thresholds: a patched model chooses between a kernel and PyTorch by size, as for users",
    "xdist_group: runs on the same worker as the rest of its group, if xdist is installed",
)


def pytest_addoption(parser):
    parser.addoption(
        "--gb10",
        action="store_true",
        help="plan every launch for a GB10's multiprocessors and registers, without clusters",
    )
    parser.addoption(
        "--cases",
        type=int,
        default=468,
        help="how many calls tests/ops/contract/test_properties.py draws for each device",
    )
    parser.addoption(
        "--variant",
        choices=["prebuilt", "jit"],
        help="fail unless the tests run on this kind of Hub variant, named by LOCAL_KERNELS",
    )


def pytest_report_header():
    return [f"normkern: {VARIANT.__file__}, through get_kernel"] if VARIANT else []


def pytest_terminal_summary(terminalreporter):
    """Adds up the drawn cases that ran, from the reports, which xdist's workers send too."""
    ran, failed = Counter(), Counter()
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            if counts := dict(getattr(report, "user_properties", ())).get("drawn cases"):
                device, cases, failures = counts
                ran[device] += cases
                failed[device] += failures
    for device in ran:
        terminalreporter.line(
            f"drawn cases on {device}: {ran[device]} ran, {failed[device]} failed"
        )


def pytest_configure(config):
    # PyTorch lists its factory functions once, in the first `with torch.device`. If that comes
    # while transformers loads a model and has replaced linspace, linspace ignores it for good.
    with torch.device("meta"):
        torch.empty(0)
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    wanted = config.getoption("variant")
    if wanted and not (VARIANT and local_variant.kind_of(VARIANT) == wanted):
        raise pytest.UsageError(
            f"--variant={wanted} needs LOCAL_KERNELS=org/normkern=<a {wanted} variant's folder>, "
            f"but get_kernel loaded {VARIANT.__file__ if VARIANT else 'nothing'}"
        )
    # xdist keeps a group on one worker only under --dist=loadgroup, and two `huge` tests at once
    # would run out of memory. Its workers read the command line again, so they are told as well.
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "loadgroup"
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True
        torch.set_num_threads(max(1, os.cpu_count() // config.workerinput["workercount"]))


def pytest_ignore_collect(collection_path, config):
    """`-m kernels_ci` imports only the test files that spell out that mark.

    kernel-builder's ci-test lacks the files and packages that the others import.
    """
    if config.option.markexpr != "kernels_ci":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return None if any(b"mark.kernels_ci" in file.read_bytes() for file in files) else True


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


@pytest.fixture(autouse=True)
def true_free_memory(request):
    """A `huge` test asks how much memory is free, and on a GB10 would skip for no reason."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("huge"):
            from gpu_memory import mem_get_info

            patch.setattr(torch.cuda, "mem_get_info", mem_get_info)
        yield


@pytest.fixture(autouse=True)
def kernels_at_any_size(request, monkeypatch):
    """The tests' tensors are so small that a patched model would prefer PyTorch's own ops."""
    if not request.node.get_closest_marker("real_thresholds"):
        monkeypatch.setattr("normkern.patching.payoff.LARGE_BYTES", defaultdict(int))


@pytest.fixture(scope="module")
def local_repository(tmp_path_factory, pytestconfig):
    """`get_kernel` finds org/normkern offline: the variant under test, or else a fresh JIT one."""
    with pytest.MonkeyPatch.context() as patch:
        if not VARIANT:
            folder = tmp_path_factory.mktemp("repository")
            script = pytestconfig.rootpath / "scripts/assemble_jit.py"
            subprocess.run([sys.executable, script, "--out", folder / "build"], check=True)
            patch.setenv("LOCAL_KERNELS", f"org/normkern={folder}")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="session", autouse=True)
def only_the_variant_is_imported():
    """Runs after collection, when every test module has made its imports."""
    if VARIANT:
        import normkern

        assert normkern is VARIANT
        assert not local_variant.foreign_modules(VARIANT)


@pytest.fixture(scope="session", autouse=True)
def suite_limits(pytestconfig):
    """The arguments of `impose_limits` that hold throughout this run."""
    from normkern._dispatch.limits import impose_limits

    if not pytestconfig.getoption("gb10"):
        return 0, 0, False
    limits = 48, 1, True
    for name in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        impose_limits(torch.empty(1, device=name), *limits)
    return limits
