"""`kernels benchmark` runs benchmarks/benchmark.py on a local build."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

pytest.importorskip("kernels")
pytest.importorskip("tabulate")

ROOT = Path(__file__).parents[2]
# The command's modules are not public, and lie elsewhere in each release of kernels.
COMMAND = """
import sys
from importlib import import_module, metadata

(command,) = metadata.entry_points(group="console_scripts", name="kernels")
"""
# The command takes its device from torch's build, whether or not there is a GPU.
ON_THE_CPU = """
benchmark = import_module(f"{command.module}.benchmark")
benchmark._backend = sys.modules[benchmark._backend.__module__].CPU
"""


def test_every_workload_runs_and_agrees_with_pytorch(device, tmp_path):
    if (command := metadata.entry_points(name="kernels")["kernels"]).module == "kernels.cli":
        pytest.importorskip("sigstore", reason=f"{command.module} imports sigstore")
    assemble = [sys.executable, ROOT / "scripts/assemble_jit.py", "--out", tmp_path / "build"]
    subprocess.run(assemble, check=True)
    (tmp_path / "benchmarks").mkdir()
    script = (ROOT / "benchmarks/benchmark.py").read_text()
    if device.type == "cpu":
        script = script.replace("rows = 4096", "rows = 64")
    (tmp_path / "benchmarks/benchmark.py").write_text(script)

    code = COMMAND + (ON_THE_CPU if device.type == "cpu" else "") + "command.load()()"
    arguments = ["benchmark", tmp_path, "--iterations=1", "--warmup=0", "--json"]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], env=env)

    verified = {row["workload"]: row.get("verified") for row in json.loads(output)["results"]}
    assert verified["Prefill.rmsnorm"] and verified["Decode.silu_and_mul"]
    assert "Decode.rmsnorm_nvfp4" in verified
