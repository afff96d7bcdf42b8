"""Runs the compilers of several libraries side by side, and reports their progress."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from .build import Build
from .jobs import job_count
from .messages import say
from .sources import Unit


def compile_in_parallel(
    work: Sequence[tuple[Build, Unit]],
    *,
    jobs: int | None = None,
    when_compiled: Callable[[Build, Unit], None] = lambda build, unit: None,
) -> dict[str, float]:
    """Compiles each unit in its build, and returns the CPU seconds of each library by name."""
    seconds = {build.blueprint.name: 0.0 for build, _ in work}
    if not work:
        return seconds
    jobs = min(jobs or job_count(), len(work))
    targets = ", ".join(map(str, work[0][0].blueprint.targets))
    say(f"compiling {len(work)} files for {targets}, {jobs} at a time: {', '.join(seconds)}")
    # The short binding files go last, where they fill the cores that the kernels leave idle.
    ordered = sorted(work, key=lambda item: item[1].is_binding)
    pool = ThreadPoolExecutor(jobs)
    try:
        running = {pool.submit(build.compile, unit): (build, unit) for build, unit in ordered}
        for done, job in enumerate(as_completed(running), start=1):
            build, unit = running[job]
            seconds[build.blueprint.name] += job.result()
            when_compiled(build, unit)
            say(f"[{done}/{len(work)}] {unit.path} ({job.result():.1f} CPU s)")
    finally:
        pool.shutdown(cancel_futures=True)
    return seconds
