"""No tracer or transform loses a gradient: each gives the eager one, or raises."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import normkern as nk

from .backward import gradients, incoming_for, with_leaves
from .cases import (
    ADD_RMSNORM,
    BF16,
    DIFFERENTIABLE,
    FP32,
    LAYERNORM,
    VARIANTS,
    each,
    map_tensors,
    randn,
    tensors_of,
)
from .compare import assert_identical, named

SHAPE = (2, 3, 64)


class Block(torch.nn.Module):
    """An op beside a skip connection, through which a lost term still leaves some gradient."""

    def __init__(self, op, arguments):
        super().__init__()
        self.op, self.names = op, list(tensors_of(arguments))
        self.options = {k: v for k, v in arguments.items() if k not in self.names}

    def forward(self, *tensors):
        result = self.op(**dict(zip(self.names, tensors)), **self.options)
        total = result[0] + result[1] if "residual" in self.names else result
        return tensors[0][..., : SHAPE[-1]] + total


def by_name(function):
    return lambda **tensors: function(*tensors.values())


def exported(block, tensors, **options):
    return torch.export.export(block, tensors, **options).module()


def decomposed(block, tensors):
    return torch.export.export(block, tensors).run_decompositions().module()


def symbolic(block, tensors):
    def forward(a, b, c, d, e):
        return block.forward(*(a, b, c, d, e)[: len(tensors)])

    traced = torch.fx.symbolic_trace(forward)
    return lambda *given: traced(*given, *[None] * (5 - len(given)))


TRACERS = {
    "export": exported,
    "strict-export": lambda block, tensors: exported(block, tensors, strict=True),
    "decomposed-export": decomposed,
    "make_fx": lambda block, tensors: make_fx(block)(*tensors),
    "jit.trace": lambda block, tensors: torch.jit.trace(block, tensors, check_trace=False),
    "symbolic_trace": symbolic,
}


def assert_trace_has_eager_gradients(trace, op, arguments):
    block, tensors = Block(op, arguments), tensors_of(arguments)
    traced = trace(block, tuple(tensors.values()))
    # Other values, so that a result which the trace froze into a constant shows.
    tensors = map_tensors(lambda tensor: tensor.detach().flip(-1), tensors)
    incoming = incoming_for(block(*tensors.values()))
    expected = gradients(by_name(block), tensors, incoming)
    assert expected.keys() == tensors.keys()
    assert_identical(gradients(by_name(traced), tensors, incoming), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@each("case", DIFFERENTIABLE)
@each("trace", TRACERS)
def test_a_trace_made_without_gradients_has_them_later(trace, case, device):
    assert_trace_has_eager_gradients(trace, case.op, case.arguments(SHAPE, device))


@each("case", DIFFERENTIABLE)
def test_an_export_made_with_gradients_keeps_them(case, device):
    assert_trace_has_eager_gradients(exported, case.op, with_leaves(case.arguments(SHAPE, device)))


def writing(op):
    """`op` in the form that overwrites the caller's tensors, which here are copies."""

    def write(**arguments):
        result, copies = op(**arguments), map_tensors(torch.clone, arguments)
        if isinstance(result, tuple):
            op(**copies, inplace=True)
            return copies["input"], copies["residual"]
        out = torch.zeros_like(result)
        op(**copies, out=out)
        return out

    return write


WRITING = {name: case for name, case in DIFFERENTIABLE.items() if name != "gated_rmsnorm"}


@each("case", WRITING)
@each("trace", {name: TRACERS[name] for name in ("export", "make_fx")})
def test_a_traced_write_has_the_eager_gradients(trace, case, device):
    assert_trace_has_eager_gradients(trace, writing(case.op), case.arguments(SHAPE, device))


@each("case", {"layernorm": LAYERNORM, "add_rmsnorm": ADD_RMSNORM})
def test_a_functionalised_write_has_the_eager_gradients_or_raises(case, device):
    try:
        assert_trace_has_eager_gradients(
            decomposed, writing(case.op), case.arguments(SHAPE, device)
        )
    except RuntimeError as error:
        assert "autograd" in str(error).lower()


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


# On the CPU the write is a `copy_`, which marks it anyway. Meta tensors are like the GPU's in this.
@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_backward_notices_that_an_exported_program_overwrote_its_tensor(where):
    x = torch.ones(3, 64, device=where)
    program = exported(Function(lambda x: nk.inplace_rms_norm(x, None, 1e-6)), (x,))
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    program(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_exported_producer_does_not_overwrite_what_needs_a_gradient(device):
    def produce(x, residual):
        return nk.rmsnorm_quant(x, None, nk.FP8(), residual=residual, inplace=True).data

    x, residual = (randn(SHAPE, BF16, device) for _ in range(2))
    program = exported(Function(produce), (x, residual))
    tracked = residual.clone().requires_grad_().clone()
    with pytest.raises(ValueError, match="residual requires a gradient"):
        program(x, tracked)
    assert_identical(tracked, residual)


def through_vmap(function, x):
    leaf = x.detach().requires_grad_()
    torch.vmap(function)(leaf[None]).sum().backward()
    return leaf.grad


def through_functionalize(function, x):
    leaf = x.detach().requires_grad_()
    torch.func.functionalize(function)(leaf).sum().backward()
    return leaf.grad


def through_dual_tensors(function, x):
    def along(direction):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, direction.view_as(x))
            return torch.autograd.forward_ad.unpack_dual(function(dual).sum()).tangent

    return torch.stack([along(row) for row in torch.eye(x.numel(), device=x.device)]).view_as(x)


TRANSFORMS = {
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jacrev": lambda function, x: torch.func.jacrev(lambda x: function(x).sum())(x),
    "jacfwd": lambda function, x: torch.func.jacfwd(lambda x: function(x).sum())(x),
    "grad-of-vmap": lambda function, x: torch.func.grad(
        lambda x: torch.vmap(function)(x[None]).sum()
    )(x),
    "vmap": through_vmap,
    "functionalize": through_functionalize,
    "dual-tensors": through_dual_tensors,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each("case", DIFFERENTIABLE)
@each("transform", TRANSFORMS)
@pytest.mark.parametrize("writes", [False, True], ids=["returning", "writing"])
def test_a_transform_gives_the_eager_gradient_or_raises(transform, case, writes, device):
    arguments = case.but(FP32).arguments(SHAPE, device)
    op = writing(case.op) if writes and case in WRITING.values() else case.op
    block, (x, *others) = Block(op, arguments), tensors_of(arguments).values()

    def function(input):
        return block(input, *others)

    leaf = x.detach().requires_grad_()
    function(leaf).sum().backward()
    try:
        found = transform(function, x)
    except RuntimeError as error:
        assert "normkern" in str(error)
    else:
        torch.testing.assert_close(found, leaf.grad)


def with_is_grads_batched(outputs, inputs, batch):
    return torch.autograd.grad(outputs, inputs, batch, retain_graph=True, is_grads_batched=True)


def with_vmap(outputs, inputs, batch):
    return torch.vmap(lambda *rows: torch.autograd.grad(outputs, inputs, rows, True))(*batch)


@each("case", VARIANTS)
@pytest.mark.parametrize("batched", [with_is_grads_batched, with_vmap])
def test_a_batch_of_gradients_equals_one_at_a_time(batched, case, device):
    leaves = with_leaves(case.arguments(SHAPE, device))
    inputs, outputs = list(tensors_of(leaves).values()), list(named(case.op(**leaves)).values())
    batch = [randn((4, *output.shape), output.dtype, device) for output in outputs]
    singly = [torch.autograd.grad(outputs, inputs, rows, True) for rows in zip(*batch)]
    coarsest = max(torch.finfo(tensor.dtype).eps for tensor in (*inputs, *outputs))
    for name, found, rows in zip(tensors_of(leaves), batched(outputs, inputs, batch), zip(*singly)):
        # On the GPU one side is the kernel and the other the formulas, which sum in another order.
        expected = torch.stack(rows)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        error = (found.double() - expected.double()).norm() / expected.double().norm()
        assert error <= max(coarsest, 1e-5), name


def test_a_vectorised_jacobian_is_pytorchs(device):
    x, weight = randn((2, 16), FP32, device), randn((16,), FP32, device)
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(
        jacobian(lambda x, w: nk.rmsnorm(x, w), (x, weight), vectorize=True),
        jacobian(lambda x, w: torch.nn.functional.rms_norm(x, (16,), w, 1e-6), (x, weight)),
    )
