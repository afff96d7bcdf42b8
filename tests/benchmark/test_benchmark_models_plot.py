import pytest

from benchmarks.models import results
from benchmarks.models.results import Record, Result

plot = pytest.importorskip("benchmarks.models.plot", exc_type=ImportError)


def record(workload, **variants):
    return Record(workload, {"gpu": "Test GPU"}, variants=variants)


def test_it_draws_speedups_and_leaves_out_wrong_and_missing_results():
    flux = record("flux", stock=Result(kernel_ms=12), patched=Result(kernel_ms=8, distance=0.01))
    wan = record("wan", stock=Result(kernel_ms=6), patched=Result(kernel_ms=1, distance=0.9))
    (axes,) = plot.draw([flux, wan]).axes
    heights = {bars.get_label(): list(bars.datavalues) for bars in axes.containers if bars}
    assert heights == {"stock": [1, 1], "nk.patch": [1.5]}


def test_it_writes_beside_the_results(tmp_path):
    results.merge(tmp_path, record("flux", stock=Result(kernel_ms=12)))
    plot.main([str(tmp_path)])
    assert "Test GPU" in (tmp_path / "models.svg").read_text()


def test_a_folder_without_results_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="no results to draw"):
        plot.main([str(tmp_path)])
