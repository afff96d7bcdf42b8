"""Blocks that only get small inputs lose our forward, and get it back before a large one."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkern as nk
from normkern.patching.steps import norm_calls

from . import expressions
from .compare import Launches, assert_same, normal, twins
from .specimens import WIDTH
from .test_host_cost import python_calls
from .test_small_calls import large_rows, launches  # noqa: F401

pytestmark = pytest.mark.real_thresholds

BLOCKS = 4


class Stack(nn.Module):
    """With `growth`, each block gets that many times the rows of the one before."""

    def __init__(self, growth=1):
        super().__init__()
        self.blocks = nn.ModuleList(expressions.PostNorm() for _ in range(BLOCKS))
        self.growth = growth

    def forward(self, x):
        for block in self.blocks:
            x = block(x, x.flip(-1)).repeat(self.growth, 1)
        return x


@pytest.fixture
def dormant(large_rows, device):  # noqa: F811
    """The stock model, a patched one that has had a small call, and a small and a large input."""
    stock, patched, _ = twins(Stack().to(device, torch.bfloat16))
    small, large = (normal(rows, WIDTH, device=device) for rows in (9, large_rows))
    assert launches(stock, patched, small) == 0
    return stock, patched, small, large


def fusions(model, x):
    with Launches() as seen:
        model(x)
    return seen.counts["add_layernorm"]


def test_all_blocks_but_one_then_run_no_code_of_ours(dormant):
    stock, patched, small, _ = dormant
    for theirs, ours in list(zip(stock.blocks, patched.blocks))[1:]:
        assert python_calls(ours, small, small) == python_calls(theirs, small, small)


def test_the_first_large_call_is_fused_in_every_block(dormant):
    stock, patched, small, large = dormant
    for _ in range(2):
        assert fusions(patched, large) == BLOCKS
        assert launches(stock, patched, small) == 0


def test_a_later_block_wakes_when_its_own_input_is_large(large_rows, device):  # noqa: F811
    _, patched, _ = twins(Stack(growth=2).to(device, torch.bfloat16))
    assert fusions(patched, normal(2, WIDTH, device=device)) == 0
    assert fusions(patched, normal(math.ceil(large_rows / 8), WIDTH, device=device)) == 1


def test_a_copy_wakes_by_itself(dormant):
    stock, patched, small, large = dormant
    duplicate, block = copy.deepcopy(patched), copy.deepcopy(patched.blocks[2])
    assert launches(stock, duplicate, small) == launches(stock.blocks[2], block, small, small) == 0
    assert fusions(duplicate, large) == BLOCKS
    assert launches(stock.blocks[2], block, large, large) == 1


def test_unpatching_and_patching_again(dormant):
    stock, patched, small, large = dormant
    nk.unpatch(patched.blocks[2])
    assert vars(patched.blocks[2]).keys() == vars(stock.blocks[2]).keys()
    assert fusions(patched, large) == BLOCKS - 1
    nk.patch(patched, fuse_small=True)
    assert [fusions(patched, small) for _ in range(2)] == [BLOCKS] * 2


def test_another_librarys_forward_stays(dormant):
    stock, patched, _, large = dormant
    for block in (stock.blocks[2], patched.blocks[2]):
        block.forward = lambda *args, inner=block.forward: -inner(*args)
    assert_same(patched(large), stock(large))


def add_accelerates_hook(block):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(block, hooks.ModelHook())
    return lambda: hooks.remove_hook_from_module(block)


def add_diffusers_hook(block):
    hooks = pytest.importorskip("diffusers.hooks")
    registry = hooks.HookRegistry.check_if_exists_or_initialize(block)
    registry.register_hook(hooks.ModelHook(), "nothing")
    return lambda: registry.remove_hook("nothing")


@pytest.mark.parametrize("is_removed_first", [False, True])
@pytest.mark.parametrize("add_hook", [add_accelerates_hook, add_diffusers_hook])
def test_a_block_wakes_inside_a_hook_that_came_later(add_hook, is_removed_first, dormant):
    stock, patched, _, large = dormant
    remove_hook = add_hook(patched.blocks[2])
    if not is_removed_first:
        wrapper = patched.blocks[2].forward
        assert fusions(patched, large) == BLOCKS and patched.blocks[2].forward is wrapper
    remove_hook()
    assert fusions(patched, large) == BLOCKS
    assert_same(patched(large), stock(large))


def test_another_thread_makes_a_norm_dormant_as_it_is_vouched_for(dormant, monkeypatch):
    stock, patched, small, large = dormant
    norms = [block.layer_norm for block in patched.blocks]

    def call_with_a_small_input(callee):
        for norm in norms:
            norm(small)
        return False

    monkeypatch.setattr(norm_calls, "has_hooks", call_with_a_small_input)
    assert_same(patched(large), stock(large))


def test_a_dormant_model_is_freed_at_once(large_rows, device):  # noqa: F811
    _, patched, _ = twins(Stack().to(device, torch.bfloat16))
    patched(normal(9, WIDTH, device=device))
    weights = [weakref.ref(each) for each in patched.parameters()]
    gc.disable()
    try:
        del patched
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


@torch.enable_grad()
def test_a_block_that_wakes_between_the_passes_of_a_checkpoint(dormant):
    *models, _, large = dormant
    gradients = []
    for model in models:
        x = large.clone().requires_grad_()
        y = checkpoint(model.blocks[2], x, x.flip(-1), use_reentrant=False)
        model(large)
        gradients += torch.autograd.grad(y.square().sum(), x)
    assert torch.equal(*gradients)
