"""Row counts beyond a grid's y and z, and offsets beyond 32 bits."""

import functools
import math

import pytest
import torch

import normkern as nk

from . import formulas
from .backward import gradients, incoming_for
from .cases import BF16, DIFFERENTIABLE, GATE_AND_UP, OPS, RMSNORM, each, map_tensors, randn
from .compare import assert_follows, assert_identical, bits, named
from .probes import allocated_bytes

GIB = 2**30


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


def check_across_boundaries(case, shape, device, backward):
    rows, width = shape
    if case.keywords["input"] is GATE_AND_UP:
        rows //= 2  # The input still has all the elements.
    boundaries = [k * 2**30 // width for k in range(1, 5)]
    windows = [slice(max(at - 2, 0), at + 2) for at in (0, *boundaries, rows - 2) if at < rows]
    arguments = case.arguments((rows, width), device)
    incoming = {"out": randn((rows, width), case.dtype, device)} if backward else None
    where = f"{case.op.__name__}{', backward' if backward else ''}"
    assert_same_as_alone(case, arguments, incoming, windows, where)


@huge
@each(
    "shape",
    {
        "past-2^31": (175_000, 12_288),
        "past-2^31-narrow": (2**23 + 16, 256),
        "past-2^32": (2**20 + 16, 4096),
        "past-2^32-ragged": (2**19 + 80, 8191),
        "past-2^32-clusters": (2**16 + 16, 65_536),
        "past-2^32-streamed": (2**14 + 16, 262_272),
    },
)
def test_rows_on_both_sides_of_32_bit_boundaries(shape, cuda, reserve):
    forward = ["rmsnorm", "add_layernorm", "silu_and_mul", "rmsnorm_quant", "act_and_mul_quant"]
    calls = [(name, False) for name in forward] + [("layernorm", True), ("silu_and_mul", True)]
    for name, backward in calls:
        reserve(4 * math.prod(shape) * BF16.itemsize)
        (width,) = OPS[name].widths(shape[1:])
        check_across_boundaries(OPS[name], (shape[0], width), cuda, backward)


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
