import json

from benchmarks.sweep.__main__ import main
from benchmarks.sweep.shapes import FAMILIES, LARGE_BYTES, SIZES


def test_no_two_families_share_a_name():
    assert len({family.name for family in FAMILIES}) == len(FAMILIES)


def test_shapes_repeat_and_suit_their_size_and_format():
    for family in FAMILIES:
        cases = {size: list(family.cases(size, 5)) for size in SIZES}
        assert cases["medium"] == list(family.cases("medium", 5))
        assert all(case.width % family.step == 0 for size in SIZES for case in cases[size])
        assert all(case.width % 2 == 1 for case in cases["large, odd"])
        assert all(case.bytes_moved >= LARGE_BYTES for case in cases["large"])
        assert all(1 <= case.rows <= 32 for case in cases["few rows"])
        assert cases["large"][0].width <= 256 < 8192 < cases["large"][-1].width


def test_the_report_gives_the_median_and_the_worst(tmp_path, capsys):
    records = [
        {"op": "rmsnorm", "size": "large", "shape": [7, width], "of_copy": share}
        for width, share in ((64, 0.99), (72, 0.5), (80, 0.9))
    ]
    lines = [{"gpu": "Test GPU", "date": "today"}, *records]
    (tmp_path / "sweep.jsonl").write_text("\n".join(map(json.dumps, lines)))
    main(["--report", str(tmp_path)])
    assert capsys.readouterr().out.split()[-7:] == ["rmsnorm", "90%", "50%", "7x72", "-", "-", "-"]
