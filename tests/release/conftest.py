"""One tiny release, built once for each process."""

import copy
import shutil

import pytest
import torch
from checkout import NEWEST_CLIENTS, Checkout
from hub_imitation import REPO, Hub

from normkern._jit import BuildError
from normkern._jit.toolchain import find_nvcc


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A checkout with its prebuilt variant in build/. Tests must not change it."""
    pytest.importorskip("kernel_abi_check")
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of torch")
    try:
        find_nvcc([])
    except BuildError:
        pytest.skip("needs nvcc")
    checkout = Checkout(tmp_path_factory.mktemp("release") / "checkout")
    checkout.script("build_prebuilt.py")
    return checkout


@pytest.fixture(scope="session")
def binary(built):
    """The prebuilt variant's folder."""
    (folder,) = built.root.glob("build/torch-*")
    return folder


@pytest.fixture
def checkout(built, tmp_path):
    """A copy of `built` to change."""
    duplicate = copy.copy(built)
    duplicate.root = shutil.copytree(built.root, tmp_path / "checkout")
    return duplicate


@pytest.fixture(scope="session")
def newest_clients():
    if not NEWEST_CLIENTS:
        pytest.skip("needs NORMKERN_NEWEST_CLIENTS")


@pytest.fixture(scope="session")
def published(newest_clients, built):
    """A Hub that holds `built`. Tests must not change it."""
    with Hub() as hub:
        built.script("publish.py", REPO, hub=hub, newest_clients=True)
        yield hub


@pytest.fixture
def hub(newest_clients):
    with Hub() as hub:
        yield hub
