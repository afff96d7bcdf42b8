"""The release workflow's own shell steps, with a stand-in for Nix."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from ci_tools import ROOT

JOBS = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())["jobs"]
X86, ARM = (f"torch-stable-abi210-cu130-{cpu}-linux" for cpu in ("x86_64", "aarch64"))
DOTTED_ARM = "torch-stable-abi-2.10-cuda-13.0-cpython-3.9-abi3-aarch64-linux"


@pytest.fixture
def tree(tmp_path):
    """A tagged commit that has a lock file, in which `pip` does nothing and nothing is sent."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "scripts/publish.py").write_text("print('published')")
    (tmp_path / "flake.lock").write_text("{}")
    (tmp_path / "bin").mkdir()
    python = f'exec "{sys.executable}" "$@"'
    programs = {"nix": 'echo "$OFFERED"', "pip": "true", "python": python, "python3": python}
    for name, line in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    return tmp_path


def run_job(name, tree, offered=()):
    script = "\n".join(step["run"] for step in JOBS[name]["steps"] if "run" in step)
    env = {
        "PATH": f"{tree / 'bin'}:{os.environ['PATH']}",
        "GITHUB_OUTPUT": str(tree / "output"),
        "OFFERED": json.dumps(offered),
    }
    command = ["bash", "-ec", script]
    return subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True)


def add_variant(tree, name, *files):
    (tree / "build" / name).mkdir(parents=True)
    for file in files:
        (tree / "build" / name / file).touch()


def test_publishing_waits_for_the_list_of_variants():
    assert "variants" in JOBS["build"]["needs"] and JOBS["publish"]["needs"] == "build"


@pytest.mark.parametrize("offered", [[X86, ARM], [X86, DOTTED_ARM]])
def test_a_variant_for_each_cpu_goes_to_the_build(tree, offered):
    result = run_job("variants", tree, offered)
    assert result.returncode == 0, result.stderr
    assert (tree / "output").read_text() == f"names={json.dumps(offered)}\n"


def test_a_tag_without_a_lock_file_stops(tree):
    (tree / "flake.lock").unlink()
    result = run_job("variants", tree, [X86, ARM])
    assert result.returncode and "no flake.lock" in result.stderr
    assert not (tree / "output").exists()


@pytest.mark.parametrize(
    ("offered", "missing"),
    [
        ([], "x86_64 or aarch64"),
        ([X86], "aarch64"),
        ([ARM], "x86_64"),
        ([X86, "torch-stable-abi210-cpu-aarch64-linux", "torch-cuda"], "aarch64"),
    ],
)
def test_a_cpu_without_a_variant_stops(tree, offered, missing):
    result = run_job("variants", tree, offered)
    assert result.returncode and f"for {missing} that fits `maxver`" in result.stderr
    assert not (tree / "output").exists()


@pytest.mark.parametrize("files", [(), ("metadata.json",), ("kernels.abi3.so",)])
def test_nothing_is_published_until_each_cpu_has_a_binary(tree, files):
    add_variant(tree, X86, "metadata.json", "kernels.abi3.so")
    add_variant(tree, ARM, *files)
    result = run_job("publish", tree)
    assert result.returncode and "with a binary for aarch64" in result.stderr
    assert "published" not in result.stdout

    add_variant(tree, DOTTED_ARM, "metadata.json", "kernels.abi3.so")
    assert run_job("publish", tree).stdout == "published\n"
