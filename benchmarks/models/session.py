"""What happens in a worker process: one workload is built, warmed up and measured."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch._dynamo.config
import torch._inductor.config
from torch import Tensor, nn

from benchmarks.models import kernels, variants, wall, weights
from benchmarks.models.subject import Step
from benchmarks.models.variants import COMPILE, PATCHED_COMPILE
from benchmarks.models.workloads import WORKLOADS
from benchmarks.timing import CaptureError

# For each variant, some fields of its Result.
Figures = dict[str, dict[str, Any]]

# By default each process would start a compiling subprocess for every core.
COMPILE_THREADS = 4


class Failure(NamedTuple):
    traceback: str
    fatal: bool  # The process cannot be used again.


class Session:
    """On the CPU the models are toys, and are traced without generating code."""

    def __init__(self, workload: str, device: str) -> None:
        torch.manual_seed(0)
        self._device = device
        self._subject = WORKLOADS[workload].build(torch.device(device), device == "cpu")
        self._models: dict[str, nn.Module] = {}
        self._steps: dict[str, Step] = {}
        # This also loads the libraries' kernels, which the first variant would otherwise pay for.
        self._expected = _output(self._subject.step(self._subject.model))

    def describe(self) -> tuple[str, bool]:
        """The shape, and whether there is a second resolution."""
        return self._subject.shape, self._subject.resized is not None

    def warm_up(self, name: str) -> Figures:
        start = time.perf_counter()
        backend = "inductor" if self._device == "cuda" else "eager"
        model, coverage = variants.make(name, self._subject, backend)
        step = self._subject.step(model)
        wall.milliseconds(step, self._device)
        seconds = time.perf_counter() - start
        # A first call may take a path of its own, so a later one is what has to be right.
        wall.milliseconds(step, self._device)
        distance = _distance(_output(step), self._expected)
        self._models[name], self._steps[name] = model, step
        figures = {"first_seconds": seconds, "distance": distance, **coverage}
        return {name: {**figures, "weight_bytes": weights.size_in_bytes(model)}}

    def time_wall(self, seconds: float) -> Figures:
        # Besides finding the peaks, this round fills the allocator's cache.
        peaks = {name: self._peak_bytes(step) for name, step in self._steps.items()}
        figures: Figures = {
            name: {"wall_ms": median, "peak_bytes": peaks[name]}
            for name, median in wall.medians(self._steps, self._device, seconds).items()
        }
        if COMPILE in figures and PATCHED_COMPILE in figures:
            pair = self._steps[PATCHED_COMPILE], self._steps[COMPILE]
            speedup, error = wall.paired_speedup(*pair, self._device, 1.5 * seconds)
            figures[PATCHED_COMPILE].update(paired_speedup=speedup, paired_error=error)
        return figures

    def load_profiler(self) -> None:
        kernels.load_profiler()

    def time_kernels(self, seconds: float) -> Figures:
        profiles = kernels.measure(self._steps, seconds)
        return {name: profile._asdict() for name, profile in profiles.items()}

    def resize(self, name: str) -> Figures:
        """Comes last, since a compiled model goes on to use its dynamic-shape kernels."""
        assert self._subject.resized
        # Plans that cuDNN makes for the new size would otherwise count against the first variant.
        self._subject.resized(self._subject.model).run()
        elapsed = wall.milliseconds(self._subject.resized(self._models[name]), self._device)
        return {name: {"resized_seconds": elapsed / 1e3}}

    def _peak_bytes(self, step: Step) -> int | None:
        if self._device != "cuda":
            return None
        torch.cuda.reset_peak_memory_stats()
        wall.milliseconds(step, self._device)
        return torch.cuda.max_memory_allocated()


_session: Session | None = None


def import_libraries(workload: str, device: str) -> Failure | None:
    """Building the toy imports all that the real model needs, and takes no GPU memory."""

    def build_toy() -> None:
        _configure_libraries()
        WORKLOADS[workload].build(torch.device("cpu"), True)

    return _guarded(build_toy)


def load(workload: str, device: str) -> tuple[str, bool] | Failure:
    """Makes `workload` this process's session, in place of any other, and describes it."""

    def start() -> tuple[str, bool]:
        global _session
        _session = None
        gc.unfreeze()
        torch.compiler.reset()
        _session = Session(workload, device)
        return _session.describe()

    return _guarded(start)


def call(method: Callable[..., Any], arguments: tuple[Any, ...], device: str) -> Any:
    return _guarded(lambda: method(_session, *arguments))


def _configure_libraries() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch._inductor.config.compile_threads = COMPILE_THREADS
    # A block that uses a cache is compiled once for each layer and variant. Past the limit it
    # would silently run eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        text = traceback.format_exc()
        # After a CUDA error the worker sends a summary of its own in place of this reply.
        print(text, file=sys.stderr, flush=True)
        return Failure(text, fatal=isinstance(error, CaptureError))


def _output(step: Step) -> Tensor:
    output = step.run().to("cpu", copy=True)
    step.reset()
    return output


def _distance(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
