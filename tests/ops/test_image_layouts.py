"""The norms over channels take any strides, write only where they should, and repeat their bits."""

import functools

import pytest

from .backward import gradients, with_leaves
from .cases import FP32, each, tensors_of
from .compare import assert_identical
from .image_bounds import assert_within_bounds, check
from .images import (
    FIRST,
    FORMATS,
    KINDS,
    LAST,
    LAYOUTS,
    READ_IN_PLACE,
    UNEVEN,
    Call,
    both_ways,
    incoming_like,
)
from .placement import Layout, assert_guards_intact, dirty, place
from .probes import allocated_bytes, count_launches

# The layouts decide between the kernels here.
CALLS = {
    "small-groups": Call((2, 16, 2, 4, 6), 4),
    "large-groups": Call((2, 8, 2, 33, 64), 1),
    "channels": Call((2, 24, 3, 4, 10)),
}


@each("memory", LAYOUTS)
@each("call", CALLS)
def test_any_layout_of_the_input_and_the_gradient(call, memory, device):
    check(call.but(memory=memory), device)
    check(call.but(memory=memory, dtype=FP32), device, gradient_memory=FIRST)
    check(call.but(memory=LAST), device, gradient_memory=memory)


@each("memory", LAYOUTS)
@each("call", CALLS)
def test_out_in_any_layout_and_in_place(call, memory, device):
    for source in (*FORMATS.values(), None):
        arguments = call.but(memory=source or memory).arguments(device)
        before = {**arguments, "input": arguments["input"].clone()}
        out = dirty(arguments["input"], memory) if source else arguments["input"]
        version, where = out._version, f"from {source or 'itself'}"
        assert call.op(**arguments, out=out) is out and out._version > version, where
        assert_within_bounds({"out": out}, before, before["input"], where)
        assert_guards_intact({"out": out}, where)
        if source:
            assert_identical(arguments["input"], before["input"], where)


@each("call", KINDS)
def test_results_keep_the_format(call, device):
    arguments = call.arguments(device)
    found = both_ways(call.op, arguments)
    assert found["out"].stride() == found["input"].stride() == arguments["input"].stride()


@each("call", KINDS)
def test_expanded_inputs_and_gradients(call, device):
    arguments = call.arguments(device)
    x = arguments["input"]
    for where, input, incoming in [
        ("the gradient of a sum", x, x.new_ones(()).expand_as(x)),
        ("one sample", x[:1].expand_as(x), incoming_like(x)),
        ("one frame", x[:, :, :1].expand_as(x), incoming_like(x)),
    ]:
        given, kept = {**arguments, "input": input}, incoming.clone()
        assert_within_bounds(both_ways(call.op, given, incoming), given, incoming, where)
        assert_identical(incoming, kept, where)


@each("call", KINDS)
def test_no_bit_depends_on_the_batch_the_alignment_or_the_run(call, device, plans):
    def run(given):
        found = both_ways(call.op, given)
        # PyTorch's own ops find the gradients of `channel_rmsnorm`.
        return found if call.groups else {"out": found["out"]}

    arguments = call.but(dtype=FP32).arguments(device)
    x, expected = arguments["input"], run(arguments)
    for plan in plans() if device.type == "cuda" else ["CPU"]:
        assert_identical(run(arguments), expected, plan)
        alone = run({**arguments, "input": x[1:2]})
        for name in {"out", "input"} & expected.keys():
            assert_identical(alone[name], expected[name][1:2], f"{plan}, {name} of one sample")
        for offset in (1, 2, 4):
            moved = {"input": place(x, call.memory._replace(offset=offset))}
            moved["weight"] = place(arguments["weight"], Layout(offset))
            moved["bias"] = place(arguments["bias"], Layout(gaps=(offset,)))
            assert_identical(run({**arguments, **moved}), expected, f"{plan}, offset {offset}")


@each("call", KINDS)
def test_each_gradient_can_be_had_alone(call, device):
    arguments = call.arguments(device)
    expected = both_ways(call.op, arguments)
    for name in tensors_of(arguments):
        found = gradients(call.op, arguments, {"out": expected["out"]}, [name])
        assert_identical(found, {name: expected[name]})


@each("call", KINDS)
def test_a_write_in_place_keeps_the_gradients(call, device):
    def in_place(input, **others):
        copy = input.clone()
        return call.op(copy, **others, out=copy)

    arguments = call.arguments(device)
    assert_identical(both_ways(in_place, arguments), both_ways(call.op, arguments))


@pytest.mark.parametrize("groups", [2, None])
@pytest.mark.parametrize("shape", [(0, 8), (0, 8, 4, 4), (2, 8, 0, 4)])
def test_empty_tensors(shape, groups, device):
    call = Call(shape, groups)
    arguments = call.arguments(device)
    found = both_ways(call.op, arguments)
    assert found["out"].shape == found["input"].shape == shape
    assert not found["weight"].any() and not found["bias"].any()
    assert call.op(**arguments, out=found["out"]) is found["out"]


@each("memory", {**READ_IN_PLACE, **UNEVEN})
def test_channel_rmsnorm_is_one_launch_with_no_copy(memory, cuda):
    arguments = (call := CALLS["channels"].but(memory=memory)).arguments(cuda)
    assert count_launches(functools.partial(call.op, **arguments)) == 1
    assert allocated_bytes(functools.partial(call.op, **arguments, out=arguments["input"])) == 0


@each("memory", READ_IN_PLACE)
def test_groupnorm_makes_no_copy(memory, cuda):
    arguments = (call := CALLS["large-groups"].but(memory=memory)).arguments(cuda)
    assert count_launches(functools.partial(call.op, **arguments)) == 3
    for leaves, launches in [(["input"], 3), (["weight"], 2), (None, 4)]:
        incoming = {"out": arguments["input"]}
        train = functools.partial(gradients, call.op, arguments, incoming, leaves)
        assert count_launches(train) == 3 + launches, f"gradients of {leaves or 'all'}"


def test_a_small_group_is_one_launch(cuda):
    call = Call((2, 8, 8192), 2)
    assert count_launches(functools.partial(call.op, **with_leaves(call.arguments(cuda)))) == 1
