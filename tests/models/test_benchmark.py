import json

import pytest
import torch

from benchmarks.models import report, workloads
from benchmarks.models.__main__ import main
from benchmarks.models.measure import Result, measure
from benchmarks.models.variants import NAMES, PATCHED, STOCK, SWAPPED, variants

from .compare import Launches


def test_a_toy_run_writes_every_result(tmp_path, capsys):
    pytest.importorskip("diffusers")
    main(["--toy", "--out", str(tmp_path)])
    _, *records = map(json.loads, (tmp_path / report.FILE).read_text().splitlines())
    kinds = ("decode", "prefill", "training", "ltx-video")
    assert [(r["workload"], r["variant"]) for r in records] == [
        (k, v) for k in kinds for v in NAMES
    ]
    assert all(r["milliseconds"] > 0 and r["difference"] < 0.02 for r in records)
    table = capsys.readouterr().out
    main(["--report", str(tmp_path)])
    assert capsys.readouterr().out == table


def test_the_variants_differ_and_a_step_repeats(device):
    model, found = workloads.qwen3(device, toy=True)
    models = variants(model)
    for name, launches in {STOCK: 0, SWAPPED: 0, PATCHED: 11}.items():
        step = found[0].prepare(models[name])
        first = step.run()
        step.reset()
        with Launches() as seen:
            assert torch.equal(step.run(), first)
        assert seen.total == launches
        assert ("forward" in vars(models[name].model.norm)) == (name != STOCK)
    for result in measure(found[2], models, device, rounds=1):
        assert bool(result.peak_bytes) == (device.type == "cuda")


@pytest.mark.parametrize(
    ("milliseconds", "difference", "verdict"),
    [(20.0, 0.01, "met"), (20.1, 0.01, "MISSED"), (1.0, float("nan"), "wrong result")],
)
def test_verdicts(milliseconds, difference, verdict, tmp_path):
    results = [
        Result("decode", "", STOCK, 30.0, None, 0.0),
        Result("decode", "", PATCHED, milliseconds, None, difference),
    ]
    report.write(tmp_path, {"gpu": "", "date": "", "versions": {}}, results)
    decode, prefill = report.render(tmp_path).splitlines()[-2:]
    assert decode.endswith(verdict) and prefill.endswith("not run")
