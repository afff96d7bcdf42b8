"""A sample's result depends on its values alone: not on the batch, its neighbours or address."""

import math

import pytest
import torch

from ops.registry import (
    EACH_KERNEL,
    EACH_KERNEL_AND_FORMAT,
    EACH_OP,
    differentiable,
    having,
    in_fp32,
)
from ops.support.backward import gradients, with_incoming
from ops.support.case import Promise, by_sample, samples
from ops.support.compare import assert_identical, bits, named
from ops.support.marks import each
from ops.support.placement import Layout, place_all

# An fp32 result shows a changed summation order that a 16-bit one would mostly round away.
IN_FP32 = in_fp32(differentiable(EACH_OP))
CASES = {**EACH_KERNEL, **IN_FP32}


def forward(case, arguments, index=...):
    """Those samples of the result. A given scale has no samples."""
    result = named(case.op(**arguments))
    return {name: bits(tensor)[index] for name, tensor in result.items() if tensor.dim() > 1}


def backward(case, arguments, incoming, index=...):
    """Those samples of the rows' gradients. A parameter's takes another path in a batch of one."""
    names = [name for name in case.stable_gradients() if name in case.row_operands()]
    found = gradients(case.op, arguments, incoming, names) if names else {}
    return {name: bits(tensor)[index] for name, tensor in found.items()}


def batches(case, device):
    """Each shape with as many samples as fill a GPU, or as the CPU gets through quickly."""
    for _, *sample in case.shapes.batched:
        yield 4096 if device.type == "cuda" or math.prod(sample) < 100 else 260, *sample


@each("case", having(Promise.RESULT_BY_SAMPLE, CASES))
def test_the_batch_size_does_not_matter(case, device):
    for shape in batches(case, device):
        (arguments, incoming), count = with_incoming(case, shape, device), shape[0]
        whole = forward(case, arguments)
        for size in (1, 255, 256):
            for chunk in (slice(0, size), slice(3, 3 + size), slice(count - size, count)):
                expected = {name: tensor[chunk] for name, tensor in whole.items()}
                found = forward(case, samples(arguments, chunk))
                assert_identical(found, expected, f"{shape}, {chunk}")
        if not case.stable_gradients():
            continue
        whole = backward(case, arguments, incoming)
        for chunk in (slice(7, 8), slice(3, 258), slice(count - 256, count)):
            expected = {name: tensor[chunk] for name, tensor in whole.items()}
            part = {name: tensor[chunk] for name, tensor in incoming.items()}
            found = backward(case, samples(arguments, chunk), part)
            assert_identical(found, expected, f"{shape}, {chunk}")


@each("case", having(Promise.SAME_BITS_IN_ANY_LAYOUT, {**EACH_OP, **IN_FP32}))
def test_the_address_does_not_matter(case, device):
    for shape in case.shapes.shifted:
        arguments = case.arguments(shape, device)
        expected = case.op(**arguments)
        for offset in range(8):
            found = case.op(**place_all(arguments, Layout(offset)))
            assert_identical(found, expected, f"{shape}, offset {offset}")


@pytest.mark.kernels_ci
@each("case", having(Promise.RESULT_BY_SAMPLE, EACH_KERNEL_AND_FORMAT))
def test_garbage_samples_do_not_reach_real_ones(case, device):
    def of_real_samples(arguments):
        real, incoming = slice(1, None, 2), case.formula and named(case.op(**arguments))
        return {**forward(case, arguments, real), **backward(case, arguments, incoming, real)}

    garbage = (torch.nan, torch.inf, torch.finfo(case.dtype).max, -torch.inf)
    for _, *sample in case.shapes.isolated:
        arguments = case.arguments((7, *sample), device)
        expected = of_real_samples(arguments)
        for name in by_sample(arguments):
            for values, value in zip(arguments[name][::2], garbage):
                values.fill_(value)
        assert_identical(of_real_samples(arguments), expected, f"samples of {sample}")
