"""Row counts beyond a grid's y and z, and offsets beyond 32 bits."""

import functools
import math

import pytest
import torch

import normkern as nk

from . import bounds, formulas
from .backward import gradients, incoming_for
from .cases import (
    ACT_AND_MUL_QUANT,
    BF16,
    DIFFERENTIABLE,
    FORMATS,
    OPS,
    RMSNORM,
    ROWS,
    each,
    map_tensors,
)
from .compare import assert_follows, assert_identical, bits, named
from .probes import allocated_bytes
from .repeating import PERIOD, RepeatingRows, assert_repeats
from .verdict import Verdict

GIB = 2**30
# A packed gate and up halve the result. With a separate `up` it too passes the boundaries.
LARGE_CASES = [
    *OPS.values(),
    ACT_AND_MUL_QUANT.but(input=ROWS, up=ROWS, format=FORMATS["fp8-static"]),
]
# The inputs share one, and a backward pass adds three. The fifth is for the allocator's gaps.
TENSORS_AT_ONCE = 5


def huge(test):
    return pytest.mark.huge(pytest.mark.xdist_group("huge")(test))


@pytest.fixture
def reserve(cuda):
    """`reserve(bytes)` skips the test if the GPU lacks them. They go back to the GPU afterwards."""

    def check(needed):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < needed + 2 * GIB:
            pytest.skip(f"needs {needed / GIB:.0f} GiB of free GPU memory")

    yield check
    torch.cuda.empty_cache()


def run(case, arguments, incoming):
    """The result, or the gradients of the rows if there are incoming ones."""
    if incoming is None:
        return named(case.op(**arguments))
    return gradients(case.op, arguments, incoming, case.row_operands())


def assert_same_as_alone(case, arguments, incoming, windows, where):
    """Each window of rows has the bits that it gets as a small tensor of its own."""
    __tracebackhide__ = True
    whole = run(case, arguments, incoming)
    for window in windows:
        rows = map_tensors(torch.clone, case.on_rows(arguments, window))
        part = run(case, rows, incoming and {n: t[window].clone() for n, t in incoming.items()})
        assert_identical(
            {name: bits(tensor)[window] for name, tensor in whole.items()},
            {name: bits(tensor) for name, tensor in part.items()},
            f"{where}, rows {window}",
        )


@each("case", OPS)
@pytest.mark.parametrize("shape", [(65_536, 1, 128), (1, 262_141, 128)], ids=str)
def test_more_rows_than_a_grid_has_in_y_or_z(case, shape, cuda):
    dim = shape.index(max(shape))
    windows = [(*[slice(None)] * dim, slice(at, at + 9)) for at in (0, 65_530, max(shape) - 9)]
    dense = case.arguments(shape, cuda)
    strided = dict(dense)
    for name in case.row_operands():
        strided[name] = dense[name].repeat(1, 1, 2).chunk(2, -1)[1]
    for where, arguments in {"dense": dense, "strided": strided}.items():
        assert_same_as_alone(case, arguments, None, windows, where)
        if case.formula is not None:
            incoming = named(case.op(**arguments))
            assert_same_as_alone(case, arguments, incoming, windows, f"{where}, backward")


def check_repeating_rows(case, pool):
    """Every row of every result, and of its gradients, has the bits of its short original."""
    whole, period = pool.arguments(case)
    name, results = case.op.__name__, named(case.op(**period))
    assert_repeats(named(case.op(**whole)), results, name)
    if case.formula is None:
        return
    rows = case.row_operands()
    incoming = {key: pool.rows(len(whole["input"]), shift=3 + i) for i, key in enumerate(results)}
    short = {key: tensor[:PERIOD].clone() for key, tensor in incoming.items()}
    expected = gradients(case.op, period, short, rows)
    assert_repeats(gradients(case.op, whole, incoming, rows), expected, f"{name}, backward")


def check_parameter_gradients(case, pool):
    """Only a few rows have a gradient, or the loss of some would vanish in the sum of a million."""
    whole, _ = pool.arguments(case)
    names = [name for name in ("weight", "bias") if name in whole]
    input = whole["input"]
    count, width = input.shape
    boundaries = [at // width for at in range(0, (count - 4) * width, 2**30)]
    windows = [slice(max(row - 2, 0), row + 2) for row in (*boundaries, count)]

    def chosen(tensor):
        return torch.cat([tensor[window] for window in windows])

    grad = input.new_zeros(input.shape)
    for window in windows:
        grad[window].normal_()
    few = {**whole, **{name: chosen(whole[name]) for name in case.row_operands()}}
    intervals = bounds.model(case.op, few, named(case.op(**few))).gradients({"out": chosen(grad)})
    verdict = Verdict()
    verdict.within(gradients(case.op, whole, {"out": grad}, names), intervals, case.op.__name__)
    verdict.assert_passed()


def check_every_op(rows, width, device, make_room):
    pool = None
    for case in sorted(LARGE_CASES, key=lambda case: (case.widths([width])[0], str(case.dtype))):
        (own_width,) = case.widths([width])
        if pool is None or (pool.width, pool.dtype) != (own_width, case.dtype):
            pool = None  # Its memory must be free before more is asked for.
            make_room(TENSORS_AT_ONCE * rows * own_width * case.dtype.itemsize)
            pool = RepeatingRows(rows, own_width, case.dtype, device)
        check_repeating_rows(case, pool)
        if case.formula is not None and "weight" in case.keywords:
            check_parameter_gradients(case, pool)


def test_rows_that_repeat_give_results_that_repeat(device):
    check_every_op(70, 264, device, make_room=lambda needed: None)


@huge
@each(
    "shape",
    {
        "past-2^31": (175_000, 12_288),
        "past-2^32": (2**20 + 16, 4096),
        "past-2^32-narrow": (2**24 + 16, 256),
        "past-2^32-ragged": (2**19 + 80, 8191),
        "past-2^32-clusters": (2**16 + 16, 65_536),
        "past-2^32-streamed": (2**14 + 16, 262_272),
    },
)
def test_every_op_and_gradient_beyond_32_bit_offsets(shape, cuda, reserve):
    check_every_op(*shape, cuda, reserve)


@huge
def test_strides_beyond_32_bits(cuda, reserve):
    reserve(2**32 * BF16.itemsize)
    buffer = torch.empty(2**32 + 2**22, dtype=BF16, device=cuda)
    for name, case in OPS.items():
        for width, strides in [(128, (2**32 + 8, 2**12)), (41_088, (2**31 + 2**20 + 1, 2**31))]:
            arguments = case.arguments((2, 2, width), cuda)
            x = arguments["input"]
            far = {**arguments, "input": buffer.view(x.dtype).as_strided(x.shape, (*strides, 1))}
            far["input"].copy_(x)
            expected = case.op(**arguments)
            assert_identical(case.op(**far), expected, f"{name}, width {width}")
            if name in DIFFERENTIABLE:
                incoming = incoming_for(expected)
                found = run(case, far, incoming)
                assert_identical(found, run(case, arguments, incoming), f"{name}, backward")


@huge
def test_a_million_rows_in_place_with_no_byte_allocated(cuda, reserve):
    shape = (1, 1_000_000, 4096)
    reserve(math.prod(shape) * BF16.itemsize)
    x, weight = RMSNORM.arguments(shape, cuda).values()
    sample = (0, slice(999, None, 1000))  # It ends with the last row.
    originals = {"input": x[sample].clone(), "weight": weight}
    assert allocated_bytes(functools.partial(nk.inplace_rms_norm, x, weight, 1e-6)) == 0
    assert_follows(formulas.rmsnorm, originals, x[sample])
    assert_identical(x[sample], nk.rmsnorm(**originals))
