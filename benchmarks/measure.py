"""What a worker does with one implementation of one cell: check it, and later time it."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.accuracy import Accuracy
from benchmarks.case import Call, Case
from benchmarks.inputs import Draw
from benchmarks.timing import capture, gpu_microseconds, host_microseconds, kernel_microseconds

# The driver's copy, and a kernel that reads and writes every word. The faster one is the limit.
COPIES: tuple[Callable[[Tensor], Tensor], ...] = (torch.clone, torch.bitwise_not)


class Job(NamedTuple):
    suite: str
    case: Case
    implementation: str

    def draw(self, device: str) -> Draw:
        # Its own seed, or the last job's result, left in reused memory, could pass for this one's.
        return Draw(device, zlib.crc32(f"{self.case.label} {self.implementation}".encode()))


class Checked(NamedTuple):
    accuracy: Accuracy
    allocated: int  # the most bytes that one call held, its results included


def check(job: Job, device: str) -> Checked:
    """Compiles whatever the call needs, then compares a replay of it with fp64."""
    if job.implementation == "copy":
        return Checked(Accuracy(ok=True, error=0.0), allocated=0)
    case, draw = job.case, job.draw(device)
    if device == "cpu":
        inputs = case.inputs(draw)
        checker = case.checker(inputs)
        return Checked(checker(case.bind(job.implementation, inputs)()), allocated=0)

    allocated = _allocation(case.bind(job.implementation, case.inputs(draw)))
    torch.cuda.empty_cache()
    inputs = case.inputs(draw)
    checker, call = case.checker(inputs), case.bind(job.implementation, inputs)
    if case.waits_for_gpu(job.implementation):
        return Checked(checker(call()), allocated)
    graph, result = capture(call)
    graph.replay()
    return Checked(checker(result), allocated)


def microseconds(job: Job, device: str) -> float:
    case, draw = job.case, job.draw(device)

    def clock(make_call: Callable[[], Call]) -> float:
        if device == "cpu":
            return host_microseconds(make_call(), torch.cpu.synchronize)
        if case.host_time:
            return host_microseconds(make_call(), torch.cuda.synchronize)
        if case.waits_for_gpu(job.implementation):
            return kernel_microseconds(make_call())
        return gpu_microseconds(make_call, case.bytes_moved)

    if job.implementation == "copy":
        return min(clock(partial(bind_copy, copy, case.bytes_moved, draw)) for copy in COPIES)
    return clock(lambda: case.bind(job.implementation, case.inputs(draw)))


def bind_copy(copy: Callable[[Tensor], Tensor], bytes_moved: int, draw: Draw) -> Call:
    # Half of the bytes are read and half are written, in whole 16-byte vectors.
    words = 4 * (bytes_moved // 32)
    return partial(copy, draw.bias((words,), torch.float32).view(torch.int32))


def _allocation(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before
