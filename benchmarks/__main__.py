"""Times normkern beside a copy and its peers, and holds the results against the targets."""

import argparse
import os
import sys
from pathlib import Path

import torch

from benchmarks import machine, results, table, targets
from benchmarks.case import IMPLEMENTATIONS
from benchmarks.measure import Job
from benchmarks.schedule import COMPILED_BY_WIDTH, Schedule
from benchmarks.suites import SUITES
from benchmarks.worker import Worker, WorkerError

HERE = Path(__file__).parent
RESULTS = HERE / "results"
MOST_WORKERS = 12
GPU_BYTES_PER_WORKER = 5 * 2**30
BUILD_SECONDS = 1800.0


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)")
    add(
        "--only",
        type=lambda names: names.split(","),
        default=IMPLEMENTATIONS,
        metavar="A,B",
        help=f"the implementations to time, of {', '.join(IMPLEMENTATIONS)} (default: all)",
    )
    add("--match", default="", metavar="TEXT", help="run only the cells whose name contains this")
    add(
        "--out",
        type=Path,
        default=HERE / "scratch",
        metavar="DIR",
        help="where to write SUITE.jsonl (default: benchmarks/scratch)",
    )
    add(
        "--report",
        type=Path,
        nargs="?",
        const=RESULTS,
        metavar="DIR",
        help="time nothing; print the results in DIR (default: benchmarks/results)",
    )
    add(
        "--merge",
        type=Path,
        metavar="DIR",
        help="time nothing; bring the cells in DIR into benchmarks/results, under their GPU",
    )
    add("--workers", type=int, help="processes that compile (default: by cores and GPU memory)")
    add("--timeout", type=float, default=90.0, help="seconds until a job hangs (default: 90)")

    options = parser.parse_args(argv)
    for chosen, known in ((options.suites, SUITES), (options.only, IMPLEMENTATIONS)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    options.suites = [suite for suite in SUITES if suite in options.suites or not options.suites]
    return options


def select(options: argparse.Namespace) -> list[Job]:
    return [
        Job(suite, case, implementation)
        for suite in options.suites
        for case in SUITES[suite]
        for implementation in IMPLEMENTATIONS
        if options.match in case.label
        and implementation in options.only
        and case.offers(implementation)
    ]


def worker_count(jobs: list[Job]) -> int:
    compiling = sum(job.implementation in ("compile", *COMPILED_BY_WIDTH) for job in jobs)
    return max(1, min(MOST_WORKERS, (os.cpu_count() or 1) * 3 // 4, compiling))


def run(jobs: list[Job], options: argparse.Namespace) -> None:
    workers = [Worker("cuda") for _ in range(options.workers or worker_count(jobs))]
    try:
        first = workers[0]
        if any(job.implementation in ("normkern", "unfused") for job in jobs):
            print("loading normkern", file=sys.stderr)
            first.ask(machine.build_normkern, timeout=BUILD_SECONDS)
        writer = results.Writer(options.out, first.ask(machine.describe, timeout=options.timeout))
        room = first.ask(machine.free_memory, timeout=options.timeout) // GPU_BYTES_PER_WORKER
        used = workers[: options.workers or max(1, room)]
        for spare in workers[len(used) :]:
            spare.stop()
        Schedule(jobs, used, options.timeout, writer.write).run()
    except WorkerError as failure:
        sys.exit(f"The benchmark cannot start: {failure.detail}")
    finally:
        for worker in workers:
            worker.stop()


def report(folder: Path, suites: list[str]) -> None:
    found = results.read(folder, suites)
    if not found:
        sys.exit(f"There are no results in {folder}.")
    print(table.render(found), targets.render(found), sep="\n\n")


def merge(folder: Path, suites: list[str]) -> None:
    if not results.read(folder, suites):
        sys.exit(f"There are no results in {folder}.")
    print(*results.merge(folder, RESULTS, suites), sep="\n")


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    if options.report:
        report(options.report, options.suites)
        return
    if options.merge:
        merge(options.merge, options.suites)
        return
    jobs = select(options)
    if not jobs:
        sys.exit("No cell matches.")
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU. --report prints stored results without one.")
    run(jobs, options)
    report(options.out, list(dict.fromkeys(job.suite for job in jobs)))


if __name__ == "__main__":
    main()
