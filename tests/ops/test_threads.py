"""Several threads, each on a stream of its own, get the results that one thread gets."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from .backward import gradients, incoming_for
from .cases import OPS, RMSNORM_QUANT, SWIZZLED_FORMATS
from .compare import named
from .verdict import Verdict

CASES = {**OPS, "swizzled": RMSNORM_QUANT.but(format=SWIZZLED_FORMATS["nvfp4-swizzled"])}
# Two threads to a shape, since calls of one shape would be the ones to share a workspace.
SHAPES = [(67, 128), (33, 769), (9, 2304), (2, 41_088)] * 2
ROUNDS = 3
HOLD_CYCLES = 200_000_000  # About 0.1 s, in which the threads queue up work to run at once.


def make_jobs(shape, device):
    jobs = {}
    for name, case in CASES.items():
        arguments = case.arguments((shape[0], *case.widths(shape[1:])), device)
        jobs[name] = (case, arguments, case.formula and incoming_for(case.op(**arguments)))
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
    work = [make_jobs(shape, device) for shape in SHAPES]
    expected = [run(jobs) for jobs in work]
    on_gpu = device.type == "cuda"
    streams = [torch.cuda.Stream() if on_gpu else None for _ in work]
    start = threading.Barrier(len(work), timeout=60)

    def in_thread(jobs, stream):
        # Or autograd would hand every backward pass to its one thread for the device.
        with torch.autograd.set_multithreading_enabled(False), torch.cuda.stream(stream):
            start.wait()
            return run(jobs)

    verdict = Verdict()
    with ThreadPoolExecutor(len(work)) as pool:
        for round in range(ROUNDS):
            if on_gpu:
                torch.cuda._sleep(HOLD_CYCLES)
                for stream in streams:
                    stream.wait_stream(torch.cuda.current_stream())
            results = list(pool.map(in_thread, work, streams))
            if on_gpu:
                torch.cuda.synchronize()
            for shape, found, wanted in zip(SHAPES, results, expected):
                verdict.identical(found, wanted, f"round {round}, shape {shape}")
    verdict.assert_passed()
