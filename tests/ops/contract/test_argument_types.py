"""An argument of the wrong type is a ValueError that names it and says what it takes."""

import inspect

import pytest
import torch

import normkern as nk
from ops.registry import EACH_OP, taking
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.refusals import assert_raises_untouched
from ops.support.tensors import tensors_of

pytestmark = [
    pytest.mark.kernels_ci,
    pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


def parameters_annotated(op, *annotations):
    parameters = inspect.signature(op).parameters.values()
    return [parameter.name for parameter in parameters if parameter.annotation in annotations]


def forms_of(case, device):
    """The arguments for each route that a call can take: returning, or writing."""
    arguments = case.arguments(case.shapes.routes[0], device)
    parameters = inspect.signature(case.op).parameters
    forms = [arguments]
    if "out" in parameters:
        forms.append({**arguments, "out": case.op(**arguments)})
    if "inplace" in parameters and "residual" in arguments:
        forms.append({**arguments, "inplace": True})
    return forms


def assert_says_what_it_takes(op, arguments, name, value, takes):
    __tracebackhide__ = True
    spoilt = {**arguments, name: value}
    assert_raises_untouched(op, spoilt, rf"^{name} must be {takes}", repr(value), frozen=[name])


def tensor_parameters(op):
    names = parameters_annotated(op, "Tensor", "Tensor | None")
    return [*names, "out"] if op is nk.rmsnorm else names


@each("case", EACH_OP)
def test_something_else_in_place_of_a_tensor(case, device):
    for arguments in forms_of(case, device):
        for name in tensor_parameters(case.op):
            for value in (0.2, (128,), "text"):
                assert_says_what_it_takes(case.op, arguments, name, value, "a tensor")
        for name in parameters_annotated(case.op, "Tensor"):
            assert_says_what_it_takes(case.op, arguments, name, None, "a tensor, not NoneType")


@each("case", taking("eps", EACH_OP))
def test_something_else_in_place_of_a_number(case, device):
    for arguments in forms_of(case, device):
        for name in filter(case.takes, ("eps", "weight_offset")):
            for value in (None, "1e-6", (1e-6,)):
                assert_says_what_it_takes(case.op, arguments, name, value, "a number")


def not_dense(tensor):
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    return [tensor.detach().to_sparse(), rows.to_sparse_csr(), torch.nested.nested_tensor([*rows])]


@each("case", EACH_OP)
def test_a_tensor_that_is_not_dense(case, device):
    for arguments in forms_of(case, device):
        for name, tensor in tensors_of(arguments).items():
            for value in not_dense(tensor):
                assert_says_what_it_takes(case.op, arguments, name, value, "a dense tensor")


@each("case", taking("eps", EACH_OP))
def test_an_integer_serves_as_a_number(case, device):
    arguments = case.arguments(case.shapes.routes[0], device)
    integers = {name: n for name, n in [("eps", 0), ("weight_offset", 1)] if case.takes(name)}
    expected = case.op(**{**arguments, **{name: float(n) for name, n in integers.items()}})
    assert_identical(case.op(**{**arguments, **integers}), expected)
