"""Whatever the call, a patched norm returns what the original would have."""

import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from .compare import (
    Launches,
    assert_same,
    assert_same_gradients,
    check_call,
    normal,
    relative_error,
    transposed,
    twins,
)
from .specimens import WIDTH, Mlp, Modulated, Scaled, block

NORMS = {
    "elementwise": Scaled,
    "LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "RMSNorm": lambda: nn.RMSNorm(WIDTH, eps=1e-6),
}
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("input_dtype", "weight_dtype"), list(itertools.product(FLOATS, FLOATS)))
def test_every_mix_of_dtypes_after_a_cast(input_dtype, weight_dtype, device):
    stock, patched, _ = twins(Scaled())
    stock.to(device, weight_dtype), patched.to(device, weight_dtype)
    kernels_take = {input_dtype, weight_dtype} != {torch.float16, torch.bfloat16}
    x = normal(4, 9, WIDTH, device=device, dtype=input_dtype)
    check_call(stock, patched, x, launches=int(kernels_take))


@torch.no_grad()
def test_dtypes_that_change_between_runs_of_inferences(device):
    stock, patched, _ = twins(Scaled().to(device))
    narrow, wide = torch.bfloat16, torch.float32
    for input_dtype, weight_dtype in [
        (narrow, narrow),
        (narrow, wide),
        (wide, wide),
        (narrow, wide),
    ]:
        stock.to(weight_dtype), patched.to(weight_dtype)
        x = normal(4, 9, WIDTH, device=device, dtype=input_dtype)
        for _ in range(3):
            assert_same(patched(x), stock(x))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("input_dtype", [torch.bfloat16, torch.float32])
def test_autocast(kind, input_dtype, device):
    stock, patched, _ = twins(NORMS[kind]().to(device))
    x = normal(4, 9, WIDTH, device=device, dtype=input_dtype)
    with torch.autocast(device.type, torch.bfloat16):
        expected, actual = stock(x), patched(x)
        with Launches() as seen:
            patched(x)
    assert_same(actual, expected)
    assert seen.total == 1


def test_a_dtype_that_follows_autocast():
    class Widening(Scaled):
        def forward(self, x):
            return super().forward(x.float() if torch.is_autocast_enabled("cpu") else x)

    stock, patched, _ = twins(Widening().bfloat16())
    x = normal(36, WIDTH)
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            check_call(stock, patched, x, launches=1)
            assert patched(x).dtype == (torch.float32 if enabled else torch.bfloat16)


@pytest.mark.parametrize("kind", NORMS)
def test_results_are_laid_out_as_before(kind, device):
    stock, patched, _ = twins(NORMS[kind]().to(device, torch.bfloat16))
    x, wide = normal(2, 4, 9, WIDTH, device=device), normal(2, 9, 4, 3 * WIDTH, device=device)
    layouts = [
        transposed(x),
        wide[..., :WIDTH],
        wide[..., WIDTH : 2 * WIDTH].transpose(1, 2),
        x[:1].expand(3, -1, -1, -1),
        x.mT.contiguous().mT,
    ]
    for view in (x, *layouts):
        check_call(stock, patched, view, launches=1)
    # The kernels would need a copy of these.
    for view in (wide[..., ::3], x.contiguous(memory_format=torch.channels_last)):
        check_call(stock, patched, view, launches=0)


def test_gradients_through_a_transposed_input(device):
    stock, patched, _ = twins(Scaled().to(device))
    x = transposed(normal(2, 4, 9, WIDTH, device=device, dtype=torch.float32))
    assert_same_gradients(patched, stock, x)


def test_no_rows(device):
    _, patched, _ = twins(block().to(device))
    assert patched(torch.empty(2, 0, WIDTH, device=device)).shape == (2, 0, WIDTH)


class Tagged(torch.Tensor):
    pass


def test_calls_that_go_to_the_original():
    stock, patched, _ = twins(Scaled().bfloat16())
    x = normal(36, WIDTH)
    check_call(stock, patched, x, launches=1)
    check_call(stock, patched, x=x, launches=1)
    check_call(stock, patched, x[:, :1], launches=0)
    check_call(stock, patched, x.double(), launches=0)
    assert type(patched(x.as_subclass(Tagged))) is Tagged
    assert patched.to("meta")(x.to("meta")).is_meta


def test_a_float64_model_is_untouched():
    stock, patched, _ = twins(block().double())
    x = normal(36, WIDTH, dtype=torch.float64)
    assert torch.equal(patched(x), stock(x))


def test_errors_are_the_originals():
    _, patched, _ = twins(nn.LayerNorm(WIDTH, elementwise_affine=False))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        patched(torch.ones(2, WIDTH + 1))
    with pytest.raises(TypeError, match="unexpected keyword"):
        patched(torch.ones(2, WIDTH), mask=None)


def test_attributes_that_change_after_patching():
    stock, patched, _ = twins(nn.LayerNorm(WIDTH, bias=False))
    x = normal(36, WIDTH, dtype=torch.float32)
    stock.weight = patched.weight = nn.Parameter(x[0])
    check_call(stock, patched, x, launches=1)
    stock.bias = patched.bias = nn.Parameter(x[1])
    check_call(stock, patched, x, launches=1)
    stock.eps = patched.eps = 0.5
    check_call(stock, patched, x, launches=1)


def test_an_eps_that_changes_between_two_inferences():
    stock, patched, _ = twins(Scaled().bfloat16())
    x = normal(36, WIDTH)
    check_call(stock, patched, x, launches=1)
    stock.floor = patched.floor = 0.5
    check_call(stock, patched, x, launches=1)


def test_function_transforms():
    stock, patched, _ = twins(block())
    x = normal(4, 9, WIDTH, dtype=torch.float32)

    def tangent(module):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.flip(0)))).tangent

    def per_row_gradients(module):
        return torch.vmap(torch.func.grad(lambda row: module(row).sin().sum()))(x)

    for transform in (tangent, per_row_gradients):
        assert torch.equal(transform(patched), transform(stock))


def test_second_derivatives():
    def penalty_gradient(module):
        x = normal(9, WIDTH, dtype=torch.float32).requires_grad_()
        (slope,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    stock, patched, _ = twins(block())
    assert relative_error(penalty_gradient(patched), penalty_gradient(stock)) < 1e-5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["TorchScript", "FX"])
def test_tracers_record_the_stock_module(tracer):
    if tracer == "TorchScript" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    stock, patched, _ = twins(nn.Sequential(Scaled(), Mlp()))
    x = normal(9, WIDTH, dtype=torch.float32)
    traced = torch.fx.symbolic_trace(patched) if tracer == "FX" else torch.jit.trace(patched, x)
    assert torch.equal(traced(x), stock(x))


def test_the_first_call_in_inference_mode(device):
    with torch.inference_mode():
        stock, patched, _ = twins(Modulated().to(device, torch.float16))
        x, condition = normal(2, 18, WIDTH, device=device), normal(2, WIDTH, device=device)
        check_call(stock, patched, x.half(), condition.half(), launches=1)


@pytest.mark.parametrize("warm", [False, True])
@torch.no_grad()
def test_cuda_graph(warm, cuda):
    stock, patched, _ = twins(block().to(cuda))
    x = normal(36, WIDTH, device=cuda, dtype=torch.float32)
    # Whichever runs here loads cuBLAS and the kernels, which a capture could not.
    (patched if warm else twins(block().to(cuda))[1])(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = patched(x)
    x.mul_(-2)
    graph.replay()
    assert relative_error(y, stock(x)) < 1e-5
    with Launches() as seen:
        patched(x)
    assert seen.total == 4
