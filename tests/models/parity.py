"""Checks that `patch` changes none of a tiny model's answers, and that its kernels do run."""

import copy
from contextlib import ExitStack

import torch

import normkern as nk

from .compare import Launches, normal, relative_error
from .tiny.model import stock_failures

DRAWS = 24


def check_model(tiny, device, patch=nk.patch):
    """Outputs and gradients, in fp32 and then in bf16. Returns the report."""
    stock, patched, report = twins(tiny, device, patch)
    with stock_failures("in fp32"):
        exact = step(tiny, stock)
    assert_close_in_fp32(step(tiny, patched), exact)

    stock.bfloat16(), patched.bfloat16()
    with stock_failures("in bf16"):
        theirs = step(tiny, stock)
    assert_as_accurate(step(tiny, patched), theirs, exact)
    assert_same_roundings(tiny, patched, stock)
    assert_kernels_run(tiny, patched, report)
    return report


def twins(tiny, device, patch=nk.patch):
    stock, patched = (copy.deepcopy(tiny.model).to(device) for _ in range(2))
    return stock, patched, patch(patched)


def step(tiny, model):
    """The outputs, and the parameters' gradients under a loss that weighs every value differently."""
    outputs = tiny.run(model)
    loss = sum((y.float() * normal(*y.shape, device=y.device, seed=3)).sum() for y in outputs)
    model.zero_grad()
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return [y.detach() for y in outputs], found


def assert_close_in_fp32(actual, expected):
    _assert_same_kinds(actual, expected)
    for ours, theirs in zip(_vectors(actual), _vectors(expected)):
        assert relative_error(ours, theirs) < 2e-5
    # A norm's weight is a small part of the whole, so each gradient is also judged by itself.
    # Some, like that of the keys' bias, are zero but for rounding, hence the second term.
    errors, sizes = (
        torch.stack([norm(actual[1][name], theirs) for name, theirs in expected[1].items()])
        for norm in (torch.dist, lambda _, theirs: theirs.norm())
    )
    is_close = (errors <= 1e-4 * sizes + 1e-6 * sizes.norm()).tolist()
    wrong = [name for name, close in zip(expected[1], is_close) if not close]
    assert not wrong, f"wrong gradients: {wrong}"


def assert_as_accurate(actual, stock, exact):
    _assert_same_kinds(actual, stock)
    for ours, theirs, truth in zip(_vectors(actual), _vectors(stock), _vectors(exact)):
        assert relative_error(ours, truth) < 2 * relative_error(theirs, truth)


@torch.no_grad()
def assert_same_roundings(tiny, patched, stock):
    """For some inputs, the two 16-bit models must agree bit for bit.

    Another order of a sum flips about one rounding in 100,000, which then spreads through the
    model, so it spoils only some draws. A missing or extra rounding spoils every one.
    """
    shares = []
    for seed in range(DRAWS):
        ours, theirs = (flat(tiny.run(model, seed)).bfloat16() for model in (patched, stock))
        shares.append((ours == theirs).float().mean().item())
        if shares[-1] == 1:
            return
    raise AssertionError(f"other roundings: at best {max(shares):.2%} of the values are equal")


@torch.no_grad()
def assert_kernels_run(tiny, patched, report):
    """Every module that the report lists launches an operator, if the model calls it at all."""
    before, launched = {}, {}
    with Launches() as seen, ExitStack() as hooks:
        for name in report.patched:

            def enter(*_, name=name):
                before[name] = seen.total

            def leave(*_, name=name):
                launched[name] = launched.get(name, False) or seen.total > before[name]

            module = patched.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        tiny.run(patched)
    idle = [name for name in launched if not launched[name]]
    assert not idle, f"reported as patched, but ran no operator: {idle}"
    # Hooks can switch a fusion off, so the model must also launch something without them.
    with Launches() as seen:
        tiny.run(patched)
    assert bool(seen.total) == bool(report.patched)


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors]).float()


def _vectors(result):
    outputs, gradients = result
    return flat(outputs), flat(gradients.values())


def _assert_same_kinds(actual, expected):
    ours, theirs = (
        {key: (x.dtype, x.shape) for key, x in (*enumerate(outputs), *gradients.items())}
        for outputs, gradients in (actual, expected)
    )
    assert ours == theirs
