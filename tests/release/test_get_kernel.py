"""The real `kernels` clients, in clean processes, fetching a release from an imitation Hub."""

import re

import pytest
from checkout import python
from hub_imitation import Hub

pytestmark = pytest.mark.xdist_group("release")

USE = """
import importlib
from pathlib import Path

import torch

{prepare}
from kernels import get_kernel

nk = get_kernel("org/normkern", {selector}, trust_remote_code=True)
x, weight = torch.randn(3, 64), torch.randn(64)
expected = torch.nn.functional.rms_norm(x, (64,), weight, 1e-6)
torch.testing.assert_close(nk.rmsnorm(x, weight), expected)

variant = Path(nk.__file__).parent.name
if variant == "torch-cuda":  # As the first call on a CUDA tensor does.
    importlib.import_module("._jit", nk.__name__).load_kernels()
if variant != "torch-cpu":
    assert nk._ops.ops.answer() == 42
print("loaded", variant)
"""
NO_COMPILER = {"CXX": "no-such-compiler"}


@pytest.fixture(params=[False, True], ids=["installed client", "newest client"])
def fetch(request, tmp_path):
    """Uses the kernel as someone with an empty home would, and returns the variant's name."""
    pytest.importorskip("kernels")

    def fetch(selector, hub, prepare="", **variables):
        code = USE.format(selector=selector, prepare=prepare)
        output = python(
            "-c", code, cwd=tmp_path, hub=hub, newest_clients=request.param, **variables
        )
        return re.search(r"^loaded (\S+)", output, re.MULTILINE)[1]

    return fetch


def test_a_matching_binary_is_chosen_and_then_works_offline(fetch, published, binary):
    assert fetch("version=1", published, **NO_COMPILER) == binary.name
    assert fetch("version=1", None, **NO_COMPILER) == binary.name


def test_the_jit_branch_compiles_and_then_works_offline(fetch, published):
    assert fetch('revision="v1-jit"', published) == "torch-cuda"
    assert fetch('revision="v1-jit"', None, **NO_COMPILER) == "torch-cuda"


def test_a_machine_that_no_binary_matches_compiles(fetch, published, binary):
    for_another_cuda = re.sub(r"cu\d+", "cu118", binary.name)
    files = published.files("v1").items()
    with Hub() as hub:
        hub.commit("v1", {path.replace(binary.name, for_another_cuda): c for path, c in files})
        assert fetch("version=1", hub) == "torch-cuda"


def test_a_cpu_only_torch_gets_the_cpu_path(fetch, published):
    cpu_only = "torch.version.cuda = None"
    assert fetch("version=1", published, cpu_only, **NO_COMPILER) == "torch-cpu"
