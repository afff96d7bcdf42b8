"""Runs the workloads: slow preparation in parallel processes, and timing one at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from benchmarks.models import memory, results
from benchmarks.models.job import Job, Settings
from benchmarks.models.results import Record
from benchmarks.worker import Worker

Phase = Callable[[Job], None]

# Each phase, and whether the workloads go through it at once. Wall time comes before the profiler
# is loaded, since that slows every launch.
PHASES: dict[Phase, bool] = {
    Job.warm_up: True,
    Job.time_wall: False,
    Job.start_trace: True,
    Job.trace_steps: False,
    Job.read_trace: True,
    Job.resize: True,
}
TOY_PHASES = (Job.warm_up, Job.time_wall, Job.resize)


def run(records: list[Record], processes: int, settings: Settings, out: Path) -> None:
    """Fills in the records, and writes each to `out` whenever it has been through a phase."""
    for first in range(0, len(records), processes):
        batch = records[first : first + processes]
        jobs = {each.workload: Job(each, Worker("cuda"), settings) for each in batch}
        try:
            # Every process imports now, so that no wave waits for that and no timing overlaps it.
            _in_threads(Job.import_libraries, list(jobs.values()), len(jobs))
            for wave in memory.waves(batch, memory.usable_gib()):
                _run_wave([jobs[each.workload] for each in wave], out)
        finally:
            _stop(list(jobs.values()))


def run_toys(records: list[Record], settings: Settings, out: Path) -> None:
    """They follow each other in one process, to save imports."""
    worker = Worker("cpu")
    try:
        for record in records:
            job = Job(record, worker, settings)
            for phase in TOY_PHASES:
                phase(job)
            results.store(out, record)
    finally:
        worker.stop()


def _run_wave(jobs: list[Job], out: Path) -> None:
    writing = Lock()
    for phase, parallel in PHASES.items():

        def advance(job: Job, phase: Phase = phase) -> None:
            phase(job)
            with writing:
                results.store(out, job.record)

        _in_threads(advance, jobs, len(jobs) if parallel else 1)
    _stop(jobs)


def _in_threads(phase: Phase, jobs: list[Job], at_once: int) -> None:
    with ThreadPoolExecutor(at_once) as threads:
        try:
            list(threads.map(phase, jobs))
        except BaseException:
            # Leaving the executor waits for its threads, which an interrupt should not have to.
            for job in jobs:
                job.stop()
            raise


def _stop(jobs: list[Job]) -> None:
    """In parallel, since a process takes a while to give up its CUDA context."""
    _in_threads(Job.stop, jobs, len(jobs))
