"""The real `kernels` clients, in clean processes, fetching a release from an imitation Hub."""

import json
import re
import sys
from pathlib import Path

import pytest
from checkout import python
from ci_tools import require_module
from hub_imitation import REPO, Hub

import normkern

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
    for name in ("answer", "question"):  # The tiny project's schemas.
        torch.library.define(nk._ops.add_op_namespace_prefix(name), "() -> int")
    assert (nk._ops.ops.answer(), nk._ops.ops.question()) == (42, 54)
print("loaded", variant)
"""
ON_AN_A100 = """
torch.cuda.is_available = lambda: True
torch.cuda.get_device_capability = lambda device=None: (8, 0)
"""
NO_COMPILER = {"CXX": "no-such-compiler"}


@pytest.fixture(params=[False, True], ids=["installed client", "oldest client"])
def oldest(request):
    return request.param


@pytest.fixture
def fetch(oldest, tmp_path):
    """Uses the kernel from an empty home, and returns the variant's name or the error."""
    require_module("kernels")

    def fetch(selector, hub, prepare="", fails=False, **variables):
        code = USE.format(selector=selector, prepare=prepare)
        output = python(
            "-c",
            code,
            cwd=tmp_path,
            hub=hub,
            oldest_clients=oldest,
            fails=fails,
            **variables,
        )
        return re.search(r"^(?:loaded|RuntimeError:) (.+)", output, re.MULTILINE)[1]

    return fetch


@pytest.fixture
def fetch_offline(fetch, oldest, tmp_path):
    def fetch_offline(selector):
        if not oldest:
            return fetch(selector, None, **NO_COMPILER)
        # kernels 0.16.2 does not find its own download offline. This is the documented way round.
        (snapshot,) = tmp_path.glob("hf/hub/kernels--org--normkern/snapshots/*")
        return fetch(selector, None, LOCAL_KERNELS=f"org/normkern={snapshot}", **NO_COMPILER)

    return fetch_offline


def test_a_matching_binary_is_chosen_and_then_works_offline(
    fetch, fetch_offline, published, binary
):
    assert fetch("version=1", published, **NO_COMPILER) == binary.name
    assert fetch_offline("version=1") == binary.name


def test_the_jit_branch_compiles_and_then_works_offline(fetch, fetch_offline, published):
    assert fetch('revision="v1-jit"', published) == "torch-cuda"
    assert fetch_offline('revision="v1-jit"') == "torch-cuda"


def test_a_machine_that_no_binary_matches_compiles(fetch, published, binary):
    for_another_cuda = re.sub(r"cu\d+", "cu118", binary.name)
    files = published.files("v1").items()
    with Hub() as hub:
        hub.commit("v1", {path.replace(binary.name, for_another_cuda): c for path, c in files})
        assert fetch("version=1", hub) == "torch-cuda"


def test_a_binary_without_code_for_the_gpu_is_refused_at_load(fetch, published):
    error = fetch("version=1", published, ON_AN_A100, fails=True)
    assert re.search(r"capability 8\.0 .* 9\.0\+PTX, 12\.1a", error)


def test_a_cpu_only_torch_gets_the_cpu_path(fetch, published):
    cpu_only = "torch.version.cuda = None"
    assert fetch("version=1", published, cpu_only, **NO_COMPILER) == "torch-cpu"


@pytest.mark.parametrize("branch", ["v1", "v1-jit"])
def test_the_client_describes_the_api(branch, published, binary, tmp_path):
    require_module("kernels", at_least="0.19")
    program = Path(sys.executable).with_name("kernels")
    options = "--revision", branch, "--trust-remote-code", "--json"
    api = json.loads(python(program, "describe-api", REPO, *options, cwd=tmp_path, hub=published))
    assert api["variant"] == (binary.name if branch == "v1" else "torch-cuda")
    functions = {function["name"]: function for function in api["functions"]}
    assert functions.keys() == {name for name in normkern.__all__ if name.islower()} - {"layers"}
    assert functions["rmsnorm"]["signature"]["parameters"][1]["name"] == "weight"
    assert [layer["name"] for layer in api["layers"]] == normkern.layers.__all__
    assert api["layers"][0]["attributes"] == {"has_backward": True, "can_torch_compile": True}
