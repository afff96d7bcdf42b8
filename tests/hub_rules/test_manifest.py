"""build.toml and flake.nix follow kernel-builder's rules, as far as shows without a Nix build."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
from ci_tools import ROOT, on_path, require_module

from normkern._jit.sources import COMMON, parse_manifest, read_sources

TEXT = (ROOT / "build.toml").read_text()
TABLES = parse_manifest(TEXT)
KERNELS = [table for name, table in TABLES.items() if name.startswith("kernel.")]
LISTED = {path for table in (TABLES["torch"], *KERNELS) for path in table["src"]}

NATIVE_SUFFIXES = {".cu", ".cuh", ".cpp", ".h", ".hpp"}
NOT_THE_LIBRARY = ("tests/", "scripts/", "benchmarks/", "build/", "result", "torch-ext/normkern/")

# What the builder keeps for each toolkit. It drops any other capability without a word.
KEPT_UP_TO_HOPPER = {"7.5", "8.0", "8.6", "8.7", "8.9", "9.0"}
KEPT_BY_CUDA_13 = KEPT_UP_TO_HOPPER | {"10.0", "10.3", "11.0", "12.0", "12.1"}


def open_with_the_builders_parser(folder):
    require_module("kernels", at_least="0.19")
    code = "import pathlib, kernels._rust; kernels._rust.Build.open(pathlib.Path.cwd())"
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-W", "error::UserWarning", "-c", code]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_the_builders_parser_accepts_build_toml():
    result = open_with_the_builders_parser(ROOT)
    assert result.returncode == 0, result.stderr
    assert "edition" not in result.stderr  # An outdated one only warns.


def test_that_parser_refuses_a_misspelt_key(tmp_path):
    (tmp_path / "build.toml").write_text(TEXT.replace("cuda-capabilities", "cuda-capability"))
    assert "cuda-capability" in open_with_the_builders_parser(tmp_path).stderr


def test_every_source_and_header_is_listed():
    folders = [path for path in ROOT.iterdir() if path.is_dir() and not path.name.startswith(".")]
    native = {
        path.relative_to(ROOT).as_posix()
        for folder in folders
        for path in folder.rglob("*")
        if path.suffix in NATIVE_SUFFIXES
    }
    assert {path for path in native if not path.startswith(NOT_THE_LIBRARY)} == LISTED


def test_sources_include_only_listed_headers():
    """Nix hides every other file. The builder itself writes registration.h."""
    for path in LISTED:
        included = set(re.findall(r'^#include "(.+)"', (ROOT / path).read_text(), re.MULTILINE))
        assert included - {"registration.h"} <= LISTED, path


def test_binding_files_find_the_builders_header():
    """The builder writes registration.h into torch-ext, and the binding files lie below it."""
    assert "torch-ext" in TABLES["torch"]["include"]


def test_no_file_is_compiled_twice():
    """The builder links every table into one binary."""
    paths = [unit.path for units in read_sources(ROOT).units.values() for unit in units]
    assert len(paths) == len(set(paths))


def test_each_family_registers_its_kernels_in_one_block():
    """A family's library has one entry point, which that block defines."""
    sources = read_sources(ROOT)
    for family, units in sources.units.items():
        blocks = [
            unit.path
            for unit in units
            for _ in re.findall(rb"^STABLE_TORCH_LIBRARY", sources.files[unit.path], re.MULTILINE)
        ]
        expected = "torch_binding" if family == COMMON else f"binding/{family}"
        assert blocks == [f"torch-ext/{expected}.cpp"]


def test_each_family_has_one_name_at_every_level():
    """A quantising form has a table of its own, but shares its family's folder and module."""
    for table in read_sources(ROOT).units.keys() - {COMMON}:
        family = table.removesuffix("_quant")
        assert {path.partition("/")[0] for path in TABLES[f"kernel.{table}"]["src"]} == {family}
        assert importlib.util.find_spec(f"normkern.ops.{family}"), family


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_builder_keeps_every_capability(kernel):
    capabilities = kernel["cuda-capabilities"]
    # No "f" targets: the builder hands them to CUDA 12.8, whose compiler refuses them.
    numbers = {re.sub(r"a?(\+PTX)?$", "", capability) for capability in capabilities}
    assert numbers <= KEPT_BY_CUDA_13
    assert "12.1a" in capabilities, "the GB10's FP4 instruction needs this very target"
    # The client never falls back from a binary, so every toolkit's must run on later GPUs.
    assert any(f"{number}+PTX" in capabilities for number in KEPT_UP_TO_HOPPER)


def test_the_flake_hands_this_folder_to_the_builder():
    # A stand-in for the builder, which returns its arguments, keeps the evaluation offline.
    expression = """
      let
        flake = import ./flake.nix;
        given = flake.outputs {
          self = "this flake";
          kernel-builder.lib.genKernelFlakeOutputs = arguments: arguments;
        };
      in given // { path = toString given.path; url = flake.inputs.kernel-builder.url; }
    """
    nix = [on_path("nix-instantiate"), "--store", "dummy://", "--eval", "--strict", "--json"]
    output = subprocess.check_output([*nix, "--expr", expression], cwd=ROOT)
    assert json.loads(output) == {
        "self": "this flake",
        "path": str(ROOT.resolve()),
        "url": "github:huggingface/kernels",
    }
