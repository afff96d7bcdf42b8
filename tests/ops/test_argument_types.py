"""An argument of the wrong type is a ValueError that names it and says what it takes."""

import dataclasses
import inspect

import pytest
import torch

import normkern as nk

from .backward import with_leaves
from .cases import BF16, OPS, PRODUCERS, each, randn, tensors_of
from .compare import assert_identical, named
from .placement import dirty_quantized

pytestmark = [
    pytest.mark.kernels_ci,
    pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]

SHAPE = (3, 128)


def parameters_annotated(op, *annotations):
    parameters = inspect.signature(op).parameters.values()
    return [parameter.name for parameter in parameters if parameter.annotation in annotations]


def forms_of(case, device):
    """The arguments for each route that a call can take: returning or writing, and in autograd."""
    arguments = case.arguments(SHAPE, device)
    parameters = inspect.signature(case.op).parameters
    forms = [arguments]
    if "out" in parameters:
        forms.append({**arguments, "out": case.op(**arguments)})
    if "inplace" in parameters and "residual" in arguments:
        forms.append({**arguments, "inplace": True})
    trainable = [name for name in ("weight", "up") if name in arguments] or ["input"]
    return [*forms, *(with_leaves(form, trainable) for form in forms)]


def assert_refused(op, arguments, name, value, takes):
    __tracebackhide__ = True
    watched = {f"out.{k}": t for k, t in named(arguments.get("out", {})).items()}
    watched.update(tensors_of(arguments))
    originals = {key: tensor.detach().clone() for key, tensor in watched.items()}
    with pytest.raises(ValueError, match=rf"^{name} must be {takes}"):
        op(**{**arguments, name: value})
    assert_identical(watched, originals, f"after refusing {name}")


def tensor_parameters(op):
    names = parameters_annotated(op, "Tensor", "Tensor | None")
    return [*names, "out"] if op is nk.rmsnorm else names


@each("case", OPS)
def test_something_else_in_place_of_a_tensor(case, device):
    for arguments in forms_of(case, device):
        for name in tensor_parameters(case.op):
            for value in (0.2, (128,), "text"):
                assert_refused(case.op, arguments, name, value, "a tensor")
        for name in parameters_annotated(case.op, "Tensor"):
            assert_refused(case.op, arguments, name, None, "a tensor, not NoneType")


@each("case", {name: case for name, case in OPS.items() if "norm" in name})
def test_something_else_in_place_of_a_number(case, device):
    for arguments in forms_of(case, device):
        for name in ("eps", "weight_offset"):
            for value in (None, "1e-6", (1e-6,)):
                assert_refused(case.op, arguments, name, value, "a number")


def not_dense(tensor):
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    return [tensor.detach().to_sparse(), rows.to_sparse_csr(), torch.nested.nested_tensor([*rows])]


@each("case", OPS)
def test_a_tensor_that_is_not_dense(case, device):
    for arguments in forms_of(case, device):
        for name, tensor in tensors_of(arguments).items():
            for value in not_dense(tensor):
                assert_refused(case.op, arguments, name, value, "a dense tensor")


@each("case", PRODUCERS)
def test_a_producers_buffer_of_the_wrong_type(case, device):
    arguments = case.but(format=nk.FP8()).arguments(SHAPE, device)
    out, _ = dirty_quantized(case.op(**arguments))
    for value, takes in [
        (0.5, "a tensor"),
        (torch.ones(3, 1, device=device).to_sparse(), "a dense"),
    ]:
        with pytest.raises(ValueError, match=rf"out\.scale must be {takes}"):
            case.op(**arguments, out=dataclasses.replace(out, scale=value))


@pytest.mark.parametrize("make", [nk.FP8, nk.NVFP4])
def test_a_given_scale_of_the_wrong_type(make, device):
    for scale in ([0.5], "0.5", torch.ones(1, device=device).to_sparse()):
        with pytest.raises(ValueError, match=r"^scale must be a"):
            make(scale=scale)


def test_a_divisor_of_the_wrong_type():
    with pytest.raises(ValueError, match="divisor must be a number"):
        nk.NVFP4(divisor=None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: nk.layernorm(x, w, 1e-5), "bias must be a tensor or None, not float"),
        (lambda x, w: nk.layernorm(x, (128,), w, w), "weight must be a tensor or None, not tuple"),
        (lambda x, w: nk.rmsnorm(x, (128,), w, 1e-6), "weight must be a tensor or None, not tuple"),
        (lambda x, w: nk.rmsnorm(x, 1e-6), "weight must be a tensor or None, not float"),
        (lambda x, w: nk.rmsnorm(x, w, None), "eps must be a number, not NoneType"),
        (lambda x, w: nk.rmsnorm(x, x, w, "1"), "eps must be a number, not str"),
        (lambda x, w: nk.rmsnorm(x, None, w, 1e-6), "input must be a tensor"),
        (lambda x, w: nk.inplace_rms_norm(None, w, 1e-6), "X must be a tensor, not NoneType"),
        (lambda x, w: nk.inplace_rms_norm(x, 1.0, 1e-6), "W must be a tensor or None, not float"),
        (lambda x, w: nk.inplace_rms_norm(x, w, None), "eps must be a number, not NoneType"),
        (lambda x, w: nk.rmsnorm_quant(x, w, 1e-6), r"format must be FP8\(\)"),
        (lambda x, w: nk.silu_and_mul_quant(None, x, w), "out must be a tensor, not NoneType"),
    ],
)
def test_positional_arguments_in_another_librarys_order(call, message, device):
    with pytest.raises(ValueError, match=message):
        call(randn(SHAPE, BF16, device), randn(SHAPE[1:], BF16, device))


@each("case", {name: case for name, case in OPS.items() if "norm" in name})
def test_an_integer_serves_as_a_number(case, device):
    arguments = case.arguments(SHAPE, device)
    expected = case.op(**arguments, eps=0.0, weight_offset=1.0)
    assert_identical(case.op(**arguments, eps=0, weight_offset=1), expected)


@pytest.mark.parametrize("eps", [0, 1])
@pytest.mark.parametrize("weighted", [False, True], ids=["bare", "weighted"])
def test_output_first_with_an_integer_eps(eps, weighted, device):
    x, out = randn(SHAPE, BF16, device), torch.zeros(SHAPE, dtype=BF16, device=device)
    weight = randn(SHAPE[1:], BF16, device) if weighted else None
    assert nk.rmsnorm(out, x, weight, eps) is out
    assert_identical(out, nk.rmsnorm(x, weight, float(eps)))
