"""Checkpoints that llmcompressor writes load, with the weights that compressed-tensors decodes."""

import os
import subprocess
import sys

import pytest
import torch
from ci_tools import ROOT, installed
from safetensors.torch import load_file

from .architectures import class_of, run
from .support import (
    assert_same_model,
    assert_same_weights,
    config_of,
    kinds,
    load,
    stacked,
    tensors_of,
    weights,
)
from .write_with_llmcompressor import CHECKPOINTS

pytestmark = pytest.mark.xdist_group("llmcompressor")
INTEGERS = ["W4A16", "W8A8"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llmcompressor")
    paths = [installed("compressor"), installed("oldest"), ROOT / "tests"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-m", "checkpoints.write_with_llmcompressor", folder]
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return folder


def loaded(folders, name, **options):
    return load(class_of(CHECKPOINTS[name][0]), folders / name, **options)


@pytest.mark.filterwarnings("error:normkern")
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name not in INTEGERS])
def test_the_weights_are_those_that_compressed_tensors_decodes(name, folders, tmp_path):
    model, info = loaded(folders, name, output_loading_info=True)
    assert not info["unexpected_keys"]
    ours, theirs = (
        weights(model),
        stacked(load_file(folders / name / "original/decoded.safetensors"), model),
    )
    # It rounds NVFP4's scale and then the weight.
    assert_same_weights(ours, {key: theirs[key] for key in ours}, roundings=2)
    assert run(model).isfinite().all()

    model.save_pretrained(tmp_path)
    assert_same_model(load(type(model), tmp_path), model)
    assert codes_in(tmp_path) == codes_in(folders / name) != []


def codes_in(folder):
    tensors = (x for x in tensors_of(folder).values() if x.element_size() == 1)
    return sorted(x.view(torch.uint8).numpy().tobytes() for x in tensors)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("FP8", {("FP8()", False)}),
        ("FP8_DYNAMIC", {("FP8()", False)}),
        ("FP8_BLOCK", {("FP8(group_size=128)", False)}),
        ("NVFP4", {("NVFP4()", True)}),
        ("NVFP4A16", {("NVFP4()", True)}),
        ("MXFP4", {("MXFP4()", True)}),
        ("MXFP8", {("MXFP8()", False)}),
        ("mixed", {("FP8()", False), ("NVFP4()", True)}),
    ],
)
def test_each_layer_is_of_the_kind_that_the_config_says(name, expected, folders):
    found = kinds(loaded(folders, name))
    assert len(found) == 14
    assert set(found.values()) == expected


def test_nvfp4_quantises_its_inputs_on_request(folders):
    assert set(kinds(loaded(folders, "NVFP4", weight_only=False)).values()) == {("NVFP4()", False)}


@pytest.mark.parametrize("name", ["FP8_BLOCK", "moe FP8_BLOCK"])
def test_blocks_are_saved_as_blocks(name, folders, tmp_path):
    loaded(folders, name).save_pretrained(tmp_path)
    (group,) = config_of(tmp_path)["quantization_config"]["config_groups"].values()
    assert group["weights"]["block_structure"] == [128, 128]
    before, after = tensors_of(folders / name), tensors_of(tmp_path)
    assert all(torch.equal(before[key].float(), after[key].float()) for key in before)


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_formats_are_named(name, folders):
    with pytest.raises(ValueError, match=f"integer weights, int{name[1]}"):
        loaded(folders, name)
