"""`out=` and the in-place forms: they write the result, nothing else, and tell autograd."""

import functools

import pytest
import torch

import normkern as nk
from ops.registry import (
    EACH_KERNEL,
    EACH_OP,
    OTHER_WRITES,
    differentiable,
    having,
    sharing_parameters,
)
from ops.support.backward import gradients, incoming_for, reached_from, with_leaves
from ops.support.case import Promise, distinct
from ops.support.compare import assert_identical, named
from ops.support.marks import each
from ops.support.placement import (
    DENSE,
    READ_IN_PLACE,
    Layout,
    assert_guards_intact,
    dirty,
    dirty_quantized,
    place,
    place_all,
)
from ops.support.probes import allocated_bytes
from ops.support.tensors import floats_of, map_tensors, tensors_of
from ops.support.writes import overwrite, placed_calls, replaced_by, writes_of

CASES = differentiable(EACH_KERNEL)
ANY_LAYOUT = having(Promise.SAME_BITS_IN_ANY_LAYOUT, CASES)


def dirty_like(result, layout=DENSE):
    """A result full of guard bytes, and those of its tensors that the op must write."""
    if isinstance(result, nk.Quantized):
        return dirty_quantized(result)
    out = dirty(named(result)["out"], layout)
    return out, {"out": out}


@pytest.mark.kernels_ci
@each("write", writes_of(ANY_LAYOUT))
def test_the_result_is_written_in_any_layout_and_nothing_else(write, device):
    case, target = write
    moved = replaced_by(target)
    for dense, expected, layout, where in placed_calls(case, device):
        # With all tensors in one layout, and then with only the written ones in it.
        subsets = [tensors_of(dense)] if layout == DENSE else [tensors_of(dense), moved]
        for names in subsets:
            arguments = {**dense, **{name: place(dense[name], layout) for name in names}}
            originals = {n: t.clone() for n, t in tensors_of(arguments).items() if n not in moved}
            returned, written = overwrite(case, arguments, target, dirty_like(expected, layout)[0])
            assert all(named(returned)[name] is t for name, t in named(written).items()), where
            assert_identical(written, expected, where)
            assert_guards_intact(
                {**{name: arguments[name] for name in names}, **named(written)}, where
            )
            if originals:
                assert_identical({name: arguments[name] for name in originals}, originals, where)


@each("write", writes_of(ANY_LAYOUT, in_place_only=True))
def test_in_place_where_many_threads_share_a_row(write, device, plans):
    case, target = write
    moved = replaced_by(target)
    for shape in case.shapes.wide:
        dense = case.arguments(shape, device)
        expected = case.op(**dense)
        for plan in plans() if device.type == "cuda" else ["the CPU has no plans"]:
            for layout in (DENSE, Layout(1)):
                arguments = {**dense, **{name: place(dense[name], layout) for name in moved}}
                _, written = overwrite(case, arguments, target)
                assert_identical(written, expected, f"{shape}, {plan}, {layout}")


@each("case", EACH_OP)
def test_other_calls_leave_their_arguments_alone(case, device):
    for shape in case.shapes.launches:
        arguments = case.arguments(shape, device)
        originals = map_tensors(torch.clone, tensors_of(arguments))
        case.op(**arguments)
        assert_identical(tensors_of(arguments), originals, f"{shape}")


@each("write", writes_of(CASES))
def test_writing_forms_have_the_same_gradients(write, device):
    case, target = write

    def writing(**arguments):
        arguments = map_tensors(torch.clone, arguments)  # A leaf cannot be overwritten.
        return overwrite(case, arguments, target, torch.empty_like(named(expected)["out"]))[1]

    arguments = case.arguments(case.shapes.small, device)
    expected = case.op(**arguments)
    incoming, frozen_input = incoming_for(expected), list(floats_of(arguments))[1:]
    for names in filter(None, distinct(*case.subsets(arguments), frozen_input)):
        assert_identical(writing(**with_leaves(arguments, names)), expected, str(names))
        reached = reached_from(names, incoming)
        found, wanted = (gradients(op, arguments, reached, names) for op in (writing, case.op))
        assert_identical(found, wanted, str(names))


@each("write", writes_of(CASES, in_place_only=True))
def test_autograd_notices_the_write(write, device):
    case, target = write
    name, called = ("residual", "residual") if target == "inplace" else (target, "out")
    arguments = case.arguments(case.shapes.small, device)
    arguments[name] = tensor = arguments[name].clone()
    loss = (tensor * torch.ones_like(tensor).requires_grad_()).sum()
    overwrite(case, arguments, target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    tensor.requires_grad_()
    with pytest.raises(RuntimeError, match=f"{called} is a leaf"):
        overwrite(case, arguments, target)


def writing_calls(cases, device, layout=DENSE):
    """Each way to write into a caller's tensors: a name, the call, and the tensors written."""
    for name, (case, target) in writes_of(cases).items():
        arguments = case.arguments(case.shapes.strided[-1], device)
        out, buffers = dirty_like(case.op(**arguments), layout)
        arguments = place_all(arguments, layout)
        written = [arguments[replaced] for replaced in replaced_by(target)] or [*buffers.values()]
        yield name, functools.partial(overwrite, case, arguments, target, out), written
    for name, prepare in OTHER_WRITES.items():
        yield name, *prepare(device, layout)


def test_writes_bump_the_version_counter(device):
    for name, call, written in writing_calls(EACH_KERNEL, device):
        before = [tensor._version for tensor in written]
        call()
        assert all(t._version > version for t, version in zip(written, before)), name


def test_writes_work_in_inference_mode(device):
    expected = [(call(), written)[1] for _, call, written in writing_calls(EACH_KERNEL, device)]
    torch.manual_seed(0)
    with torch.inference_mode():
        for (name, call, written), tensors in zip(writing_calls(EACH_KERNEL, device), expected):
            call()
            assert_identical(dict(enumerate(written)), dict(enumerate(tensors)), name)


@each("layout", {"dense": DENSE, **READ_IN_PLACE})
def test_writes_allocate_nothing(layout, cuda):
    # A parameter that differs between rows adds strides, which may be more than a kernel takes.
    for name, call, _ in writing_calls(sharing_parameters(EACH_KERNEL), cuda, layout):
        assert allocated_bytes(call) == 0, name
