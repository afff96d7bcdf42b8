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
    Job.load_profiler: True,
    Job.time_kernels: False,
    Job.resize: True,
}
GPU_ONLY = (Job.load_profiler, Job.time_kernels)


def run(
    records: dict[str, Record], device: str, processes: int, settings: Settings, out: Path
) -> None:
    """Fills in the records, and writes each to `out` whenever it has been through a phase."""
    free_gib = memory.usable_gib() if device == "cuda" else float("inf")
    workers: list[Worker] = []
    try:
        for wave in memory.waves(list(records), free_gib, processes):
            workers += [Worker(device) for _ in wave[len(workers) :]]
            budget = memory.Budget(free_gib - memory.resident_gib(wave))
            jobs = [Job(records[name], each, budget, settings) for name, each in zip(wave, workers)]
            for phase, parallel in PHASES.items():
                if device == "cuda" or phase not in GPU_ONLY:
                    _run_phase(phase, jobs, len(jobs) if parallel else 1, out)
            # The next wave needs processes without a profiler. Toys keep theirs, to save imports.
            if device == "cuda":
                _stop(workers)
    finally:
        _stop(workers)


def _run_phase(phase: Phase, jobs: list[Job], at_once: int, out: Path) -> None:
    writing = Lock()

    def advance(job: Job) -> None:
        phase(job)
        with writing:
            results.merge(out, job.record)

    with ThreadPoolExecutor(at_once) as threads:
        try:
            list(threads.map(advance, jobs))
        except BaseException:
            # Leaving the executor waits for its threads, which an interrupt should not have to.
            for job in jobs:
                job.cancel()
            raise


def _stop(workers: list[Worker]) -> None:
    """In parallel, since a process takes a while to give up its CUDA context."""
    with ThreadPoolExecutor(len(workers) or 1) as threads:
        list(threads.map(Worker.stop, workers))
