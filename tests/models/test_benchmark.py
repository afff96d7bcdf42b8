"""The model benchmark: toy runs, its bookkeeping, and its reading of a profiler's trace."""

import threading
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.models import kernels, memory, results, session, variants
from benchmarks.models.__main__ import main
from benchmarks.models.job import Job, Settings
from benchmarks.models.results import Kernel, Record, Result
from benchmarks.models.subject import Step
from benchmarks.models.targets import TARGETS, Target, judge
from benchmarks.models.variants import COMPILE, PATCHED, PATCHED_COMPILE, RMS_NORM, STOCK
from benchmarks.models.workloads import WORKLOADS
from benchmarks.worker import WorkerError

from .compare import Launches

pytest.importorskip("transformers")
pytest.importorskip("diffusers")

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def one_thread():
    """As in the benchmark's workers. Toy convolutions are much slower on contended threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def record(gpu="H100", date="today", **variants):
    return Record("flux", {"gpu": gpu, "date": date, "versions": {}}, variants=variants)


def test_a_toy_run_stores_its_results_and_prints_them_again(tmp_path, capsys):
    main(["llama-prefill", "--toy", "--out", str(tmp_path), "--kernels", PATCHED])
    printed = capsys.readouterr().out
    (stored,) = results.read(tmp_path).values()
    assert (*stored.variants, variants.TORCHAO_COMPILE) == WORKLOADS["llama-prefill"].variants
    for name, result in stored.variants.items():
        assert result.wall_ms > 0 and result.first_seconds > 0
        assert result.distance < (0.05 if name == variants.FP8 else 0.02)
    assert stored.variants[variants.FP8].weight_bytes < 0.7 * stored.variants[STOCK].weight_bytes
    assert stored.variants[PATCHED_COMPILE].paired_speedup > 0
    assert f"patched {stored.variants[PATCHED].patched} modules" in printed

    main(["llama-prefill", "--report", str(tmp_path), "--kernels", PATCHED])
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_repeats_its_work(name):
    subject = WORKLOADS[name].build(CPU, True)
    step = subject.step(subject.model)
    first = step.run().clone()
    step.reset()
    assert first.norm() > 0
    assert torch.equal(step.run(), first)


def test_only_the_patched_variant_runs_the_kernels():
    subject = WORKLOADS["qwen3-prefill"].build(CPU, True)
    models = {name: variants.make(name, subject, "eager")[0] for name in (PATCHED, RMS_NORM, STOCK)}
    for name, model in models.items():
        with Launches() as seen:
            subject.step(model).run()
        assert (seen.total > 0) == (name == PATCHED)


class LocalWorker:
    """Answers in this process, and dies when it is asked to warm up `fatal`."""

    def __init__(self, fatal):
        self.fatal = fatal

    def ask(self, function, *arguments, timeout):
        if arguments == (session.Session.warm_up, (self.fatal,)):
            session._session = None
            raise WorkerError("crashes", "the process died", fatal=True)
        return function(*arguments, "cpu")

    def stop(self):
        pass


@pytest.fixture
def run_job(monkeypatch):
    monkeypatch.setattr(session, "_configure_libraries", lambda: None)
    monkeypatch.setattr(session, "_session", None)

    def run(fatal=None):
        flux = record(**{name: Result() for name in (STOCK, RMS_NORM, PATCHED)})
        job = Job(flux, LocalWorker(fatal), memory.Budget(1), Settings(0, 1, resize=True))
        job.warm_up()
        job.time_wall()
        job.resize()
        return flux

    return run


def fail(*_):
    raise ValueError("no such luck")


@pytest.mark.parametrize("crash", [False, True])
def test_a_failed_variant_leaves_the_others_their_figures(crash, run_job, monkeypatch):
    monkeypatch.setattr(variants, "_use_rms_norm", fail)
    found = run_job(fatal=RMS_NORM if crash else None).variants
    assert ("the process died" if crash else "no such luck") in found.pop(RMS_NORM).error
    assert all(result.wall_ms and result.resized_seconds for result in found.values())


def test_a_workload_that_cannot_be_built_records_why(run_job, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "flux", replace(WORKLOADS["flux"], build=fail))
    assert "no such luck" in run_job().error


def test_a_partial_run_joins_the_results_of_its_kind_of_gpu(tmp_path):
    stock = Result("monday", wall_ms=3, kernels=[Kernel("add", 1.5, 2)])
    results.merge(tmp_path, replace(record(), workload="wan"))
    results.merge(tmp_path, record(stock=stock, patched=Result("monday", wall_ms=2)))
    patched = Result("tuesday", wall_ms=1)
    results.merge(tmp_path, record(patched=patched))
    assert list(results.read(tmp_path)) == ["wan", "flux"]
    assert results.read(tmp_path)["flux"].variants == {STOCK: stock, PATCHED: patched}

    results.merge(tmp_path, record("H200", patched=patched))
    assert results.read(tmp_path)["flux"].variants == {PATCHED: patched}


@pytest.mark.parametrize(
    ("patched", "verdict"),
    [
        (Result(kernel_ms=10.29, wall_ms=99), "met"),
        (Result(kernel_ms=10.31, wall_ms=1), "MISSED"),
        (Result("later", kernel_ms=9), "met, across runs"),
        (Result(kernel_ms=1, distance=float("nan")), "MISSED: wrong result"),
        (Result(error="crashes"), "MISSED: failed"),
        (Result(), "not run"),
    ],
)
def test_verdicts(patched, verdict):
    flux = record(patched=patched, compile=Result(kernel_ms=10, wall_ms=10))
    assert judge(Target("flux", PATCHED, COMPILE, 1 / 1.03), {"flux": flux})[1] == verdict


def test_every_target_compares_variants_that_are_run():
    for target in TARGETS:
        assert {target.variant, target.baseline} <= set(WORKLOADS[target.workload].variants)


def test_an_h100_takes_every_workload_at_once_and_a_smaller_gpu_takes_turns():
    names = list(WORKLOADS)
    assert memory.waves(names, 75, 32) == [names]
    waves = memory.waves(names, 24, 32)
    assert sorted(name for wave in waves for name in wave) == sorted(names)
    for wave in waves:
        assert memory.resident_gib(wave) + max(WORKLOADS[n].working_gib for n in wave) <= 24


def test_a_request_waits_until_there_is_memory_for_it():
    budget, admitted = memory.Budget(10), threading.Event()

    def request():
        with budget.holding(11):
            admitted.set()

    with budget.holding(6), budget.holding(4):
        threading.Thread(target=request, daemon=True).start()
        assert not admitted.wait(0.1)
    assert admitted.wait(10)


def test_a_trace_gives_the_time_between_markers_and_counts_an_overlap_once():
    marker = "at::cuda::(anonymous namespace)::spin_kernel(long)"
    events = [
        {"cat": category, "name": name, "ts": start, "dur": duration}
        for category, name, start, duration in [
            ("kernel", "warm_up", 0, 500),
            ("kernel", marker, 900, 1),
            ("cuda_runtime", "cudaLaunchKernel", 950, 9000),
            ("kernel", "void normkern::forward", 2500, 1500),
            ("kernel", "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", 1000, 2000),
            ("gpu_memset", "Memset (Device)", 5000, 500),
            ("kernel", marker, 6000, 1),
        ]
    ]
    outside = [Kernel("normkern::forward", 1.0, 1), Kernel("Memset (Device)", 0.5, 1)]
    assert kernels.summarise(kernels.split(events, 1)) == (3.5, 1.5, 3, outside)
    with pytest.raises(RuntimeError, match="1 of 2 markers"):
        kernels.split(events[:-1], 1)


@pytest.mark.parametrize(
    ("name", "in_floor"),
    [
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", True),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4>>", True),
        ("triton_poi_fused_convolution_silu_3", False),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16>", False),
        ("void at::native::RowwiseMomentsCUDAKernel<c10::BFloat16>", False),
    ],
)
def test_the_floor(name, in_floor):
    assert kernels.is_floor(name) == in_floor


def test_the_profiler_sees_each_launch(cuda):
    x = torch.randn(1024, 1024, device=cuda, dtype=torch.bfloat16)
    steps = {"add": Step(lambda: x + x + x), "product": Step(partial(torch.mm, x, x))}
    add, product = kernels.measure(steps, seconds=0).values()
    assert add.launches == 2 and add.outside_floor_ms == pytest.approx(add.kernel_ms)
    assert product.outside_floor_ms < product.kernel_ms / 2
