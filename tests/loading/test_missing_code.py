"""A binary's own check for a GPU that it has no code for.

The client compares only the current GPU with the metadata, and `check_arch=False` skips even that.
"""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from ci_tools import ROOT

from normkern._jit.targets import Target

SOURCES = Path(__file__).with_name("missing_code.cu"), ROOT / "common/engine/device.cu"
WRAPPED = "cudaFuncGetAttributes", "cudaGetDeviceProperties", "cudaGetDeviceProperties_v2"


@pytest.fixture
def complaint(nvcc, tmp_path):
    def complaint(targets, *flags):
        program = tmp_path / "program"
        paths = f"-I{ROOT}", f"-L{nvcc.parents[1] / 'lib'}"
        codes = [Target.parse(target).nvcc_flag() for target in targets]
        command = [nvcc, "-std=c++17", *paths, *codes, *flags, *SOURCES, "-o", program]
        subprocess.run(command, check=True)
        return subprocess.check_output([program], text=True)

    return complaint


def on_an_a100(status):
    return f"-DA100_STATUS={status}", *(f"-Xlinker=--wrap={name}" for name in WRAPPED)


def test_it_names_the_gpu_and_the_targets(complaint):
    message = complaint(["sm_75", "sm_90"], *on_an_a100("cudaErrorNoKernelImageForDevice"))
    assert "no code for NVIDIA A100 (sm_80); it was built for sm_75 sm_90" in message


def test_a_driver_too_old_for_the_ptx_is_pointed_to_the_jit_branch(complaint, nvcc):
    message = complaint(["compute_75"], *on_an_a100("cudaErrorUnsupportedPtxVersion"))
    release = re.search(r"release ([\d.]+)", subprocess.check_output([nvcc, "-V"], text=True))[1]
    assert f"needs a driver for CUDA {release} or later" in message
    assert 'revision="v1-jit"' in message


@pytest.mark.gpu
def test_a_real_driver_reveals_it_without_a_launch(complaint):
    gpu = torch.cuda.get_device_properties(0)
    target = "sm_90" if gpu.major == 7 else "sm_75"
    expected = f"no code for {gpu.name} (sm_{gpu.major}{gpu.minor}); it was built for {target}"
    assert expected in complaint([target])
