"""A tiny checkout with the real loader, and an imagined machine to build it on."""

import importlib.util
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ci_tools import nvcc_for

from normkern._jit.sources import PACKAGE

TINY_INIT = """
import torch

from ._jit import load_kernels
from ._ops import add_op_namespace_prefix, ops

if not hasattr(ops, "answer"):
    torch.library.define(add_op_namespace_prefix("answer"), "() -> int")
    torch.library.define(add_op_namespace_prefix("question"), "() -> int")
    torch.library.define(add_op_namespace_prefix("impose_limit"), "(int value) -> ()")

def answer():
    load_kernels("answer")
    return ops.answer()

def question():
    load_kernels("question")
    return ops.question()

def impose_limit(value):
    load_kernels("common")
    ops.impose_limit(value)
"""


class TinyCheckout:
    """The project in tiny/ with normkern's loader.

    Its two families each have one op: `answer` returns 42 and `question` 54, unless
    `impose_limit` has set a lower limit.
    """

    def __init__(self, root):
        self.root = root
        self.package = root / "torch-ext/normkern"
        shutil.copytree(Path(__file__).parent / "tiny", root)
        shutil.copytree(
            PACKAGE / "_jit", self.package / "_jit", ignore=shutil.ignore_patterns("__pycache__")
        )
        shutil.copy(PACKAGE / "_ops.py", self.package)
        # The comment gives every test its own op namespace, since torch cannot unload a library.
        (self.package / "__init__.py").write_text(f"# {uuid.uuid4()}{TINY_INIT}")

    def edit(self, path, old, new):
        text = (self.root / path).read_text()
        assert old in text
        (self.root / path).write_text(text.replace(old, new))

    def outdate(self, *paths):
        """Changes native files harmlessly, so that a filled cache lacks what they go into."""
        for path in paths:
            with (self.root / path).open("a") as file:
                file.write(f"// {uuid.uuid4()}\n")

    def import_anew(self, package=None):
        """Imports the package under a new name, as `kernels` does, so it remembers nothing."""
        name = f"tiny_{uuid.uuid4().hex}"
        init = (package or self.package) / "__init__.py"
        spec = importlib.util.spec_from_file_location(name, init)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def python(self, code, **variables):
        """Runs `code` in another process, which must succeed."""
        command, env = [sys.executable, "-c", code], {**self.environment(), **variables}
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result

    def environment(self):
        """For another Python process that imports this checkout and builds for an H100."""
        path = os.pathsep.join([str(self.package.parent), *filter(None, sys.path)])
        no_gpu = {"CUDA_VISIBLE_DEVICES": "", "NORMKERN_ARCH": "sm_90"}
        return {**os.environ, **no_gpu, "PYTHONPATH": path}


@pytest.fixture
def set_gpus(monkeypatch):
    """Makes torch report the GPUs given as (name, major, minor); at first, one H100."""

    def set_gpus(*gpus):
        found = [SimpleNamespace(name=n, major=major, minor=minor) for n, major, minor in gpus]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)

    monkeypatch.delenv("NORMKERN_ARCH", raising=False)
    set_gpus(("NVIDIA H100", 9, 0))
    return set_gpus


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache, with odd characters"
    monkeypatch.setenv("NORMKERN_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def nvcc():
    return nvcc_for("sm_90")


@pytest.fixture
def tiny(tmp_path, nvcc, cache, set_gpus):
    return TinyCheckout(tmp_path / "tiny checkout")


@pytest.fixture(scope="session")
def filled_cache(tmp_path_factory, nvcc):
    """A cache with every family of an unedited tiny checkout. Tests must not change it."""
    folder = tmp_path_factory.mktemp("filled")
    code = "import normkern; normkern.load_kernels()"
    TinyCheckout(folder / "checkout").python(code, NORMKERN_CACHE=str(folder / "cache"))
    return folder / "cache"


@pytest.fixture
def built(tiny, cache, filled_cache):
    """`tiny`, with a cache that was filled at another path by another version of its Python."""
    shutil.copytree(filled_cache, cache)
    return tiny


@pytest.fixture
def write_script():
    def write_script(path, body):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    return write_script
