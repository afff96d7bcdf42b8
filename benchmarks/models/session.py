"""What happens in a worker process: one workload is built, warmed up and measured."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._dynamo.config
import torch._inductor.config
from torch import Tensor, nn

from benchmarks.models import kernels, variants, wall, weights
from benchmarks.models.subject import Step
from benchmarks.models.workloads import WORKLOADS

# For each variant, some fields of its Result.
Figures = dict[str, dict[str, Any]]

# By default each process would start a compiling subprocess for every core.
COMPILE_THREADS = 4
# Kernel time is steadier than wall time, so it is measured for this share of as long.
TRACED_SHARE = 0.1


class Failure(NamedTuple):
    traceback: str
    fatal: bool = False  # The process cannot be used again.


class Session:
    """On the CPU the models are toys, and are traced without generating code."""

    def __init__(self, workload: str, device: str) -> None:
        torch.manual_seed(0)
        self._device, self._workload = device, WORKLOADS[workload]
        self._subject = self._workload.build(torch.device(device), device == "cpu")
        self._models: dict[str, nn.Module] = {}
        self._steps: dict[str, Step] = {}
        # This also loads the libraries' kernels, and has cuDNN plan for every length of the step.
        # The first variant would otherwise pay for both.
        self._expected = self._subject.run(self._subject.model)

    def describe(self) -> tuple[str, bool]:
        """The shape, and whether there is a second resolution."""
        return self._subject.shape, self._subject.resized is not None

    def warm_up(self, name: str) -> Figures:
        start = time.perf_counter()
        backend = "inductor" if self._device == "cuda" else "eager"
        model, coverage = variants.make(name, self._subject, backend)
        step = partial(self._subject.run, model)
        wall.milliseconds(step, self._device)
        seconds = time.perf_counter() - start
        # A first call may take a path of its own, so a later one is what has to be right.
        output, working_bytes = self._run_and_watch_memory(step)
        weight_bytes = weights.size_in_bytes(model)
        self._models[name], self._steps[name] = model, step
        figures = {
            "first_seconds": seconds,
            "distance": _distance(output, self._expected),
            "weight_bytes": weight_bytes,
            "peak_bytes": None if working_bytes is None else weight_bytes + working_bytes,
        }
        return {name: {**figures, **coverage}}

    def time_wall(self, seconds_each: float) -> Figures:
        # The allocator's cache was emptied after the last request, and this fills it again.
        next(iter(self._steps.values()))()
        seconds = seconds_each * len(self._steps) * self._workload.patience
        timings = wall.measure(self._steps, self._device, seconds, self._workload.steps_per_turn)
        return {name: timing._asdict() for name, timing in timings.items()}

    def start_trace(self) -> None:
        self._trace = kernels.Trace()

    def trace_steps(self, seconds_each: float) -> None:
        self._trace.run(self._steps, TRACED_SHARE * seconds_each * len(self._steps))

    def read_trace(self) -> Figures:
        return {name: profile._asdict() for name, profile in self._trace.read().items()}

    def resize(self, name: str) -> Figures:
        """Comes last, since a compiled model goes on to use its dynamic-shape kernels."""
        assert self._subject.resized
        # Plans that cuDNN makes for the new size would otherwise count against the first variant.
        self._subject.resized(self._subject.model)
        step = partial(self._subject.resized, self._models[name])
        return {name: {"resized_seconds": wall.milliseconds(step, self._device) / 1e3}}

    def _run_and_watch_memory(self, step: Step) -> tuple[Tensor, int | None]:
        """The output, and the most that the step held beyond what was allocated before it."""
        if self._device != "cuda":
            return step(), None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return step(), torch.cuda.max_memory_allocated() - before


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
        _configure_libraries()
        gc.unfreeze()
        torch.compiler.reset()
        _session = Session(workload, device)
        return _session.describe()

    return _guarded(start)


def call(method: Callable[..., Any], arguments: tuple[Any, ...], device: str) -> Any:
    return _guarded(lambda: method(_session, *arguments))


def _configure_libraries() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # Whisper's `generate` warns in every call.
    torch._inductor.config.compile_threads = COMPILE_THREADS
    # A block is compiled once for each variant and shape. Past the limit it would silently run
    # eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception:
        text = traceback.format_exc()
        # After a CUDA error the worker sends a summary of its own in place of this reply.
        print(text, file=sys.stderr, flush=True)
        return Failure(text)


def _distance(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
