"""Every architecture of transformers and diffusers that can be shrunk, before and after `patch`."""

import importlib.util

import pytest

from .parity import check_model, step
from .tiny import diffusion, language
from .tiny.model import Unavailable, stock_failures

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("without_cudnn")]


@pytest.mark.parametrize("name", language.NAMES)
def test_transformers(name, device):
    check(language, name, device)


@pytest.mark.parametrize("name", diffusion.NAMES)
def test_diffusers(name, device):
    check(diffusion, name, device)


def check(library, name, device):
    try:
        check_model(library.build(name), device)
    except Unavailable as reason:
        pytest.skip(f"the stock {name} fails: {reason}")
