"""From results on disk to the table and the verdicts."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from benchmarks import results, targets
from benchmarks.__main__ import main, parse, select
from benchmarks.results import Result, Writer
from benchmarks.suites import SUITES

MACHINE = {"gpu": "Test GPU", "date": "2026-01-01", "versions": {"torch": "2.11.0"}}


def write(folder, suite, rows, **machine):
    """Stores `rows[i]`, each implementation's time or (status, time), for the suite's cell i."""
    writer = Writer(folder, MACHINE | machine)
    for case, row in zip(SUITES[suite], rows):
        for name, entry in row.items():
            status, time = entry if isinstance(entry, tuple) else ("ok", entry)
            detail = None if time else "the reason"
            writer.write(Result(suite, case.label, name, 2_000_000, status, time, detail=detail))


@pytest.fixture
def line(tmp_path, capsys):
    """The report's line that starts with some text, with single spaces."""

    def find(start):
        main(["--report", str(tmp_path)])
        (found,) = [each for each in capsys.readouterr().out.splitlines() if each.startswith(start)]
        return " ".join(found.split())

    return find


def test_the_best_peer_is_the_fastest_one_that_is_right(tmp_path, line):
    row = {"normkern": 2.0, "copy": 1.5, "eager": 0.5, "pytorch": 3.0, "flashinfer": 2.5}
    write(tmp_path, "gb10", [{**row, "quack": ("wrong", 1.0), "liger": ("missing", None)}])
    assert line("rmsnorm 1x1024x2048").endswith(
        "2.00 1000 75.0% 1.25 yes 1.50 0.50 3.00 2.50 1.00! missing"
    )
    assert line("liger missing").endswith("the reason")


@pytest.mark.parametrize(
    ("slowest", "verdict"), [(10.2, "0.980 met Test GPU 8/8"), (10.4, "0.962 MISSED")]
)
def test_the_worst_cell_decides_a_target(tmp_path, line, slowest, verdict):
    times = [9.0] * 7 + [slowest]
    write(tmp_path, "layernorm", [{"normkern": time, "liger": 10.0} for time in times])
    assert verdict in line("LayerNorm grid")
    assert line("LayerNorm grid").endswith("worst layernorm 4096x8192")
    assert line("Large backward").endswith("not run")


def test_a_fast_wrong_result_misses_its_target(tmp_path, line):
    write(tmp_path, "layernorm", [{"normkern": ("wrong", 1.0), "liger": 10.0}])
    assert " NO " in line("layernorm 512x4096")
    assert "MISSED" in line("LayerNorm grid")


def test_decode_is_judged_by_its_geometric_mean_and_says_when_partial(tmp_path, line):
    write(tmp_path, "decode", [{"normkern": 1.0, "quack": time} for time in (0.95, 1.52)])
    assert "1.202 met (2 of 11 run)" in line("RMSNorm of 1 to 32 rows")
    assert "1.000 met" in line("Every GPU cell")


@pytest.mark.parametrize(("allocated", "verdict"), [(0, "100.0% met"), (512, "MISSED")])
def test_the_million_rows_may_not_allocate(tmp_path, line, allocated, verdict):
    writer = Writer(tmp_path, MACHINE)
    for name in ("normkern", "copy"):
        writer.write(Result("million", SUITES["million"][0].label, name, 1, "ok", 9, 0, allocated))
    assert verdict in line("A million rows")


def test_every_target_has_cells():
    assert all(target.cases for target in targets.TARGETS)


def test_a_run_replaces_its_own_suites_only(tmp_path):
    write(tmp_path, "gb10", [{"normkern": 1.0}] * 2)
    write(tmp_path, "qkv", [{"normkern": 2.0}])
    write(tmp_path, "gb10", [{"normkern": 3.0}])
    times = {
        name: [cell.time("normkern") for cell in suite.cells.values()]
        for name, suite in results.read(tmp_path, SUITES).items()
    }
    assert times == {"gb10": [3.0], "qkv": [2.0]}


@pytest.mark.parametrize(("ours", "verdict"), [(14.0, "1.40 met"), (16.0, "1.60 MISSED")])
def test_host_times_are_held_against_the_matching_call_of_pytorch(tmp_path, line, ours, verdict):
    plain, quantising = {"normkern": 9.0, "pytorch": 10.0}, {"normkern": ours}
    recorded = {"normkern": 38.0, "pytorch": 20.0}
    both = {"normkern": 10 * ours, "pytorch": 100.0}
    write(tmp_path, "host", [plain, {}, {}, quantising, recorded, both])
    assert f"≤1.50 {verdict}" in line("Host time of rmsnorm_quant")
    assert "≤2.00 1.90 met" in line("Host time with a gradient")
    assert f"≤1.50 {verdict}" in line("Host time with the backward")


def test_an_op_has_one_bound_for_each_direction(tmp_path, line):
    write(tmp_path, "rope", [{"normkern": 10.0, "copy": 9.0, "quack": 9.5}] * len(SUITES["rope"]))
    assert "90.0% MISSED" in line("Large rope, ")
    assert "90.0% met" in line("Large rope backward")
    assert "0.950 MISSED" in line("Every rope cell")
    assert line("Large backward").endswith("not run")


def test_products_have_targets_by_their_rows_and_bits(tmp_path, line):
    row = {"normkern": 15.0, "copy": 12.0, "pytorch": 10.0}
    write(tmp_path, "linear", [row] * len(SUITES["linear"]))
    assert "80.0% MISSED" in line("Products of 1 to 8 rows in 8 bits")
    assert "80.0% met" in line("Products of 1 to 8 rows in 4 bits")
    assert "0.667 MISSED" in line("Products of 1 to 16 rows")
    assert "≤1.00 1.50 MISSED" in line("Products of 1 to 64 rows")
    assert "≤2.00 1.50 met" in line("Products of any number")
    assert "≤1.25 1.50 MISSED" in line("Products of 2048 rows")
    assert line("Every GPU cell").endswith("not run")


def test_quantised_experts_are_held_against_the_stock_ones_in_bf16(tmp_path, line):
    stock = {"normkern": 10.0, "batched_mm": 30.0, "grouped_mm": 14.0, "compile": 9.9}
    write(
        tmp_path, "experts", [{"normkern": 3.0} if c.format else stock for c in SUITES["experts"]]
    )
    assert "2.50 1.40 MISSED" in line("Experts of one token in bf16")
    assert "4.00 4.67 met" in line("Experts of one token in 4 bits")
    assert "0.97 0.99 met" in line("MoE block in bf16")
    assert "1.50 1.40 MISSED" in line("MoE block in fp16")
    assert "1.00 4.67 met" in line("Quantised MoE block")
    assert line("Every GPU cell").endswith("not run")


def test_a_figure_without_a_target_is_still_reported(tmp_path, line):
    write(tmp_path, "norms", [{"normkern": 10.0, "copy": 5.0}] * len(SUITES["norms"]))
    assert "- 50.0% no target" in line("Large LayerNorm into per-row NVFP4")


@pytest.fixture
def merge(tmp_path, monkeypatch):
    """Merges a run into `tmp_path`, which stands for the committed results."""
    monkeypatch.setattr("benchmarks.__main__.RESULTS", tmp_path)

    def run(suite, rows, **machine):
        with TemporaryDirectory() as folder:
            write(Path(folder), suite, rows, **machine)
            main(["--merge", folder])

    return run


def test_a_merge_replaces_whole_cells_and_keeps_the_run_of_each(tmp_path, merge, line):
    merge("gb10", [{"normkern": 1.0, "quack": 1.5}] * 2)
    merge("gb10", [{}, {"normkern": 3.0}, {"normkern": 4.0}], date="2026-02-02")
    cells = results.read(tmp_path, SUITES)["gb10"].cells.values()
    assert [(c.time("normkern"), c.time("quack"), c.machine["date"]) for c in cells] == [
        (1.0, 1.5, "2026-01-01"),
        (3.0, None, "2026-02-02"),
        (4.0, None, "2026-02-02"),
    ]
    assert line("Test GPU, 2026-01-01") and line("Test GPU, 2026-02-02")


def test_a_merge_keeps_each_gpu_in_its_own_folder(tmp_path, merge):
    merge("gb10", [{"normkern": 1.0}])
    merge("gb10", [{"normkern": 2.0}], gpu="NVIDIA H200")
    merge("qkv", [{"normkern": 3.0}], gpu="NVIDIA H200")
    assert {name: s.gpus for name, s in results.read(tmp_path, SUITES).items()} == {
        "gb10": ["Test GPU"]
    }
    assert list(results.read(tmp_path / "h200", SUITES)) == ["gb10", "qkv"]


def test_merging_an_empty_folder_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="There are no results"):
        main(["--merge", str(tmp_path)])


def test_flags_choose_the_jobs():
    jobs = select(parse(["decode", "--only", "copy,normkern", "--match", "128x"]))
    assert [(job.case.label, job.implementation) for job in jobs] == [
        ("rmsnorm 128x7168", "normkern"),
        ("rmsnorm 128x7168", "copy"),
    ]


@pytest.mark.parametrize("argv", [["decoding"], ["--only", "normkern,torch"]])
def test_an_unknown_name_is_an_error(argv, capsys):
    with pytest.raises(SystemExit):
        parse(argv)
    assert "is not one of" in capsys.readouterr().err
