"""Runs the parts of the engine that need no GPU: plans, prefetches, division and conversions."""

import shutil
import subprocess
from pathlib import Path

import pytest

from normkern._jit import BuildError
from normkern._jit.targets import Target
from normkern._jit.toolchain import find_nvcc

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

pytestmark = pytest.mark.xdist_group("native")


def build(folder, compiler, *arguments):
    program = folder / "program"
    subprocess.run(
        [compiler, "-std=c++17", "-O1", f"-I{ROOT}", *arguments, "-o", program], check=True
    )
    return program


def run(program, *arguments):
    """The program's first complaints, and the counts on its last line."""
    output = subprocess.check_output([program, *map(str, arguments)], text=True)
    *complaints, counts = output.splitlines()
    return complaints[:10], [int(count) for count in counts.split()]


@pytest.fixture(scope="module")
def check_plans(tmp_path_factory):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    sources = HERE / "check_plans.cpp", ROOT / "common/engine/plan.cpp"
    return build(tmp_path_factory.mktemp("plans"), compiler, *sources)


def build_with_nvcc(folder, *sources):
    try:
        nvcc = find_nvcc([Target.parse("sm_121a")]).path
    except BuildError:
        pytest.skip("needs an nvcc with cuda_fp4.h")
    flags = "--expt-relaxed-constexpr", f"-L{nvcc.parents[1] / 'lib'}"
    return build(folder, nvcc, *flags, *sources)


@pytest.fixture(scope="module")
def check_conversions(tmp_path_factory):
    return build_with_nvcc(tmp_path_factory.mktemp("conversions"), HERE / "check_conversions.cu")


@pytest.mark.parametrize(
    ("multiprocessors", "cluster_blocks"),
    [(132, 8), (48, 1), (40, 1), (1, 8), (100_000, 8)],
    ids=["H100", "GB10", "T4", "tiny", "huge"],
)
def test_plans_keep_what_the_kernels_assume(check_plans, multiprocessors, cluster_blocks):
    broken, (whole, clustered, streamed) = run(check_plans, multiprocessors, cluster_blocks)
    assert broken == []
    assert whole > 0
    assert streamed > 0
    assert (clustered > 0) == (cluster_blocks > 1)


def test_prefetches_stay_within_the_input_and_cover_it(tmp_path):
    sources = HERE / "check_lookahead.cu", ROOT / "common/engine/plan.cpp"
    broken, (ahead, idle) = run(build_with_nvcc(tmp_path, *sources))
    assert broken == []
    assert ahead > 0
    assert idle > 0


def test_division_by_multiplication_is_exact(tmp_path):
    differences, (compared,) = run(build_with_nvcc(tmp_path, HERE / "check_divisor.cu"))
    assert differences == []
    assert compared > 10**6


@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
def test_software_conversion_equals_nvidias(check_conversions, element):
    differences, (compared,) = run(check_conversions, element)
    assert differences == []
    assert compared > 2**19
