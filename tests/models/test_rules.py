"""Each rule launches its kernel, and gives the stock result however autograd is used."""

import copy
from functools import partial

import pytest
import torch
from torch.utils import checkpoint

from . import expressions
from .compare import (
    Launches,
    assert_same,
    assert_same_gradients,
    gradients,
    normal,
    relative_error,
    transposed,
    twins,
)
from .specimens import WIDTH, PreNorm, Scaled
from .tiny import language

each_rule = pytest.mark.parametrize("case", expressions.CASES, ids=lambda case: case.cls.__name__)


def assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        assert ours is None or relative_error(ours, theirs) < 1e-5


def weighted_sum(y):
    return (y * normal(*y.shape, device=y.device, dtype=y.dtype, seed=7)).sum()


@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@torch.no_grad()
def test_inference(case, dtype, device):
    stock, patched, _ = twins(case.cls().to(device, dtype))
    inputs = case.inputs(device, dtype)
    with Launches() as seen:
        assert_same(patched(*inputs), stock(*inputs))
    assert seen.counts == case.in_inference


@each_rule
def test_gradients(case, device):
    stock, patched, _ = twins(case.cls().to(device))
    with Launches() as seen:
        patched(*(x.requires_grad_() for x in case.inputs(device)))
    assert seen.counts == (case.in_training or case.in_inference)
    assert_same_gradients(patched, stock, *case.inputs(device))


@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast(case, dtype, device):
    """Weights and the first input are fp32 or not, and the others come from a matrix product."""
    stock, patched, _ = twins(case.cls().to(device, dtype))
    first, *others = case.inputs(device, torch.bfloat16)
    inputs = [first.to(dtype), *others]
    exact = gradients(copy.deepcopy(stock).float(), *(x.float() for x in inputs))
    with torch.autocast(device.type, torch.bfloat16):
        with Launches() as seen:
            assert_same(patched(*inputs), stock(*inputs))
        found = [gradients(model, *inputs) for model in (patched, stock)]
    # The gate's kernel takes two tensors of one dtype.
    assert seen.total or (case.cls, dtype) == (expressions.Gate, torch.float32)
    for ours, theirs, truth in zip(*found, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, truth) < 2 * relative_error(theirs, truth) + 1e-5


def save_all_but_matmuls(context, operator, *args, **kwargs):
    is_matmul = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    policy = checkpoint.CheckpointPolicy
    return policy.PREFER_RECOMPUTE if is_matmul else policy.MUST_SAVE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(
            checkpoint.create_selective_checkpoint_contexts, save_all_but_matmuls
        ),
    },
}


def all_gradients(model, call, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    weighted_sum(call(*inputs)).backward()
    return [x.grad for x in (*inputs, *model.parameters())]


@each_rule
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing(case, kind, device):
    stock, patched, _ = twins(case.cls().to(device))
    checkpointed = partial(checkpoint.checkpoint, patched, **CHECKPOINTS[kind])
    inputs = case.inputs(device)
    expected = all_gradients(stock, stock, inputs)
    assert_all_close(all_gradients(patched, checkpointed, inputs), expected)
    with Launches() as seen:
        checkpointed(*(x.requires_grad_() for x in inputs))
    assert seen.total


@pytest.mark.parametrize("cls", [Scaled, PreNorm])
def test_selective_checkpointing_of_a_transposed_input(cls, device):
    stock, patched, _ = twins(cls().to(device))
    checkpointed = partial(checkpoint.checkpoint, patched, **CHECKPOINTS["selective"])
    inputs = [transposed(normal(2, 4, 9, WIDTH, device=device, dtype=torch.float32))]
    expected = all_gradients(stock, stock, inputs)
    assert_all_close(all_gradients(patched, checkpointed, inputs), expected)


@each_rule
def test_second_derivatives(case, device):
    def penalty_gradients(model):
        inputs = [x.requires_grad_() for x in case.inputs(device)]
        slopes = torch.autograd.grad(model(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)

    stock, patched, _ = twins(case.cls().to(device))
    assert_all_close(penalty_gradients(patched), penalty_gradients(stock))


@each_rule
def test_a_batch_of_gradients(case, device):
    """This is how `jacobian(vectorize=True)` works."""

    def batched(model):
        inputs = [x.requires_grad_() for x in case.inputs(device)]
        y = model(*inputs)
        grads = normal(3, *y.shape, device=device, dtype=y.dtype)
        return torch.autograd.grad(y, inputs, grads, is_grads_batched=True)

    stock, patched, _ = twins(case.cls().to(device))
    assert_all_close(batched(patched), batched(stock))


@each_rule
def test_the_result_may_be_changed_in_place(case, device):
    stock, patched, _ = twins(case.cls().to(device))
    actual, expected = (
        all_gradients(model, lambda *xs, model=model: model(*xs).mul_(2), case.inputs(device))
        for model in (patched, stock)
    )
    assert_all_close(actual, expected)


@each_rule
def test_an_input_that_autograd_did_not_need_may_be_overwritten(case, device):
    def overwriting(model, index):
        leaves = [x.requires_grad_() for x in case.inputs(device)]
        inputs = [x.clone() for x in leaves]
        loss = weighted_sum(model(*inputs))
        inputs[index].zero_()
        return torch.autograd.grad(loss, leaves)

    stock, patched, _ = twins(case.cls().to(device))
    for index in range(len(case.shapes)):
        try:
            expected = overwriting(stock, index)
        except RuntimeError:
            continue
        assert_all_close(overwriting(patched, index), expected)


def test_dropout_that_is_on_draws_the_same_mask(device):
    stock, patched, _ = twins(expressions.Dropped().to(device).train())
    inputs = [normal(*expressions.ROWS, device=device, seed=seed).float() for seed in (0, 1)]
    results = []
    for model in (patched, stock):
        torch.manual_seed(1)
        results.append([model(*inputs), *gradients(model, *inputs)])
    assert_all_close(*results)


@pytest.mark.parametrize(
    ("name", "operator", "count"),
    [
        ("GraniteForCausalLM", "add_rmsnorm", 1),
        ("Phi3ForCausalLM", "add_rmsnorm", 1),
        ("BertForMaskedLM", "add_layernorm", 2),
    ],
)
def test_each_layer_of_a_real_model_adds_in_its_norms_launch(name, operator, count, device):
    tiny = language.build(name)
    stock, patched, _ = twins(tiny.model.to(device))
    with Launches() as seen:
        actual = tiny.run(patched)
    assert seen.counts[operator] >= count * patched.config.num_hidden_layers
    assert_all_close(actual, tiny.run(stock))
