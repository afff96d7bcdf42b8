"""scripts/compile_all.py, on native sources that compile in seconds."""

import re

import pytest
from checkout import Checkout
from ci_tools import nvcc_for, on_path

FP4_KERNEL = """
#include <cuda_fp4.h>
__global__ void __maxnreg__(LIMIT) holds_many(volatile float* values, unsigned char* code) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = values[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) values[i] = held[63 - i];
  *code = __nv_cvt_float_to_fp4(held[0], __NV_E2M1, cudaRoundNearest);
}
"""


@pytest.fixture
def unbuilt(tmp_path):
    nvcc_for("sm_121a")
    return Checkout(tmp_path / "checkout")


def test_it_prints_the_time_of_each_family(unbuilt):
    output = unbuilt.script("compile_all.py", "sm_90")
    families = re.findall(r"^  (\w+) .* MB +[1-9]\d* CPU s", output, re.MULTILINE)
    assert families == ["common", "answer", "question"]
    assert "FP4 in software: ok" in output


def test_a_gb10_build_without_the_fp4_instruction_fails(unbuilt):
    output = unbuilt.script("compile_all.py", "sm_121a", fails=True)
    assert "FP4 in software: WRONG" in output


@pytest.mark.parametrize(("limit", "spills"), [("32", True), ("128", False)])
def test_a_gb10_build_fails_if_a_kernel_spills(unbuilt, limit, spills):
    with (unbuilt.root / "answer/answer.cu").open("a") as source:
        source.write(FP4_KERNEL.replace("LIMIT", limit))
    output = unbuilt.script("compile_all.py", "sm_121a", fails=spills)
    assert bool(re.search(r"SPILLS \d+ bytes: holds_many\n", output)) == spills


def test_a_function_that_no_aarch64_library_defines_fails(unbuilt):
    on_path("aarch64-linux-gnu-g++")
    source = "int missing();\nint question() { return missing(); }\n"
    (unbuilt.root / "question/question.cpp").write_text(source)
    output = unbuilt.script("compile_all.py", "sm_121a", fails=True)
    assert "question.so for aarch64 lacks _Z7missingv\n" in output
