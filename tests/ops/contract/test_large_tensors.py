"""Row counts beyond a grid's y and z, and offsets beyond 32 bits."""

import itertools
import math

import pytest
import torch

from ops.reference import bounds
from ops.registry import EACH_KERNEL, EACH_OP, differentiable, having, sharing_parameters
from ops.support.backward import both_ways, gradients, incoming_for
from ops.support.case import Promise, by_sample
from ops.support.checklist import Checklist
from ops.support.compare import assert_identical, bits, named
from ops.support.marks import each, huge
from ops.support.repeating import PERIOD, RepeatingRows, assert_repeats
from ops.support.tensors import BF16, FP32, map_tensors

# Their inputs can all be views of one buffer, so the largest tests fit in memory.
POOLED = sharing_parameters(EACH_OP)
ANY_LAYOUT = having(Promise.SAME_BITS_IN_ANY_LAYOUT, EACH_KERNEL)
NOT_POOLED = {
    name: ANY_LAYOUT[name] for name in EACH_OP if name in ANY_LAYOUT and name not in POOLED
}
# The inputs share one, and a backward pass adds three. The fifth is for the allocator's gaps.
TENSORS_AT_ONCE = 5


def run(case, arguments, incoming):
    """The result, or the gradients of the rows if there are incoming ones."""
    if incoming is None:
        return named(case.op(**arguments))
    return gradients(case.op, arguments, incoming, case.row_operands())


def assert_same_as_alone(case, arguments, incoming, windows, where):
    """Each window of rows has the bits that it gets alone. A given scale has no rows."""
    __tracebackhide__ = True
    whole = run(case, arguments, incoming)
    for window in windows:
        rows = map_tensors(torch.clone, case.on_rows(arguments, window))
        part = run(case, rows, incoming and {n: t[window].clone() for n, t in incoming.items()})
        assert_identical(
            {name: bits(tensor)[window] for name, tensor in whole.items() if tensor.dim() > 1},
            {name: bits(tensor) for name, tensor in part.items() if tensor.dim() > 1},
            f"{where}, rows {window}",
        )


@each("case", POOLED)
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
    checklist = Checklist()
    checklist.within(gradients(case.op, whole, {"out": grad}, names), intervals, case.op.__name__)
    checklist.assert_passed()


def check_every_op(rows, width, device, make_room):
    pool = None
    for case in sorted(
        POOLED.values(), key=lambda case: (case.widths([width])[0], str(case.dtype))
    ):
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


def check_repeating_samples(case, shape, elements, device):
    """An input of over `elements` repeats a few samples, and so must its result and gradient."""
    period = case.arguments((PERIOD, *shape), device)
    repeats = elements // period["input"].numel() + 2
    tiles = (repeats, *[1] * len(shape))
    whole = {**period, **{name: period[name].repeat(tiles) for name in by_sample(period)}}
    expected = both_ways(case.op, period, ["input"])
    leaf = whole["input"].requires_grad_()
    result = named(case.op(**whole))
    outputs = list(result.values())
    (gradient,) = torch.autograd.grad(outputs, leaf, [output.detach() for output in outputs])
    assert_repeats({**result, "input": gradient}, expected, f"{shape}")


@each("case", differentiable(ANY_LAYOUT))
def test_more_samples_than_a_grid_has_in_y_or_z(case, device):
    count, sample = 262_141 if device.type == "cuda" else 70, case.shapes.batched[0][1:]
    check_repeating_samples(case, sample, 2 * count * math.prod(sample), device)


@huge
@each("case", NOT_POOLED)
def test_repeating_samples_beyond_32_bit_offsets(case, cuda, reserve):
    for width in (128, 126):
        reserve(TENSORS_AT_ONCE * 2**32 * BF16.itemsize)
        check_repeating_samples(case, (2, 16, width), 2**32, cuda)


def check_far_samples(case, shape, buffer, stride, where):
    """Each tensor in turn has `stride` elements from one sample to the next."""

    def far(tensor):
        view = buffer.view(tensor.dtype).as_strided(tensor.shape, (stride, *tensor.stride()[1:]))
        return view.copy_(tensor)

    arguments, names = case.arguments(shape, buffer.device), case.stable_gradients()
    result, expected = case.op(**arguments), both_ways(case.op, arguments, names)
    for name in by_sample(arguments):
        found = both_ways(case.op, {**arguments, name: far(arguments[name])}, names)
        assert_identical(found, expected, f"{where}, {name}")
    if names:
        incoming = {**named(result), "out": far(expected["out"])}
        found = both_ways(case.op, arguments, names, incoming)
        assert_identical(found, expected, f"{where}, the incoming gradient")
    if case.formula and "buffer" in case.targets():
        assert_identical(case.op(**arguments, out=far(result).zero_()), result, f"{where}, out")
    if "input" in case.targets():
        x = far(arguments["input"])
        assert_identical(case.op(**{**arguments, "input": x}, out=x), result, f"{where}, in place")


@huge
def test_a_stride_between_samples_beyond_32_bits(cuda, reserve):
    # Room for two samples of fp32, or three of 16 bits.
    reserve(2**32 * FP32.itemsize)
    buffer = torch.empty(2**32 + 2**20, dtype=FP32, device=cuda)
    for name, case in ANY_LAYOUT.items():
        for shape, stride in itertools.product(case.shapes.launches[:2], (2**32 + 8, 2**32 + 1)):
            check_far_samples(case, shape, buffer, stride, f"{name}, {shape}, stride {stride}")


@huge
def test_two_strides_whose_sum_is_beyond_32_bits(cuda, reserve):
    reserve(2**32 * BF16.itemsize)
    buffer = torch.empty(2**32 + 2**22, dtype=BF16, device=cuda)
    for name, case in POOLED.items():
        for width, strides in [(128, (2**32 + 8, 2**12)), (41_088, (2**31 + 2**20 + 1, 2**31))]:
            arguments = case.arguments((2, 2, width), cuda)
            x = arguments["input"]
            far = {**arguments, "input": buffer.view(x.dtype).as_strided(x.shape, (*strides, 1))}
            far["input"].copy_(x)
            expected = case.op(**arguments)
            assert_identical(case.op(**far), expected, f"{name}, width {width}")
            if case.formula:
                incoming = incoming_for(expected)
                found = run(case, far, incoming)
                assert_identical(found, run(case, arguments, incoming), f"{name}, backward")
