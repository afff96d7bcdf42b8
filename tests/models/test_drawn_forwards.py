"""A patched forward does what the stock one does, whatever Python it is written in."""

import importlib.util

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from normkern.patching import payoff

from .compare import Launches, normal, twins
from .drawn_forwards import Drawer
from .drawn_parts import WIDTH

SEEDS_IN_A_TEST = 10
# Each is the length, the flags, whether both inputs are one tensor, and the module with a hook.
# The calls after the first replay its plans wherever their signatures agree.
CALLS = [
    (3, (True, True, True), False, None),
    (3, (True, True, True), True, None),
    (3, (False, False, False), False, None),
    (5, (True, False, True), False, "norm"),
    (3, (False, True, False), False, "linear"),
    (3, (False, False, False), False, None),
]


def drawn_model(seed, writes, folder):
    path = folder / f"drawn_{seed}.py"
    path.write_text(Drawer(seed, writes).source())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model()


def observe(model, index, trains):
    """All that a caller can see: results, inputs, effects in their order, and gradients."""
    length, flags, is_aliased, hooked = CALLS[index]
    shapes = [(2, length, WIDTH)] * 2 + [(2, 1, WIDTH), (length, WIDTH), (length, WIDTH)]
    a, b, gate, cos, sin = (
        normal(*shape, dtype=torch.float32, scale=0.5, seed=10 * index + position)
        for position, shape in enumerate(shapes)
    )
    leaves = [x.requires_grad_(trains) for x in (a, b, gate)]
    b = a if is_aliased else b
    model.log, model.kept, model.context = [], None, (gate, cos, sin, flags)
    hook = hooked and getattr(model, hooked).register_forward_hook(lambda _, x, y: model.seen(y))
    with torch.set_grad_enabled(trains):
        results = checkpoint(model, a, b, use_reentrant=False) if index % 2 else model(a, b)
    seen = [results, leaves, model.kept, list(model.log)]
    if losses := [(y * cos).sum() for y in tree_leaves(results) if y.requires_grad and trains]:
        wanted = [*leaves, *model.parameters()]
        seen.append(torch.autograd.grad(sum(losses), wanted, materialize_grads=True))
    if hook:
        hook.remove()
    return seen


def check(seed, folder):
    """Returns the operators that ran. Autograd would refuse most of the forwards that write."""
    writes = seed % 2 == 1
    torch.manual_seed(seed)
    stock, patched, report = twins(drawn_model(seed, writes, folder))
    assert "fused" in report.patched[""]
    for index in range(len(CALLS)):
        expected, actual = (observe(model, index, not writes) for model in (stock, patched))
        for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if torch.is_tensor(theirs):
                assert (ours.shape, ours.requires_grad) == (theirs.shape, theirs.requires_grad)
                assert (ours - theirs).norm() <= 1e-4 * (1 + theirs.norm()), (seed, index)
            else:
                assert ours == theirs, (seed, index)
    with Launches() as seen:
        observe(patched, 0, False)
    return seen.counts


@pytest.mark.parametrize("first", range(0, 160, SEEDS_IN_A_TEST))
def test_drawn_forwards(first, tmp_path):
    counts = [check(seed, tmp_path) for seed in range(first, first + SEEDS_IN_A_TEST)]
    assert sum("add_rmsnorm" in launched for launched in counts) >= SEEDS_IN_A_TEST // 2


@pytest.mark.real_thresholds
def test_drawn_forwards_on_small_inputs(tmp_path, monkeypatch):
    """Only those with a rotation are fused."""
    monkeypatch.setitem(payoff.LARGE_BYTES, -1, 2**24)
    assert sum(not check(seed, tmp_path) for seed in range(40)) >= 4
