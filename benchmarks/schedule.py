"""Spreads jobs over workers, so that compilation is parallel and no timing shares the GPU.

Compiling launches kernels too, so there are two phases. All workers check their jobs at once, which
compiles them. Then the jobs are timed one at a time, each by the worker that compiled it.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any

from benchmarks import measure
from benchmarks.case import IMPLEMENTATIONS
from benchmarks.measure import Checked, Job
from benchmarks.results import Result
from benchmarks.worker import Worker, WorkerError
from normkern._progress import Progress

# These compile a kernel for each width, whatever the number of rows.
COMPILED_BY_WIDTH = ("flashinfer", "quack", "liger", "humming", "gemlite")
SLOW_TO_COMPILE = ("humming", "gemlite")
SLOW_TIMEOUT_MULTIPLE = 2


class Schedule:
    """Gives `record` exactly one result for each job."""

    def __init__(
        self,
        jobs: Sequence[Job],
        workers: Sequence[Worker],
        timeout: float,
        record: Callable[[Result], None],
    ) -> None:
        self._pending = list(jobs)
        self._workers = workers
        self._timeout = timeout
        self._record = record
        self._checked: dict[Job, tuple[Worker, Checked]] = {}
        self._unbuilt: dict[Hashable, WorkerError] = {}
        self._lock = Lock()

    def run(self) -> None:
        # A worker that dies takes its compiled kernels with it, so its jobs come round again.
        while self._pending:
            while unchecked := [job for job in self._pending if job not in self._checked]:
                self._check_in_parallel(unchecked)
            self._time_one_by_one()

    def _check_in_parallel(self, jobs: list[Job]) -> None:
        batches = _batches(jobs)
        progress = Progress("compiling and checking", len(jobs))

        def work(index: int, worker: Worker) -> None:
            # Importing a compiler takes seconds, so a third of the workers start from the other
            # end of the queue, and few have to import them all.
            take = batches.pop if index % 3 == 2 else batches.popleft
            while True:
                try:
                    batch = take()
                except IndexError:
                    return
                for job in batch:
                    self._check(worker, job)
                    progress.advance()

        with ThreadPoolExecutor(len(self._workers)) as threads:
            try:
                list(threads.map(work, range(len(self._workers)), self._workers))
            finally:
                batches.clear()  # or an interrupt would wait for them all

    def _check(self, worker: Worker, job: Job) -> None:
        # A build that failed or hung would do so again for each cell, and take as long each time.
        if earlier := self._unbuilt.get(_kernel(job)):
            with self._lock:
                self._finish(job, earlier.status, detail=earlier.detail)
            return
        timeout = self._timeout * (SLOW_TIMEOUT_MULTIPLE if _compiles_slowly(job) else 1)
        try:
            checked = worker.ask(measure.check, job, timeout=timeout)
        except WorkerError as failure:
            if _runs_nvcc(job) and not self._has_built(job):
                self._unbuilt[_kernel(job)] = failure
            self._fail(worker, job, failure)
        else:
            with self._lock:
                self._checked[job] = worker, checked

    def _has_built(self, job: Job) -> bool:
        with self._lock:
            return any(_kernel(other) == _kernel(job) for other in self._checked)

    def _time_one_by_one(self) -> None:
        progress = Progress("timing", len(self._pending))
        for job in list(self._pending):
            if job in self._checked:
                self._time(job, *self._checked[job])
            progress.advance()

    def _time(self, job: Job, worker: Worker, checked: Checked) -> None:
        try:
            microseconds = worker.ask(measure.microseconds, job, timeout=self._timeout)
        except WorkerError as failure:
            self._fail(worker, job, failure)
            return
        ok, error = checked.accuracy
        self._finish(
            job,
            "ok" if ok else "wrong",
            microseconds=round(microseconds, 3),
            error=float(f"{error:.3g}") if math.isfinite(error) else None,
            allocated=checked.allocated,
        )

    def _fail(self, worker: Worker, job: Job, failure: WorkerError) -> None:
        with self._lock:
            if failure.fatal:
                self._checked = {
                    other: entry for other, entry in self._checked.items() if entry[0] is not worker
                }
            self._finish(job, failure.status, detail=failure.detail)

    def _finish(self, job: Job, status: str, **details: Any) -> None:
        self._pending.remove(job)
        suite, case, implementation = job
        self._record(Result(suite, case.label, implementation, case.bytes_moved, status, **details))


def _runs_nvcc(job: Job) -> bool:
    return job.implementation in job.case.built_by_nvcc


def _compiles_slowly(job: Job) -> bool:
    return _runs_nvcc(job) or job.implementation in SLOW_TO_COMPILE


def _kernel(job: Job) -> Hashable:
    """The same for jobs that share what they compile."""
    _, case, implementation = job
    if _runs_nvcc(job):
        return implementation, case.name
    if implementation in COMPILED_BY_WIDTH:
        return implementation, case.name, case.compiled_for
    return job


def _batches(jobs: list[Job]) -> deque[list[Job]]:
    """The jobs by implementation, those that share a compiled kernel in one batch.

    Those that take the longest to compile come first.
    """

    def order(job: Job) -> tuple[bool, int]:
        return not _compiles_slowly(job), IMPLEMENTATIONS.index(job.implementation)

    batches: defaultdict[Hashable, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=order):
        batches[_kernel(job)].append(job)
    return deque(batches.values())
