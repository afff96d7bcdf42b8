"""scripts/compile_all.py, on native sources that compile in seconds."""

import re

import pytest
from checkout import Checkout
from ci_tools import nvcc_for, on_path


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


def test_a_function_that_no_aarch64_library_defines_fails(unbuilt):
    on_path("aarch64-linux-gnu-g++")
    source = "int missing();\nint question() { return missing(); }\n"
    (unbuilt.root / "question/question.cpp").write_text(source)
    output = unbuilt.script("compile_all.py", "sm_121a", fails=True)
    assert "question.so for aarch64 lacks _Z7missingv\n" in output
