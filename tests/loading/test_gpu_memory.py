"""What a `huge` test is told about free memory, on GPUs that CI does not have."""

from types import SimpleNamespace

import gpu_memory
import pytest
import torch

GIB = 2**30


@pytest.mark.huge
@pytest.mark.parametrize(("integrated", "free_gib"), [(1, 100), (0, 3)], ids=["GB10", "discrete"])
def test_the_page_cache_is_free_to_a_gpu_that_shares_it(monkeypatch, integrated, free_gib):
    gpu = SimpleNamespace(is_integrated=integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(gpu_memory, "reported_by_cuda", lambda device: (3 * GIB, 120 * GIB))
    monkeypatch.setattr(gpu_memory, "free_bytes", lambda: 100 * GIB)
    assert torch.cuda.mem_get_info() == (free_gib * GIB, 120 * GIB)
