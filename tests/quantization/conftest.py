import pytest
import torch

from normkern.quantization import trial

from . import imitation
from .formats import FORMATS, KINDS, has_product


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=FORMATS)
def format(request):
    """Each format in turn. In a test on a GPU, those that PyTorch has a product for."""
    format = FORMATS[request.param]
    if request.node.get_closest_marker("gpu") and not has_product(format):
        pytest.skip("PyTorch has no such product on this GPU")
    return format


@pytest.fixture(params=KINDS)
def kind(request):
    """Each format weight-only, and with quantised inputs where PyTorch has that product."""
    kind = KINDS[request.param]
    is_on_gpu = request.node.get_closest_marker("gpu")
    if is_on_gpu and not kind.weight_only and not has_product(kind.format):
        pytest.skip("PyTorch has no such product on this GPU")
    return kind


@pytest.fixture
def fp8(request):
    if request.node.get_closest_marker("gpu") and not has_product(FORMATS["fp8"]):
        pytest.skip("needs FP8 matrix products")
    return FORMATS["fp8"]


@pytest.fixture
def fresh_trials():
    trial.attempt.cache_clear()
    yield
    trial.attempt.cache_clear()


@pytest.fixture
def imitated_product(monkeypatch, fresh_trials):
    monkeypatch.setattr(torch, "_scaled_mm", imitation.scaled_mm)
