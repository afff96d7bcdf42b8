"""Rows that are too wide to keep: a few of them are cut into parts, which take several launches."""

import functools

import pytest
import torch

from ops.families.quantize.cases import LAYERNORM_QUANT, RMSNORM_QUANT
from ops.support.backward import expected_gradients, gradients, incoming_for
from ops.support.compare import assert_accurate, assert_follows, assert_identical
from ops.support.formats import FORMATS
from ops.support.marks import each
from ops.support.probes import allocated_bytes, count_launches
from ops.support.tensors import FP32, map_tensors

from .cases import ADD_LAYERNORM, LAYERNORM, RMSNORM

WIDTH = 2**20 + 128
NORMS = {"rmsnorm": RMSNORM, "layernorm": LAYERNORM}
# With these five rows, one multiprocessor has enough to do without cutting any.
MEANS = (0.0, 300.0, 0.0, -40.0, 0.1)
UNCUT = "plan without clusters"


@pytest.fixture
def device(cuda):
    """The CPU path has no plan."""
    return cuda


def with_mixed_means(case, width, device):
    """A LayerNorm measures only some of these rows twice, so they end in different launches."""
    arguments = case.arguments((len(MEANS), width), device)
    arguments["input"] += torch.tensor(MEANS, device=device).unsqueeze(1)
    return arguments


@each("case", {**NORMS, "fp32": LAYERNORM.but(FP32), "added": ADD_LAYERNORM})
@pytest.mark.parametrize("width", [WIDTH, WIDTH + 1])
def test_cut_rows_get_the_bits_of_whole_ones(case, width, cuda, use_plan):
    arguments = with_mixed_means(case, width, cuda)
    result = case.op(**arguments)
    incoming, names = incoming_for(result), case.row_operands()
    found = gradients(case.op, arguments, incoming)
    assert_follows(case.formula, arguments, result)
    assert_accurate(found, *expected_gradients(case.formula, arguments, incoming))
    use_plan(UNCUT)
    assert_identical(result, case.op(**arguments))
    assert_identical({n: found[n] for n in names}, gradients(case.op, arguments, incoming, names))


@each("case", {"rmsnorm_quant": RMSNORM_QUANT, "layernorm_quant": LAYERNORM_QUANT})
@each("format", FORMATS)
def test_cut_rows_get_the_codes_of_whole_ones(case, format, cuda, use_plan):
    arguments = with_mixed_means(case.but(format=format), WIDTH, cuda)
    result = case.op(**arguments)
    use_plan(UNCUT)
    assert_identical(result, case.op(**arguments))


def test_a_residual_is_added_once_in_place(cuda):
    arguments = with_mixed_means(ADD_LAYERNORM, WIDTH, cuda)
    expected = ADD_LAYERNORM.op(**arguments)
    copies = map_tensors(torch.clone, arguments)
    assert_identical(ADD_LAYERNORM.op(**copies, inplace=True), expected)


def test_only_a_few_rows_take_a_launch_for_each_reduction(cuda):
    for rows, launches in [(2, 2), (1024, 1)]:
        arguments = RMSNORM.arguments((rows, 262_272), cuda)
        assert count_launches(functools.partial(RMSNORM.op, **arguments)) == launches


@each("case", NORMS)
def test_the_backward_pass_borrows_one_row_of_sums_for_each_parameter(case, cuda):
    arguments = case.arguments((6, 2**23), cuda)
    incoming = incoming_for(case.op(**arguments))
    x, *parameters = arguments.values()
    results = 2 * x.nbytes + sum(parameter.nbytes for parameter in parameters)
    sums = len(parameters) * x.shape[-1] * FP32.itemsize
    taken = allocated_bytes(lambda: gradients(case.op, arguments, incoming))
    assert taken - results <= sums + 2**22  # The allocator rounds large blocks up.
