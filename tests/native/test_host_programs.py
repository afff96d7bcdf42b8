"""Runs the parts of the engine that need no GPU: plans, prefetches, division and conversions."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
from ops.families.linear.paths import PATHS
from ops.support.shapes import PLANS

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


def build_with_cxx(folder, *sources):
    return build(folder, shutil.which("c++") or pytest.skip("needs a C++ compiler"), *sources)


@pytest.fixture(scope="module")
def check_plans(tmp_path_factory):
    sources = HERE / "check_plans.cpp", ROOT / "common/engine/plan.cpp"
    return build_with_cxx(tmp_path_factory.mktemp("plans"), *sources)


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


@pytest.fixture(scope="module")
def plan_product(tmp_path_factory):
    program = build_with_cxx(tmp_path_factory.mktemp("product"), HERE / "plan_product.cpp")
    return lambda *arguments: run(program, *arguments)[1]


@pytest.mark.parametrize(
    ("name", "tiles", "widths_of_codes"),
    [
        ("one tile of rows", [1, 1], (4, 8)),
        ("one tile for many tokens", [1, 1], (4, 8)),
        ("two tiles of rows", [2, 1], (4,)),
        ("two tiles of tokens", [2, 2], (4, 8)),
        ("four tiles of tokens", [2, 4], (4, 8)),
    ],
)
def test_the_products_tests_reach_each_of_its_kernels(plan_product, name, tiles, widths_of_codes):
    path = PATHS[name]
    for bits, shape in itertools.product(widths_of_codes, [(141, 416), (70, 32)]):
        assert plan_product(PLANS[path.plan][0], *shape, path.tokens, bits)[:2] == tiles


@pytest.mark.parametrize(
    ("call", "fastest"),
    [
        ((4096, 2048, 1, 4), [2, 1, 8]),
        ((6144, 4096, 1, 4), [1, 1, 8]),
        ((28672, 4096, 1, 4), [2, 1, 4]),
        ((6144, 2048, 32, 4), [2, 2, 4]),
        ((4096, 14336, 1, 8), [1, 1, 16]),
        ((12288, 2048, 32, 8), [2, 4, 4]),
    ],
)
def test_a_product_gets_the_plan_that_was_fastest_on_an_h200(plan_product, call, fastest):
    """A call is the weight's rows and width, the tokens, and the bits of a code."""
    assert plan_product(132, *call) == fastest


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
