"""Assertions on results. Each waits for the GPU once, however many tensors it is given."""

from __future__ import annotations

import dataclasses

import torch

import normkern as nk
from ops.reference.formulas import in_fp64

from .tensors import FP32, tensors_of

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
PROMISED_SHARE = 0.998


def named(result):
    """The tensors of any op's result, by name."""
    if isinstance(result, dict):
        return result
    if isinstance(result, nk.Quantized):
        return tensors_of({f.name: getattr(result, f.name) for f in dataclasses.fields(result)})
    if isinstance(result, torch.Tensor):
        return {"out": result}
    normed, summed = result
    return {"out": normed, "summed": summed}


def bits(tensor):
    return tensor.detach().view(INTEGERS[tensor.element_size()])


def differences(actual, expected):
    """Where the bits differ. NaNs of 16 and 32 bits count as one value; zeros keep their sign."""
    different = bits(actual) != bits(expected)
    if actual.is_floating_point() and actual.element_size() > 1:
        different &= ~(actual.isnan() & expected.isnan())
    return different


def assert_same_kind(actual, expected, where=""):
    __tracebackhide__ = True
    ours, theirs = (
        {name: (t.dtype, tuple(t.shape)) for name, t in named(result).items()}
        for result in (actual, expected)
    )
    assert ours == theirs, f"{where}: got {ours}, expected {theirs}"


def assert_identical(actual, expected, where=""):
    __tracebackhide__ = True
    assert_same_kind(actual, expected, where)
    actual, expected = named(actual), named(expected)
    masks = {
        name: differences(t.to(expected[name].device), expected[name]) for name, t in actual.items()
    }
    counts = torch.stack([mask.sum() for mask in masks.values()]).tolist()
    for (name, mask), count in zip(masks.items(), counts):
        if count:
            first = tuple(mask.nonzero()[0].tolist())
            raise AssertionError(
                f"{where}: {name} differs in {count} of {mask.numel()} elements; at {first} it is "
                f"{actual[name].cpu()[first].item()}, not {expected[name].cpu()[first].item()}"
            )


def assert_mostly_identical(actual, expected, where=""):
    """The promised share of elements is bit-equal."""
    __tracebackhide__ = True
    assert_same_kind(actual, expected, where)
    share = 1 - differences(actual, expected).double().mean().item()
    assert share >= PROMISED_SHARE, f"{where}: only {share:.3%} of elements are bit-equal"


def assert_accurate(actual, eager, exact, where=""):
    """The L2 error is at most twice eager's (four times in fp32), or one rounding."""
    __tracebackhide__ = True
    assert_same_kind(actual, eager, where)
    actual, eager, exact = named(actual), named(eager), named(exact)
    norms = [
        torch.linalg.vector_norm(tensor.detach())
        for name in actual
        for tensor in (actual[name] - exact[name], eager[name] - exact[name], exact[name])
    ]
    for name, (error, eager_error, size) in zip(actual, torch.stack(norms).view(-1, 3).tolist()):
        dtype = actual[name].dtype
        limit = max((4 if dtype == FP32 else 2) * eager_error, torch.finfo(dtype).eps / 2 * size)
        size = size or 1.0
        assert error <= limit, (
            f"{where}: {name} has a relative error of {error / size:.3g}, over the limit of "
            f"{limit / size:.3g}; eager's is {eager_error / size:.3g}"
        )


def assert_follows(formula, arguments, result, where=""):
    """`result` is as accurate as promised for `formula(**arguments)`."""
    __tracebackhide__ = True
    assert_accurate(result, formula(**arguments), formula(**in_fp64(arguments)), where)


def assert_near(found, exact):
    """As near as a few dozen steps in fp32 leave them."""
    __tracebackhide__ = True
    assert found.keys() == exact.keys()
    for name, tensor in found.items():
        assert tensor.shape == exact[name].shape, name
        assert (tensor - exact[name]).norm() <= 1e-5 * exact[name].norm(), name
