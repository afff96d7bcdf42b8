"""Several threads, each on a stream of its own, get the results that one thread gets."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from ops.registry import EACH_OP
from ops.support.backward import gradients, with_incoming
from ops.support.checklist import Checklist
from ops.support.compare import named
from ops.support.formats import SWIZZLED_FORMATS

CASES = {
    **EACH_OP,
    "swizzled": EACH_OP["rmsnorm_quant"].but(format=SWIZZLED_FORMATS["nvfp4-swizzled"]),
}
# Two threads to a shape, since calls of one shape would be the ones to share a workspace.
SIZES = [0, 1, 2, 3] * 2
ROUNDS = 3
HOLD_CYCLES = 200_000_000  # About 0.1 s, in which the threads queue up work to run at once.


def make_jobs(size, device):
    jobs = {}
    for name, case in CASES.items():
        shapes = case.shapes
        shape = (shapes.strided[0], shapes.small, shapes.several_blocks, shapes.wide[0])[size]
        jobs[name] = (case, *with_incoming(case, shape, device))
    return jobs


def run(jobs):
    results = {}
    for name, (case, arguments, incoming) in jobs.items():
        found = named(case.op(**arguments))
        if incoming:
            found = {**found, **gradients(case.op, arguments, incoming)}
        results.update({f"{name}'s {key}": tensor for key, tensor in found.items()})
    return results


def test_threads_on_their_own_streams(device):
    work = [make_jobs(size, device) for size in SIZES]
    expected = [run(jobs) for jobs in work]
    on_gpu = device.type == "cuda"
    streams = [torch.cuda.Stream() if on_gpu else None for _ in work]
    start = threading.Barrier(len(work), timeout=60)

    def in_thread(jobs, stream):
        # Or autograd would hand every backward pass to its one thread for the device.
        with torch.autograd.set_multithreading_enabled(False), torch.cuda.stream(stream):
            start.wait()
            return run(jobs)

    checklist = Checklist()
    with ThreadPoolExecutor(len(work)) as pool:
        for round in range(ROUNDS):
            if on_gpu:
                torch.cuda._sleep(HOLD_CYCLES)
                for stream in streams:
                    stream.wait_stream(torch.cuda.current_stream())
            results = list(pool.map(in_thread, work, streams))
            if on_gpu:
                torch.cuda.synchronize()
            for size, found, wanted in zip(SIZES, results, expected):
                checklist.identical(found, wanted, f"round {round}, size {size}")
    checklist.assert_passed()
