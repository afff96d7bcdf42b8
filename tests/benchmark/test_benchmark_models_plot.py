import pytest

from benchmarks.models import results
from benchmarks.models.results import Record, Result

plot = pytest.importorskip("benchmarks.models.plot", exc_type=ImportError)


def record(workload, **variants):
    return Record(workload, {"gpu": "Test GPU", "cpu": "Test CPU"}, variants=variants)


def test_bars_go_by_wall_time_and_leave_out_wrong_and_missing_results():
    stock = Result(wall_ms=12, kernel_ms=10)
    flux = record("flux", stock=stock, patched=Result(wall_ms=16, kernel_ms=5, distance=0.01))
    wan = record("wan", stock=stock, patched=Result(wall_ms=1, kernel_ms=1, distance=0.9))
    (axes,) = plot.draw([flux, wan]).axes
    assert [(bars.get_label(), *bars.datavalues) for bars in axes.containers] == [
        ("nk.patch", 0.75)
    ]
    marks = {line.get_label(): line.get_ydata()[0] for line in axes.lines}
    assert marks == {"stock": 1, "the same by GPU time": 2}


def test_it_writes_beside_the_results_and_names_the_machine(tmp_path):
    results.store(tmp_path, record("flux", stock=Result(wall_ms=12)))
    plot.main([str(tmp_path)])
    assert "Test GPU; Test CPU" in (tmp_path / "models.svg").read_text()


def test_a_folder_without_results_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="no results to draw"):
        plot.main([str(tmp_path)])
