"""The variant that scripts/build_prebuilt.py makes, and running the tests on it."""

import json
import platform
import re
import subprocess

import pytest
from checkout import python
from ci_tools import ROOT, require_module

pytestmark = pytest.mark.xdist_group("release")  # So that one worker builds it.


def test_it_has_the_capabilities_of_build_toml(built, binary):
    assert re.fullmatch(rf"torch-stable-abi210-cu1\d\d-{platform.machine()}-linux", binary.name)
    metadata = json.loads((binary / "metadata.json").read_text())
    assert metadata["backend"] == {"type": "cuda", "archs": ["9.0+PTX", "12.1a"]}
    codes = re.findall(r",code=(\w+)", (built.root / "build/prebuilt.log").read_text())
    assert set(codes) == {"sm_90", "compute_90", "sm_121a"}


def test_it_imports_only_torchs_stable_abi(binary):
    command = ["nm", "--dynamic", "--demangle", "--undefined-only", *binary.glob("*.abi3.so")]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "aoti_torch_" in symbols
    assert not re.search(r"\b(c10|at|torch)::", symbols)


def test_a_binary_that_needs_a_newer_system_fails_the_build(checkout):
    if tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 30):
        pytest.skip("needs a glibc with gettid")
    source = checkout.root / "answer/answer.cu"
    source.write_text("#include <unistd.h>\nint answer() { return gettid(); }\n")
    output = checkout.script("build_prebuilt.py", "--arch", "8.0", fails=True)
    assert "files for sm_80," in output
    assert re.search(r"must not be published.*\n.*gettid", output)


def test_a_misspelt_capability_is_refused(built):
    output = built.script("build_prebuilt.py", "--arch", "sm_90", fails=True)
    assert "'sm_90' is not a capability" in output


def run_some_tests(kind, folder, cwd, **options):
    # The last calls `get_kernel` again, and fails if that gives it another variant.
    names = (
        "ops/contract/test_streams.py",
        "ops/families/norm/test_rounding.py",
        "models/test_layers.py::test_kernelize",
    )
    tests = [f"{ROOT}/tests/{name}" for name in names]
    arguments = "-m", "pytest", "-p", "no:cacheprovider", "--gb10", f"--variant={kind}", *tests
    return python(*arguments, cwd=cwd, LOCAL_KERNELS=f"org/normkern={folder}", **options)


def test_the_tests_run_on_the_variant_that_is_asked_for(binary, tmp_path):
    require_module("kernels")
    assert f"normkern: {binary}/" in run_some_tests("prebuilt", binary, tmp_path)
    assert "a jit variant's folder" in run_some_tests("jit", binary, tmp_path, fails=True)
