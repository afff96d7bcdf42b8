"""One tiny release, built once for each process."""

import copy
import shutil

import pytest
from checkout import Checkout
from ci_tools import nvcc_for, require_module
from hub_imitation import REPO, Hub


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A checkout with its prebuilt variant in build/. Tests must not change it."""
    require_module("kernel_abi_check")
    nvcc_for("sm_121a")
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
def published(built):
    """A Hub that holds `built`. Tests must not change it."""
    require_module("huggingface_hub", at_least="2.8")
    with Hub() as hub:
        built.script("publish.py", REPO, hub=hub)
        yield hub


@pytest.fixture
def hub():
    require_module("huggingface_hub", at_least="2.8")
    with Hub() as hub:
        yield hub
