import json

import pytest

from benchmarks.sweep.__main__ import main
from benchmarks.sweep.measure import POOL_BYTES
from benchmarks.sweep.shapes import FAMILIES, LARGE_BYTES, SIZES


def test_no_two_families_share_a_name():
    assert len({family.name for family in FAMILIES}) == len(FAMILIES)


def test_shapes_repeat_and_suit_their_size_and_format():
    for family in FAMILIES:
        shapes = {size: list(family.shapes(size, 5)) for size in SIZES}
        widths = {size: [width for _, width in shapes[size]] for size in SIZES}
        assert shapes["medium"] == list(family.shapes("medium", 5))
        assert all(width % family.step == 0 for size in SIZES for width in widths[size])
        assert all(width % 2 == 1 for width in widths["large, odd"])
        assert {width % 2 for width in widths["wide"]} == ({0, 1} if family.step == 1 else {0})
        assert all(family.make(shape).bytes_moved >= LARGE_BYTES for shape in shapes["large"])
        assert all(1 <= rows <= 32 for rows, _ in shapes["few rows"])
        assert widths["large"][0] <= 256 < 8192 < widths["large"][-1]
        assert 2**16 < widths["wide"][0] < 2**22 < widths["wide"][-1] <= 2**24
        cases = [family.make(shape) for size in SIZES for shape in shapes[size]]
        assert all(case.tensor_bytes <= POOL_BYTES for case in cases)


@pytest.fixture
def report(tmp_path, capsys):
    def tables(records):
        lines = [{"gpu": "Test GPU", "date": "today"}, *records]
        (tmp_path / "sweep.jsonl").write_text("\n".join(map(json.dumps, lines)))
        main(["--report", str(tmp_path)])
        return capsys.readouterr().out.split("\n\n")

    return tables


def test_the_report_gives_the_median_and_the_worst(report):
    records = [
        {"op": "rmsnorm", "size": "large", "shape": [7, width], "of_copy": share}
        for width, share in ((64, 0.99), (72, 0.5), (80, 0.9))
    ]
    shares, against_pytorch = report(records)
    assert shares.split()[-8:] == ["rmsnorm", "90%", "50%", "7x72", "-", "-", "-", "-"]
    assert "No shape was timed" in against_pytorch


def test_the_report_lists_what_is_behind_pytorch_worst_first(report):
    times = {8: (2.9, 2), 16: (104, 100), 24: (106, 100), 32: (4, 2), 40: (1, 9)}
    common = {"op": "rmsnorm", "size": "wide", "of_copy": 1}
    records = [
        {**common, "shape": [1, width], "microseconds": ours, "pytorch": theirs}
        for width, (ours, theirs) in times.items()
    ]
    heading, *lines = report(records)[1].splitlines()
    assert "2 of 5" in heading
    assert [line.split()[1] for line in lines] == ["1x32", "1x24"]
