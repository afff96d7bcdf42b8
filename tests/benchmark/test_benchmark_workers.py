"""Real worker processes on the CPU, with peers that misbehave."""

import os
import threading
from importlib import import_module

import pytest

from benchmarks.measure import Job
from benchmarks.ops.rmsnorm import RMSNorm
from benchmarks.schedule import Schedule
from benchmarks.worker import Worker, WorkerError


class BadPeers(RMSNorm):
    def pytorch(self, x, weight):
        return lambda: x

    def flashinfer(self, x, weight):
        return import_module("a_peer_that_is_not_installed")

    def quack(self, x, weight):
        raise ValueError("unsupported width")

    def liger(self, x, weight):
        os._exit(1)


class DiesWhenTimed(RMSNorm):
    def normkern(self, x, weight):
        results = [self.formula(x, weight)]
        return lambda: results.pop() if results else os._exit(1)


class FailedBuild(RMSNorm):
    built_by_nvcc = ("flashinfer",)

    def flashinfer(self, x, weight):
        raise RuntimeError(f"nvcc failed at width {self.width}")


def hang(device):
    threading.Event().wait()


@pytest.fixture
def start_worker():
    started = []
    yield lambda: started.append(Worker("cpu")) or started[-1]
    for worker in started:
        worker.stop()


def test_bad_peers_are_named_and_lose_no_other_result(start_worker):
    expected = {
        "normkern": "ok",
        "copy": "ok",
        "eager": "ok",
        "pytorch": "wrong",
        "flashinfer": "missing",
        "quack": "fails",
        "liger": "crashes",
    }
    jobs = [Job("first", DiesWhenTimed((1, 64)), "normkern")]
    jobs += [Job("second", BadPeers((2, 64)), name) for name in expected]
    results = []
    Schedule(jobs, [start_worker(), start_worker()], 120, results.append).run()

    assert sorted((each.suite, each.implementation, each.status) for each in results) == sorted(
        [("first", "normkern", "crashes"), *(("second", *item) for item in expected.items())]
    )
    assert all(each.microseconds or each.detail for each in results)


def test_a_build_that_fails_is_not_tried_for_each_cell(start_worker):
    cases = [FailedBuild((1, width)) for width in (64, 128)]
    jobs = [Job("", case, name) for case in cases for name in ("eager", "flashinfer")]
    results = []
    Schedule(jobs, [start_worker()], 120, results.append).run()
    failure = ("fails", "RuntimeError: nvcc failed at width 64")
    assert [(each.status, each.detail) for each in results] == [failure] * 2 + [("ok", None)] * 2


def test_a_worker_that_hangs_is_replaced(start_worker):
    worker = start_worker()
    with pytest.raises(WorkerError) as raised:
        worker.ask(hang, timeout=0.1)
    assert (raised.value.status, raised.value.fatal) == ("hangs", True)
    assert worker.ask(str.upper, timeout=120) == "CPU"
