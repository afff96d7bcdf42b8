"""The real package, loaded in a new process from the checkout, a wheel, git and a Hub variant."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ci_tools import ROOT, on_path, require_module

from normkern._jit.sources import parse_manifest

OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

GET_KERNEL = """
from kernels import get_kernel

nk = get_kernel("org/normkern", version=1, trust_remote_code=True)
"""
RUN_RMSNORM = """
import torch

assert not torch.cuda.is_initialized()
x = torch.randn(3, 256, device="{device}")
weight = torch.randn(256, device="{device}")
expected = torch.nn.functional.rms_norm(x, (256,), weight, 1e-6)
torch.testing.assert_close(nk.rmsnorm(x, weight), expected)
print(nk.__file__, nk._ops.add_op_namespace_prefix(""), sep="\\n")
"""


def python(*arguments, cwd, **env):
    command = [sys.executable, *map(str, arguments)]
    env = {**os.environ, **{name: str(value) for name, value in env.items()}}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def first_on_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def hub_variables(repository):
    return {"LOCAL_KERNELS": f"org/normkern={repository}", "HF_HUB_OFFLINE": 1}


@functools.cache
def checkout_prefix(device):
    """Of the checkout's ops, once it has its library. This process may run a prebuilt variant."""
    code = "import normkern as nk" + RUN_RMSNORM.format(device=device)
    path = first_on_path(ROOT / "torch-ext")
    return python("-c", code, cwd=ROOT, PYTHONPATH=path).splitlines()[-1]


def check_rmsnorm(load, device, package, cwd, **env):
    """Runs RMSNorm from the `package` that `load` binds to `nk`, on the checkout's library."""
    expected = checkout_prefix(device)
    code = load + RUN_RMSNORM.format(device=device)
    file, prefix = python("-c", code, cwd=cwd, CXX="no-such-compiler", **env).splitlines()[-2:]
    assert Path(file).parent == package
    assert prefix == expected


def wheel(folder):
    python("-m", "pip", "wheel", *OFFLINE, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    """Of a new repository with the working tree, which may differ from HEAD or have no history."""
    git = [on_path("git"), f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}"]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    subprocess.run([*git, "add", "."], cwd=ROOT, check=True)
    subprocess.run([*git, *author, "commit", "--quiet", "--message=Copy"], cwd=ROOT, check=True)
    return f"git+{folder.as_uri()}"


@pytest.fixture(scope="module", params=[wheel, git_url])
def installed(request, tmp_path_factory):
    require_module("hatchling")
    source, site = request.param(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("site")
    python("-m", "pip", "install", *OFFLINE, "--target", site, source, cwd=site)
    return site


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    require_module("kernels")
    folder = tmp_path_factory.mktemp("repository")
    python(ROOT / "scripts/assemble_jit.py", "--out", folder / "build", cwd=folder)
    return folder


@pytest.mark.parametrize("device", DEVICES)
def test_pip_install(installed, device, tmp_path):
    package, path = installed / "normkern", first_on_path(installed)
    check_rmsnorm("import normkern as nk", device, package, tmp_path, PYTHONPATH=path)


@pytest.mark.parametrize("device", DEVICES)
def test_get_kernel(repository, device, tmp_path):
    package = repository / "build" / ("torch-cuda" if torch.version.cuda else "torch-cpu")
    check_rmsnorm(GET_KERNEL, device, package, tmp_path, **hub_variables(repository))


def test_get_kernel_on_a_cpu_only_torch_beside_an_identical_copy(repository, tmp_path):
    load = "import torch; torch.version.cuda = None; import normkern" + GET_KERNEL
    package, path = repository / "build/torch-cpu", first_on_path(ROOT / "torch-ext")
    check_rmsnorm(load, "cpu", package, tmp_path, PYTHONPATH=path, **hub_variables(repository))


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_under_torch_compile(tmp_path):
    load = """
import torch
import normkern as nk

nk.rmsnorm = torch.compile(nk.rmsnorm, fullgraph=True, backend="aot_eager")
"""
    package, path = ROOT / "torch-ext/normkern", first_on_path(ROOT / "torch-ext")
    check_rmsnorm(load, "cuda", package, tmp_path, PYTHONPATH=path)


def test_import_needs_only_torch_and_starts_nothing(tmp_path):
    code = """
import sys
import torch

before = set(sys.modules)
started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args))
import normkern

added = {name.partition(".")[0] for name in set(sys.modules) - before}
assert added - sys.stdlib_module_names - {"torch"} == {"normkern"}, added
assert "torch._dynamo" not in sys.modules, "this takes seconds to import"
assert not started, started
assert not torch.cuda.is_initialized()
"""
    cache = tmp_path / "cache"
    path = first_on_path(ROOT / "torch-ext")
    python("-c", code, cwd=tmp_path, PYTHONPATH=path, NORMKERN_CACHE=cache)
    assert not cache.exists()


def test_build_toml_is_read_as_a_real_parser_reads_it():
    text = (ROOT / "build.toml").read_text()
    expected = pytest.importorskip("tomllib").loads(text)
    tables = {f"kernel.{name}": table for name, table in expected["kernel"].items()}
    parsed = parse_manifest(text)
    assert {name for name in parsed if name.startswith("kernel.")} == set(tables)
    for name, table in {**tables, "torch": expected["torch"]}.items():
        for key in ("src", "include", "cuda-flags", "cxx-flags"):
            assert parsed[name].get(key) == table.get(key)
