"""With `out`, a rotation, gate or modulation writes that tensor alone, or refuses it."""

import pytest
import torch

import normkern as nk

from . import formulas
from .backward import gradients, incoming_for, with_leaves
from .cases import GATE_AND_UP, each, map_tensors, randn, tensors_of
from .compare import assert_identical
from .glue import ACT_AND_MUL, GLUE, GPT_OSS, SHAPE
from .placement import DENSE, LAYOUTS, Layout, assert_guards_intact, dirty, place

IN_PLACE = {
    f"{name}-into-{target}": (case, target)
    for name, case in GLUE.items()
    for target in ("input", "up", "residual")
    if target in case.keywords and case.keywords[target].shape is not GATE_AND_UP.shape
}
INTO_A_BUFFER = {f"{name}-into-a-buffer": (case, None) for name, case in GLUE.items()}


@pytest.mark.kernels_ci
@each("case", GLUE)
def test_out_in_any_layout(case, device):
    for width in (26, 128):
        arguments = case.arguments((2, 3, 2, 5, width), device)
        expected, originals = case.op(**arguments), map_tensors(torch.clone, tensors_of(arguments))
        for name, layout in {"dense": DENSE, **LAYOUTS}.items():
            out = dirty(expected, layout)
            assert case.op(**arguments, out=out) is out
            assert_identical(out, expected, f"width {width}, {name}")
            assert_guards_intact({"out": out}, f"width {width}, {name}")
        assert_identical(tensors_of(arguments), originals)


@each("write", IN_PLACE)
def test_in_place_in_any_layout(write, device):
    case, target = write
    arguments = case.arguments((2, 3, 2, 5, 64), device)
    expected = case.op(**arguments)
    for name, layout in {"dense": DENSE, **LAYOUTS}.items():
        out = place(arguments[target], layout)
        case.op(**{**arguments, target: out}, out=out)
        assert_identical(out, expected, name)
        assert_guards_intact({"out": out}, name)


@each("write", IN_PLACE)
def test_in_place_where_many_threads_share_a_row(write, device, plans):
    case, target = write
    for shape in [(9, 2, 2, 1024), (5, 1, 1, 8192), (2, 1, 1, 40_008)]:
        arguments = case.arguments(shape, device)
        expected = case.op(**arguments)
        for plan in plans():
            for layout in (DENSE, Layout(1)):
                out = place(arguments[target], layout)
                case.op(**{**arguments, target: out}, out=out)
                assert_identical(out, expected, f"{shape}, {plan}, {layout}")


@pytest.mark.parametrize("gate", ["first", "second"])
@pytest.mark.parametrize("half", [0, 1])
def test_a_packed_input_takes_the_result_in_either_half(gate, half, device):
    arguments = GPT_OSS.but(gate=gate).arguments(SHAPE, device)
    expected = arguments["input"].clone()
    expected.chunk(2, -1)[half].copy_(nk.act_and_mul(**arguments))
    nk.act_and_mul(**arguments, out=arguments["input"].chunk(2, -1)[half])
    assert_identical(arguments["input"], expected)


@each("write", {**IN_PLACE, **INTO_A_BUFFER})
def test_writing_forms_have_the_same_gradients(write, device):
    case, target = write

    def writing(**arguments):
        arguments = map_tensors(torch.clone, arguments)  # A leaf cannot be overwritten.
        out = arguments[target] if target else torch.empty_like(expected)
        case.op(**arguments, out=out)
        return out

    arguments = case.arguments(SHAPE, device)
    expected = case.op(**arguments)
    incoming, everything = incoming_for(expected), list(tensors_of(arguments))
    for names in (everything, *([name] for name in everything)):
        assert_identical(writing(**with_leaves(arguments, names)), expected, str(names))
        assert_identical(
            gradients(writing, arguments, incoming, names),
            gradients(case.op, arguments, incoming, names),
            str(names),
        )


@each("write", IN_PLACE)
def test_autograd_notices_the_write(write, device):
    case, target = write
    arguments = case.arguments(SHAPE, device)
    out = arguments[target]
    loss = (out * torch.ones_like(out).requires_grad_()).sum()
    case.op(**arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="out is a leaf"):
        case.op(**arguments, out=out.requires_grad_())


def assert_overlap_is_refused(op, arguments, out, buffer, message):
    """With and without a gradient, as the two take different routes."""
    __tracebackhide__ = True
    original = buffer.clone()
    for attempt in (arguments, with_leaves(arguments)):
        with pytest.raises(ValueError, match=f"out overlaps {message}"):
            op(**attempt, out=out)
    assert_identical(buffer, original)


@each("case", GLUE)
@pytest.mark.parametrize("width", [64, 8200])
def test_out_may_not_overlap_part_of_an_argument(case, width, device):
    arguments = case.arguments((2, 2, 2, width), device)
    like = case.op(**arguments)
    for name, tensor in tensors_of(arguments).items():
        buffer = randn((8 * like.numel(),), like.dtype, device)
        inside = buffer.view(tensor.dtype)[8 : 8 + tensor.numel()].view(tensor.shape)
        out = buffer[: like.numel()].view(like.shape)
        assert_overlap_is_refused(case.op, {**arguments, name: inside}, out, buffer, name)


@each("case", GLUE)
def test_out_may_not_overlap_itself(case, device):
    arguments = case.arguments(SHAPE, device)
    buffer = case.op(**arguments)
    for dim in range(len(SHAPE)):
        out = buffer.narrow(dim, 0, 1).expand(SHAPE)
        assert_overlap_is_refused(case.op, arguments, out, buffer, "itself")


def test_an_interleaved_input_cannot_take_the_result(device):
    arguments = ACT_AND_MUL.but(gate="even").arguments(SHAPE, device)
    x = arguments["input"]
    for out in (*formulas.split_gate(x, None, "even"), *x.chunk(2, -1)):
        assert_overlap_is_refused(nk.act_and_mul, arguments, out, x, "input")
