"""Inductor trains through a norm, and a tensor subclass sees its operators."""

import pytest
import torch

import normkern as nk
from ops.support.backward import gradients, incoming_for
from ops.support.compare import assert_identical
from ops.support.tracing import compile_whole

from .cases import ADD_RMSNORM


def test_inductor_trains(device):
    def block(input, residual, weight):
        normed, summed = nk.add_rmsnorm(input, residual, weight)
        return nk.silu_and_mul(normed), summed

    arguments = ADD_RMSNORM.arguments((2, 5, 256), device)
    incoming = incoming_for(block(**arguments))
    assert_identical(
        gradients(compile_whole(block, "inductor", dynamic=True), arguments, incoming),
        gradients(block, arguments, incoming),
    )


@pytest.mark.parametrize(
    ("call", "operator"),
    [
        (lambda x, weight: nk.rmsnorm(x, weight), "rmsnorm"),
        (lambda x, weight: nk.add_rmsnorm(x, x, weight), "add_rmsnorm"),
        (lambda x, weight: nk.add_rmsnorm(x, x.clone(), weight, inplace=True), "rmsnorm_out"),
    ],
    ids=["rmsnorm", "add_rmsnorm", "in place"],
)
def test_a_subclass_of_the_weight_sees_the_operator(call, operator, device):
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    call(torch.ones(2, 8, device=device), torch.ones(8, device=device).as_subclass(Watching))
    assert f"{operator}.default" in seen
