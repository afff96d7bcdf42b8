"""Leads one workload's process through its phases, and records figures and failures."""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from benchmarks.models import session
from benchmarks.models.memory import Budget
from benchmarks.models.results import Record
from benchmarks.models.session import Failure, Session
from benchmarks.models.variants import PATCHED_COMPILE
from benchmarks.models.workloads import WORKLOADS
from benchmarks.worker import Worker, WorkerError

STARTED = time.monotonic()


@dataclass(frozen=True)
class Settings:
    seconds: float
    timeout: float
    resize: bool


class Job:
    def __init__(self, record: Record, worker: Worker, budget: Budget, settings: Settings) -> None:
        self.record = record
        self._worker, self._budget, self._settings = worker, budget, settings
        self._workload = WORKLOADS[record.workload]
        self._loaded = self._resizes = self._cancelled = False

    def warm_up(self) -> None:
        """A variant that takes the process down is left out, and the others start again."""
        while not self._loaded and self._sound_variants() and self._load():
            for name in self._sound_variants():
                self._measure("warming up", name, Session.warm_up, name)

    def time_wall(self) -> None:
        seconds = self._settings.seconds * self._workload.patience
        self._measure("wall time", None, Session.time_wall, seconds)

    def load_profiler(self) -> None:
        self._call("loading the profiler", None, Session.load_profiler)

    def time_kernels(self) -> None:
        self._measure("kernel time", None, Session.time_kernels, self._settings.seconds)

    def resize(self) -> None:
        if self._resizes and self._settings.resize:
            for name in self._sound_variants():
                # This one would only repeat the compiled variant's wait.
                if name != PATCHED_COMPILE:
                    self._measure("resizing", name, Session.resize, name)

    def cancel(self) -> None:
        self._cancelled = True
        self._worker.stop()

    def _load(self) -> bool:
        name = self.record.workload
        # Imports are slow, so they do not wait for GPU memory or keep it from other workloads.
        self._request("importing", None, session.import_libraries, name, on_gpu=False)
        if self.record.error:
            return False
        if description := self._request("building", None, session.load, name):
            self.record.shape, self._resizes = description
            self._loaded = True
        return self._loaded

    def _sound_variants(self) -> list[str]:
        return [name for name, result in self.record.variants.items() if result.error is None]

    def _measure(self, activity: str, variant: str | None, *call: Any) -> None:
        for name, figures in (self._call(activity, variant, *call) or {}).items():
            vars(self.record.variants[name]).update(figures)
            if name == variant:
                self._log(f"{activity} {variant}: done")
        if self._loaded and variant is None:
            self._log(f"{activity}: done")

    def _call(self, activity: str, variant: str | None, method: Any, *arguments: Any) -> Any:
        if not (self._loaded and self._sound_variants()):
            return None
        return self._request(activity, variant, session.call, method, arguments)

    def _request(
        self,
        activity: str,
        variant: str | None,
        function: Callable[..., Any],
        *arguments: Any,
        on_gpu: bool = True,
    ) -> Any:
        """The reply, or None after blaming a failure on the variant or else on the workload."""
        with self._budget.holding(self._workload.working_gib) if on_gpu else nullcontext():
            if self._cancelled:
                return None
            try:
                reply = self._worker.ask(function, *arguments, timeout=self._settings.timeout)
            except WorkerError as error:
                reply = Failure(f"{error.status}: {error.detail}", error.fatal)
            if not isinstance(reply, Failure):
                return reply
            if reply.fatal:
                self._worker.stop()
                self._loaded = False
        culprit = self.record.variants[variant] if variant else self.record
        culprit.error = f"{activity}: {reply.traceback.strip()}"
        self._log(f"{activity} {variant or 'workload'}: FAILED")
        return None

    def _log(self, text: str) -> None:
        line = f"{time.monotonic() - STARTED:4.0f} s  {self.record.workload}, {text}\n"
        print(line, end="", file=sys.stderr, flush=True)
