import math

import pytest

from benchmarks import results
from benchmarks.results import Result, Writer
from benchmarks.suites import SUITES

plot = pytest.importorskip("benchmarks.plot", exc_type=ImportError)


@pytest.fixture
def folder(tmp_path):
    writer = Writer(tmp_path, {"gpu": "Test GPU"})
    for case in SUITES["widths"]:
        quack = "wrong" if case.width == 1001 else "ok"
        for name, status, time in ("copy", "ok", 9), ("normkern", "ok", 10), ("quack", quack, 18):
            writer.write(Result("widths", case.label, name, 1, status, time))
    return tmp_path


def test_it_draws_shares_of_the_copy_and_leaves_out_wrong_results(folder):
    even, odd = plot.draw(results.read(folder, ["widths"])["widths"]).axes
    ours, _, quack, *_ = odd.lines
    assert set(even.lines[0].get_ydata()) == set(ours.get_ydata()) == {0.9}
    assert quack.get_label() == "quack"
    assert list(quack.get_ydata()) == pytest.approx([0.5, math.nan, 0.5, 0.5], nan_ok=True)


def test_it_writes_beside_the_results(folder):
    plot.main([str(folder)])
    assert "Test GPU" in (folder / "widths.svg").read_text()


def test_a_folder_without_results_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="There is no widths"):
        plot.main([str(tmp_path)])
