"""What the users of diffusers turn on, before `patch` or after it."""

import copy
import functools

import pytest
import torch

import normkern as nk

from .compare import Launches, relative_error
from .parity import Twins
from .tiny import diffusion, pipelines
from .tiny.diffusion import diffusers

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("plain_backends")]
both_orders = pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])
apply_rotary_emb = diffusers.models.embeddings.apply_rotary_emb
FLUX, WAN = "FluxTransformer2DModel", "WanTransformer3DModel"
build, build_pipeline = functools.cache(diffusion.build), functools.cache(pipelines.build)


def changed_twins(tiny, device, change, patch_first):
    twins = Twins(tiny, device)
    if not patch_first:
        twins.patched = copy.deepcopy(twins.stock)
    for model in (twins.stock, twins.patched):
        torch.manual_seed(0)
        change(model)
    if not patch_first:
        twins.report = nk.patch(twins.patched)
    return twins


@torch.no_grad()
def launches(run, model):
    with Launches() as seen:
        run(model)
    return seen.counts


def plain_launches(tiny, device):
    """Those of a model with nothing turned on."""
    return launches(tiny.run, Twins(tiny, device).patched)


def assert_same_outputs(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype and relative_error(ours, theirs) < 2e-5


@both_orders
@pytest.mark.parametrize("name", [FLUX, WAN])
def test_training_a_lora(name, patch_first, device):
    peft = pytest.importorskip("peft")

    def add_lora(model):
        model.requires_grad_(False)
        model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        model.enable_gradient_checkpointing()

    twins = changed_twins(build(name), device, add_lora, patch_first)
    twins.check_answers(in_bf16=False)
    assert launches(twins.tiny.run, twins.patched) == plain_launches(twins.tiny, device)
    for model in (twins.stock, twins.patched):
        model.disable_adapters()
    assert_same_outputs(twins.tiny.run(twins.patched), twins.tiny.run(twins.stock))


def offload_the_model(model, device):
    pytest.importorskip("accelerate").cpu_offload_with_hook(model, device)


def offload_sequentially(model, device):
    pytest.importorskip("accelerate").cpu_offload(model, device)


def offload_blocks(model, device):
    model.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)


def offload_leaves(model, device):
    model.enable_group_offload(device, offload_type="leaf_level")


def cast_layerwise(model, device):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def fuse_qkv(model, device):
    model.fuse_qkv_projections()


@both_orders
@pytest.mark.parametrize("name", [FLUX, WAN])
@pytest.mark.parametrize(
    "option",
    [
        offload_the_model,
        offload_sequentially,
        offload_blocks,
        offload_leaves,
        cast_layerwise,
        fuse_qkv,
    ],
)
@torch.no_grad()
def test_option(option, name, patch_first, device):
    tiny = build(name)
    arguments = tiny.arguments(copy.deepcopy(tiny.model).to(device))
    twins = changed_twins(tiny, device, lambda model: option(model, device), patch_first)

    def run(model):
        return model(**arguments).to_tuple()

    for _ in range(2):
        assert_same_outputs(run(twins.patched), run(twins.stock))
    seen, plain = launches(run, twins.patched), plain_launches(tiny, device)
    if option in (offload_sequentially, offload_leaves):
        # A norm whose weight is fetched by a hook has to run by itself.
        assert seen.total() >= plain.total() and seen["scaled_add"]
    else:
        assert seen == plain
    nk.unpatch(twins.patched)
    assert not launches(run, twins.patched)
    assert all(map(torch.equal, run(twins.patched), run(twins.stock)))


CACHES = {
    "first block": lambda: diffusers.FirstBlockCacheConfig(threshold=1e3),
    "attention broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
    ),
}


@both_orders
@pytest.mark.parametrize("cache", CACHES)
@torch.no_grad()
def test_a_cache_in_the_denoising_loop(cache, patch_first, device):
    tiny = build_pipeline("FLUX")
    twins = changed_twins(tiny, device, lambda m: m.enable_cache(CACHES[cache]()), patch_first)
    assert_same_outputs(tiny.run(twins.patched), tiny.run(twins.stock))
    seen, plain = launches(tiny.run, twins.patched), plain_launches(tiny, device)
    assert seen.keys() == plain.keys() and seen.total() < plain.total()

    for model in (twins.stock, twins.patched):
        model.disable_cache()
    assert_same_outputs(tiny.run(twins.patched), tiny.run(twins.stock))
    assert launches(tiny.run, twins.patched) == plain


@pytest.mark.parametrize("name", [FLUX, WAN, "LTXVideoTransformer3DModel"])
@torch.no_grad()
def test_fp16(name, device):
    twins = Twins(build(name), device)
    (exact,) = twins.tiny.run(twins.stock)
    (ours,), (theirs,) = (twins.tiny.run(model.half()) for model in (twins.patched, twins.stock))
    assert ours.dtype == theirs.dtype == torch.float16
    assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)
    assert launches(twins.tiny.run, twins.patched) == plain_launches(twins.tiny, device)


@torch.no_grad()
def test_a_processor_that_is_set_later(device):
    twins = Twins(build(FLUX), device)
    stock_class = type(twins.stock.transformer_blocks[0].attn.processor)

    class Swapped(stock_class):
        """It gives the keys the queries' norm, and takes a keyword that FLUX filters by name."""

        def __call__(self, attn, x, text=None, attention_mask=None, image_rotary_emb=None):
            x = x if text is None else torch.cat([text, x], 1)
            heads = attn.to_k(x).unflatten(-1, (attn.heads, -1))
            y = apply_rotary_emb(attn.norm_q(heads), image_rotary_emb, sequence_dim=1).flatten(2)
            return y if text is None else (y[:, text.shape[1] :], y[:, : text.shape[1]])

    before = twins.tiny.run(twins.patched)
    for model in (twins.stock, twins.patched):
        model.set_attn_processor(Swapped())
    assert_same_outputs(twins.tiny.run(twins.patched), twins.tiny.run(twins.stock))
    assert launches(twins.tiny.run, twins.patched)["rmsnorm_rope"] == len(model.attn_processors)
    twins.patched.set_attn_processor(stock_class())
    assert all(map(torch.equal, twins.tiny.run(twins.patched), before))


def test_wan_normalises_across_heads_and_rotates_in_one_launch(device):
    twins = Twins(build(WAN), device)
    twins.tiny.to_bf16(twins.patched)
    seen, blocks = launches(twins.tiny.run, twins.patched), len(twins.patched.blocks)
    # Only the cross-attention's queries and keys are normalised without a rotation.
    assert (seen["rmsnorm_rope"], seen["rmsnorm"], seen["rope"]) == (2 * blocks, 2 * blocks, 0)
    assert not twins.report.fallbacks
