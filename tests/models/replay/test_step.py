"""What a captured step does with its keys and values."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import repeat_kv

import normkern as nk
from normkern.models.replay.attention import Heads

from .calls import generate, tiny
from .recording import RecordedGraph, tensors


@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "GptOssForCausalLM"])
def test_a_layer_writes_its_cache_once_and_never_copies_it(name, monkeypatch):
    graphs = []

    class Kept(RecordedGraph):
        def close(self):
            graphs.append(self.calls)

    monkeypatch.setattr("normkern.models.replay.graph.Graph", Kept)
    model = tiny(name, sliding_window=128)
    nk.cudagraph(model)
    generate(model, max_new_tokens=3)
    calls = graphs[-1]
    writes = [args for operator, args, *_ in calls if "write_cache" in operator.name()]
    assert len(writes) == model.config.num_hidden_layers
    caches = {each.data_ptr() for args in writes for each in args[:2]}
    users = {
        operator.overloadpacket.__name__
        for operator, args, *_ in calls
        if any(each.data_ptr() in caches for each in tensors(args))
    }
    assert users - {"_fused_sdp_choice"} == {"write_cache", "bmm"}


MASKS = {
    "for all heads": lambda: torch.rand(2, 1, 1, 9) < 0.7,
    "for all samples": lambda: torch.rand(1, 1, 1, 9) < 0.7,
    "for each head": lambda: torch.randn(2, 6, 1, 9),
    "of two dimensions": lambda: torch.randn(1, 9),
    "none": lambda: None,
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("queries", [1, 2])
def test_attention_on_heads_that_are_not_repeated(queries, mask):
    query, key, value = torch.randn(2, 6, queries, 8), *torch.randn(2, 2, 2, 9, 8)
    mask, lazy = mask(), [repeat_kv(Heads.of(each, {}), 3) for each in (key, value)]
    repeated = [each.repeat_interleave(3, 1) for each in (key, value)]
    torch.testing.assert_close(
        F.scaled_dot_product_attention(query, *lazy, attn_mask=mask, scale=0.5),
        F.scaled_dot_product_attention(query, *repeated, attn_mask=mask, scale=0.5),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("allows_cudnn", [True, False])
@pytest.mark.parametrize("capacity", [250, 2048])
def test_attention_in_16_bits_with_most_keys_hidden(capacity, allows_cudnn, dtype, device):
    """The scores are large, so that rounding them to 16 bits would show."""
    query = 6 * torch.randn(2, 8, 1, 128, device=device).to(dtype)
    key, value = torch.randn(2, 2, 2, capacity, 128, device=device).to(dtype)
    slots = torch.arange(capacity, device=device)
    mask = torch.stack([slots < 5, (slots > 130) & (slots < 240)])[:, None, None]
    with nullcontext() if allows_cudnn else sdpa_kernel(SDPBackend.MATH):
        lazy = (repeat_kv(Heads.of(each, {}), 4) for each in (key, value))
        actual = F.scaled_dot_product_attention(query, *lazy, attn_mask=mask)
    exact = (each.double() for each in (query, key, value))
    expected = F.scaled_dot_product_attention(*exact, attn_mask=mask, enable_gqa=True)
    assert actual.dtype == dtype
    assert (actual - expected).norm() < torch.finfo(dtype).eps / 2 * expected.norm()


USES = {
    "scores": lambda x: torch.ones(2, 6, 1, 8) @ x.transpose(-1, -2),
    "a broadcast product": lambda x: torch.matmul(torch.ones(6, 1, 9), x),
    "as the left factor": lambda x: x @ torch.ones(2, 6, 8, 1),
    "twice repeated": lambda x: repeat_kv(x, 2) + 0,
    "other dimensions": lambda x: x.transpose(1, 2).reshape(2, 9, -1),
    "transposed and then cut": lambda x: x.transpose(2, 3)[:, 1::2, :3],
    "indexed by a tensor": lambda x: x[:, torch.tensor([5, 0])],
    "cast": lambda x: x.double(),
    "joined": lambda x: torch.cat([x, x], 2),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_other_use_gets_the_repeated_heads(use):
    stored = torch.randn(2, 2, 9, 8)
    actual = use(repeat_kv(Heads.of(stored, {}), 3))
    torch.testing.assert_close(actual, use(stored.repeat_interleave(3, 1)))
