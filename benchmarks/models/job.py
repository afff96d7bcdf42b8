"""Leads one workload's process through its phases, and records figures and failures."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.models import session
from benchmarks.models.results import Record
from benchmarks.models.session import Failure, Session
from benchmarks.models.variants import PATCHED_COMPILE
from benchmarks.worker import Worker, WorkerError

STARTED = time.monotonic()


@dataclass(frozen=True)
class Settings:
    seconds: float
    timeout: float
    resize: bool


class Job:
    def __init__(self, record: Record, worker: Worker, settings: Settings) -> None:
        self.record = record
        self._worker, self._settings = worker, settings
        self._loaded = self._resizes = self._stopped = False

    def import_libraries(self) -> None:
        name = self.record.workload
        self._request("importing", None, session.import_libraries, name, on_gpu=False)

    def warm_up(self) -> None:
        """A variant that takes the process down is left out, and the others start again."""
        while not self._loaded and self._sound_variants() and self._load():
            for name in self._sound_variants():
                self._measure("warming up", name, Session.warm_up, name)

    def time_wall(self) -> None:
        self._measure("wall time", None, Session.time_wall, self._settings.seconds)

    def start_trace(self) -> None:
        self._measure("starting the trace", None, Session.start_trace)

    def trace_steps(self) -> None:
        self._measure("tracing", None, Session.trace_steps, self._settings.seconds)

    def read_trace(self) -> None:
        self._measure("reading the trace", None, Session.read_trace)

    def resize(self) -> None:
        if self._resizes and self._settings.resize:
            for name in self._sound_variants():
                # This one would only repeat the compiled variant's wait.
                if name != PATCHED_COMPILE:
                    self._measure("resizing", name, Session.resize, name)

    def stop(self) -> None:
        self._stopped = True
        self._worker.stop()

    def _load(self) -> bool:
        if self.record.error:
            return False
        if description := self._request("building", None, session.load, self.record.workload):
            self.record.shape, self._resizes = description
            self._loaded = True
        return self._loaded

    def _sound_variants(self) -> list[str]:
        return [name for name, result in self.record.variants.items() if result.error is None]

    def _measure(self, activity: str, variant: str | None, method: Any, *arguments: Any) -> None:
        if self._loaded and self._sound_variants() and not self.record.error:
            reply = self._request(activity, variant, session.call, method, arguments)
            for name, figures in (reply or {}).items():
                vars(self.record.variants[name]).update(figures)

    def _request(
        self,
        activity: str,
        variant: str | None,
        function: Callable[..., Any],
        *arguments: Any,
        on_gpu: bool = True,
    ) -> Any:
        """The reply, or None after blaming a failure on the variant or else on the workload."""
        if self._stopped:
            return None
        start, timeout = time.monotonic(), self._settings.timeout
        try:
            reply = self._worker.ask(function, *arguments, timeout=timeout, on_gpu=on_gpu)
        except WorkerError as error:
            reply = Failure(f"{error.status}: {error.detail}", error.fatal)
        if not isinstance(reply, Failure):
            self._log(activity, variant, f"{time.monotonic() - start:.1f} s")
            return reply
        if reply.fatal:
            self._worker.stop()
            self._loaded = False
        culprit = self.record.variants[variant] if variant else self.record
        culprit.error = f"{activity}: {reply.traceback.strip()}"
        self._log(activity, variant, "FAILED")
        return None

    def _log(self, activity: str, variant: str | None, outcome: str) -> None:
        text = f"{activity} {variant}" if variant else activity
        line = f"{time.monotonic() - STARTED:4.0f} s  {self.record.workload}, {text}: {outcome}\n"
        print(line, end="", file=sys.stderr, flush=True)
