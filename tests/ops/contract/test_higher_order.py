"""Second derivatives and batches of gradients, for which the backward pass runs its formulas."""

import torch

from ops.reference.formulas import in_fp64
from ops.registry import EACH_KERNEL, EACH_OPTION, differentiable, having, in_fp32
from ops.support.backward import (
    assert_accurate_penalty,
    gradients,
    incoming_for,
    with_incoming,
    with_leaves,
)
from ops.support.case import Promise
from ops.support.compare import assert_accurate, assert_near, named
from ops.support.marks import each
from ops.support.tensors import FP32, floats_of, randn

IN_FP32 = in_fp32(differentiable(EACH_KERNEL))


def second_derivatives(function, arguments, incoming, direction):
    """The gradients of the gradients along `direction`, also with respect to `incoming`."""
    names = list(floats_of(arguments))

    def first_derivatives(**tensors):
        result = named(function(**{name: tensors[name] for name in arguments}))
        found = torch.autograd.grad(
            [result[name] for name in incoming],
            [tensors[name] for name in names],
            [tensors[name] for name in incoming],
            create_graph=True,
        )
        return dict(zip(names, found))

    return gradients(first_derivatives, {**arguments, **incoming}, direction)


@each("case", having(Promise.ACCURATE_AS_EAGER, differentiable(EACH_OPTION)))
def test_second_derivatives_are_as_accurate_as_eager(case, device):
    arguments, incoming = with_incoming(case, case.shapes.small, device)
    problem = arguments, incoming, incoming_for(floats_of(arguments))
    assert_accurate(
        second_derivatives(case.op, *problem),
        second_derivatives(case.formula, *problem),
        second_derivatives(case.formula, *map(in_fp64, problem)),
    )


@each("case", IN_FP32)
def test_the_gradients_of_a_penalty_on_gradients(case, device):
    assert_accurate_penalty(case, case.arguments(case.shapes.routes[0], device))


def with_is_grads_batched(outputs, inputs, batch):
    return torch.autograd.grad(outputs, inputs, batch, retain_graph=True, is_grads_batched=True)


def with_vmap(outputs, inputs, batch):
    return torch.vmap(lambda *rows: torch.autograd.grad(outputs, inputs, rows, True))(*batch)


@each("case", differentiable(EACH_OPTION))
def test_a_batch_of_gradients_equals_one_at_a_time(case, device):
    leaves = with_leaves(case.arguments(case.shapes.routes[0], device))
    inputs, outputs = list(floats_of(leaves).values()), list(named(case.op(**leaves)).values())
    batch = [randn((4, *output.shape), output.dtype, device) for output in outputs]
    singly = [torch.autograd.grad(outputs, inputs, rows, True) for rows in zip(*batch)]
    coarsest = max(torch.finfo(tensor.dtype).eps for tensor in (*inputs, *outputs))
    for batched in (with_is_grads_batched, with_vmap):
        together = batched(outputs, inputs, batch)
        for name, found, rows in zip(floats_of(leaves), together, zip(*singly)):
            # On the GPU one side is the kernel and the other the formulas, which sum in another
            # order.
            expected, where = torch.stack(rows), f"{name}, {batched.__name__}"
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
            error = (found.double() - expected.double()).norm() / expected.double().norm()
            assert error <= max(coarsest, 1e-5), where


@each("case", IN_FP32)
def test_a_batch_of_gradients_is_accurate(case, device):
    shape = case.shapes.routes[0]
    arguments, batch = case.arguments(shape, device), randn((4, *shape), FP32, device)
    for names in case.subsets(arguments):
        singly = [
            gradients(case.formula, in_fp64(arguments), {"out": g}, names) for g in batch.double()
        ]
        exact = {name: torch.stack([one[name] for one in singly]) for name in names}
        leaves = with_leaves(arguments, names)
        outputs, inputs = [named(case.op(**leaves))["out"]], [leaves[name] for name in names]
        for batched in (with_is_grads_batched, with_vmap):
            assert_near(dict(zip(names, batched(outputs, inputs, [batch]))), exact)
