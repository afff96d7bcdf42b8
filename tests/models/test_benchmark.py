"""The model benchmark: toy runs, its bookkeeping, and its reading of a profiler's trace."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.models import kernels, memory, results, schedule, session, variants, wall, weights
from benchmarks.models.__main__ import main, parse
from benchmarks.models.job import Job, Settings
from benchmarks.models.results import Kernel, Record, Result
from benchmarks.models.targets import TARGETS, Target, judge
from benchmarks.models.variants import COMPILE, FP8, PATCHED, RMS_NORM, STOCK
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


def record(workload="flux", **variants):
    return Record(workload, {"gpu": "H100", "cpu": "Xeon", "versions": {}}, variants=variants)


def planned(name):
    return record(name, **{variant: Result() for variant in WORKLOADS[name].variants})


def test_a_toy_run_stores_its_results_and_prints_them_again(tmp_path, capsys):
    main(["llama-prefill", "--toy", "--out", str(tmp_path), "--kernels", PATCHED])
    printed = capsys.readouterr().out
    (stored,) = results.read(tmp_path).values()
    assert (*stored.variants, variants.TORCHAO_COMPILE) == WORKLOADS["llama-prefill"].variants
    for name, result in stored.variants.items():
        assert result.wall_ms > 0 and result.first_seconds > 0
        assert result.distance < (0.05 if name == FP8 else 0.02)
    assert stored.variants[FP8].weight_bytes < 0.7 * stored.variants[STOCK].weight_bytes
    assert stored.machine["cpu"] in printed
    assert f"patched {stored.variants[PATCHED].patched} modules" in printed

    main(["llama-prefill", "--report", str(tmp_path), "--kernels", PATCHED])
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_repeats_its_work(name):
    subject = WORKLOADS[name].build(CPU, True)
    first = subject.run(subject.model).clone()
    assert first.norm() > 0
    assert torch.equal(subject.run(subject.model), first)


@pytest.mark.parametrize("name", ["gpt-oss-generate", "qwen3-compiled-generate", "whisper"])
def test_generate_makes_every_token_and_its_result_is_their_logits(name):
    subject, calls = WORKLOADS[name].build(CPU, True), []
    head = subject.model.get_output_embeddings()
    head.register_forward_hook(lambda module, inputs, logits: calls.append(logits))
    result = subject.run(subject.model)
    assert f"{len(calls)} new tokens" in subject.shape
    assert torch.equal(result, torch.cat([logits[:, -1] for logits in calls]).float())


@pytest.mark.parametrize(
    ("name", "published_billions"),
    [
        ("qwen3-generate", 1.72),
        ("qwen3-8b-prefill", 8.19),
        ("llama-generate", 8.03),
        ("bert-1", 0.11),
        ("whisper", 1.54),
        ("flux", 11.89),
        ("qwen-image", 20.43),
        ("wan", 1.42),
        ("ltx-video", 1.92),
        ("sd15", 0.86),
        ("sdxl", 2.57),
    ],
)
def test_a_model_is_whole_and_its_memory_is_planned_for(name, published_billions):
    model = WORKLOADS[name].build(torch.device("meta"), False).model
    assert round(model.num_parameters() / 1e9, 2) == published_billions
    assert 0 <= WORKLOADS[name].weights_gib - weights.size_in_bytes(model) / 2**30 < 0.2


def test_variants_alternate_and_a_turn_is_timed_without_a_wait_inside_it(monkeypatch):
    events, milliseconds = [], {"a": 3, "b": 5}
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: events.append("|"))
    monkeypatch.setattr(
        wall.time, "perf_counter", lambda: sum(milliseconds.get(each, 0) for each in events) / 1e3
    )
    steps = {name: partial(events.append, name) for name in milliseconds}
    timings = wall.measure(steps, "cpu", seconds=0.1, steps_per_turn=2)
    assert re.fullmatch(r"(\|aa\|\|bb\||\|bb\|\|aa\|){7}", "".join(events))
    assert {name: each.wall_ms for name, each in timings.items()} == pytest.approx(milliseconds)


def test_a_change_in_the_hosts_pace_does_not_move_a_ratio():
    # The host slows down between the two turns of the third round.
    times = [{"a": a, "b": b} for a, b in [(10, 11), (10, 11), (10, 22), (20, 22), (20, 22)]]
    timings = wall.compare(times)
    assert timings["b"].wall_ms / timings["a"].wall_ms == pytest.approx(1.1)


def test_one_slow_turn_moves_neither_the_median_nor_its_error():
    assert wall.summarise([9, 10, 10, 11, 90]) == wall.summarise([9, 10, 10, 11, 12])
    assert wall.summarise([9, 10, 10, 11, 90]) == pytest.approx((10, 0.083, 5), abs=1e-3)


def test_an_eager_run_has_nothing_that_compiles():
    assert parse(["--eager", "--variants", STOCK, COMPILE, "liger", FP8]).variants == [STOCK, FP8]


def test_only_the_patched_variant_runs_the_kernels():
    subject = WORKLOADS["qwen3-prefill"].build(CPU, True)
    models = {name: variants.make(name, subject, "eager")[0] for name in (PATCHED, RMS_NORM, STOCK)}
    for name, model in models.items():
        with Launches() as seen:
            subject.run(model)
        assert (seen.total > 0) == (name == PATCHED)


class LocalWorker:
    """Answers in this process, and dies when it is asked to warm up `fatal`."""

    def __init__(self, fatal):
        self.fatal = fatal

    def ask(self, function, *arguments, timeout, on_gpu):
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
        job = Job(flux, LocalWorker(fatal), Settings(0, 1, resize=True))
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


def test_a_wave_is_imported_first_timed_in_turn_and_stopped_before_the_next(monkeypatch, tmp_path):
    events = []

    class LoggingWorker:
        def __init__(self, device):
            self.name = None

        def ask(self, function, *arguments, timeout, on_gpu):
            if function is session.call:
                events.append((arguments[0].__name__, self.name))
                return {STOCK: {"wall_ms": 1}}
            self.name = arguments[0]
            events.append((function.__name__ if on_gpu else "off the GPU", self.name))
            return "a shape", False

        def stop(self):
            events.append(("stop", self.name))

    monkeypatch.setattr(schedule, "Worker", LoggingWorker)
    monkeypatch.setattr(memory, "usable_gib", lambda: 44)
    records = [record(name, stock=Result()) for name in ("flux", "qwen-image", "sdxl")]
    schedule.run(records, 3, Settings(0, 1, resize=False), tmp_path)

    assert [event for event, _ in events[:3]] == ["off the GPU"] * 3
    first_wave = events[3 : events.index(("load", "qwen-image"))]
    assert {name for _, name in first_wave} == {"flux", "sdxl"}
    phases = ("time_wall", "start_trace", "trace_steps", "read_trace", "stop")
    assert [event for event, _ in first_wave[4:]] == [each for each in phases for _ in range(2)]
    assert results.read(tmp_path) == {each.workload: each for each in records}


def test_a_run_replaces_all_variants_of_its_workloads_and_keeps_the_other_workloads(tmp_path):
    wan = record("wan", stock=Result(wall_ms=3, kernels=[Kernel("add", 1.5, 2)]))
    later = record(patched=Result(wall_ms=1))
    for each in (wan, record(stock=Result(wall_ms=3), patched=Result(wall_ms=2)), later):
        results.store(tmp_path, each)
    assert results.read(tmp_path) == {"wan": wan, "flux": later}


@pytest.mark.parametrize(
    ("patched", "verdict"),
    [
        (Result(wall_ms=10.49, kernel_ms=99), "met"),
        (Result(wall_ms=10.51, kernel_ms=1), "MISSED"),
        (Result(wall_ms=1, distance=float("nan")), "MISSED: wrong result"),
        (Result(error="crashes"), "MISSED: failed"),
        (Result(kernel_ms=1), "not run"),
    ],
)
def test_verdicts_go_by_wall_time(patched, verdict):
    flux = record(patched=patched, compile=Result(kernel_ms=10, wall_ms=10))
    assert judge(Target("flux", PATCHED, COMPILE, 1 / 1.05), {"flux": flux}).text == verdict


def test_every_target_compares_variants_that_are_run():
    for target in TARGETS:
        assert {target.variant, target.baseline} <= set(WORKLOADS[target.workload].variants)


def test_each_wave_fits_on_an_h100():
    waves = memory.waves([planned(name) for name in WORKLOADS], 75)
    assert sorted(each.workload for wave in waves for each in wave) == sorted(WORKLOADS)
    for wave in waves:
        assert sum(map(memory.needed_gib, wave)) <= 75


def test_only_quantised_variants_add_to_the_weights():
    alone = memory.needed_gib(record(stock=Result()))
    assert memory.needed_gib(record(stock=Result(), patched=Result())) == alone
    assert memory.needed_gib(record(stock=Result(), fp8=Result())) > alone + 8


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
    trace = kernels.Trace()
    trace.run({"add": lambda: x + x + x, "product": partial(torch.mm, x, x)}, seconds=0)
    add, product = map(trace.read().get, ("add", "product"))
    assert add.launches == 2 and add.outside_floor_ms == pytest.approx(add.kernel_ms)
    assert product.outside_floor_ms < product.kernel_ms / 2
