"""transformers' rotary functions, through `patch` and through the Hub layer."""

import importlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import normkern as nk

from . import rotations
from .compare import Launches, assert_same, gradients

# Of the queries and keys, then of the tables.
DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float32),
]
DISTINCT = [
    "llama.apply_rotary_pos_emb",
    "phi3.apply_rotary_pos_emb",
    "olmo2.apply_rotary_pos_emb",
    "gpt_oss.apply_rotary_pos_emb",
    "cohere.apply_rotary_pos_emb",
    "glm4.apply_rotary_pos_emb",
    "nanochat.apply_rotary_pos_emb",
    "deepseek_v3.apply_rotary_pos_emb_interleave",
    "qwen2_vl.apply_rotary_pos_emb_vision",
    "llama4.apply_rotary_emb",
]


def function_of(name):
    model, _, function = name.partition(".")
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    return getattr(module, function)


def assert_same_bits(actual, expected):
    assert_same(actual, expected)
    assert all(map(torch.equal, tree_leaves(actual), tree_leaves(expected)))


def check_function(function, device, dtypes):
    """Compares every call that works. Returns whether the plainest one reached the kernel."""
    caller, launches = rotations.Caller(function), []
    nk.patch(caller)
    for pair in dtypes:
        for args, expected in rotations.calls(function, device, *pair):
            with Launches() as seen:
                assert_same_bits(caller(*args), expected)
            launches.append(seen.counts["rope"] == len(tree_leaves(expected)))
    return bool(launches) and launches[0]


@pytest.mark.parametrize("name", DISTINCT)
def test_each_way_of_writing_a_rotation(name, device):
    function = function_of(name)
    assert check_function(function, device, [*DTYPES, (torch.float16, torch.float16)])

    args, _ = next(rotations.calls(function, device, torch.float32, torch.float32))
    stock, patched = rotations.Caller(function), rotations.Caller(function)
    nk.patch(patched)
    for ours, theirs in zip(gradients(patched, *args), gradients(stock, *args), strict=True):
        assert torch.dist(ours, theirs) < 1e-5 * theirs.norm()


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_no_rotation_is_miscomputed_and_nearly_all_run_the_kernel():
    """`pytest -s` prints the tally."""
    functions, missed, wrong = dict(rotations.functions()), [], []
    for name, function in functions.items():
        try:
            missed += [] if check_function(function, "cpu", DTYPES[:2]) else [name]
        except AssertionError:
            wrong.append(name)
    print(f"\n{len(functions) - len(missed)} of {len(functions)} run the kernel; not:", *missed)
    assert not wrong
    assert len(functions) > 200
    assert len(missed) <= 0.1 * len(functions)
