"""The norms over channels take any strides, write only where they should, and repeat their bits."""

import functools

from ops.support.backward import gradients, training_step, with_leaves
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.placement import Layout, assert_guards_intact, dirty, place
from ops.support.probes import allocated_bytes, count_launches
from ops.support.tensors import FP32, tensors_of

from .bounds import assert_near_reference, check_bounds, incoming_like
from .cases import IMAGE_KINDS, ImageCase
from .layouts import FIRST, IMAGE_LAYOUTS, IMAGES_READ_IN_PLACE, LAST, MEMORY_FORMATS, UNEVEN

# The layouts decide between the kernels here.
CASES = {
    "small-groups": ImageCase((2, 16, 2, 4, 6), 4),
    "large-groups": ImageCase((2, 8, 2, 33, 64), 1),
    "channels": ImageCase((2, 24, 3, 4, 10)),
}


@each("memory", IMAGE_LAYOUTS)
@each("case", CASES)
def test_any_layout_of_the_input_and_the_gradient(case, memory, device):
    check_bounds(case.but(memory=memory), device)
    check_bounds(case.but(memory=memory, dtype=FP32), device, gradient_memory=FIRST)
    check_bounds(case.but(memory=LAST), device, gradient_memory=memory)


@each("memory", IMAGE_LAYOUTS)
@each("case", CASES)
def test_out_in_any_layout_and_in_place(case, memory, device):
    for source in (*MEMORY_FORMATS.values(), None):
        arguments = case.but(memory=source or memory).example(device)
        before = {**arguments, "input": arguments["input"].clone()}
        out = dirty(arguments["input"], memory) if source else arguments["input"]
        version, where = out._version, f"from {source or 'itself'}"
        assert case.op(**arguments, out=out) is out and out._version > version, where
        assert_near_reference({"out": out}, before, before["input"], where)
        assert_guards_intact({"out": out}, where)
        if source:
            assert_identical(arguments["input"], before["input"], where)


@each("case", IMAGE_KINDS)
def test_results_keep_the_format(case, device):
    arguments = case.example(device)
    found = training_step(case.op, arguments)
    assert found["out"].stride() == found["input"].stride() == arguments["input"].stride()


@each("case", IMAGE_KINDS)
def test_expanded_inputs_and_gradients(case, device):
    arguments = case.example(device)
    x = arguments["input"]
    for where, input, incoming in [
        ("the gradient of a sum", x, x.new_ones(()).expand_as(x)),
        ("one sample", x[:1].expand_as(x), incoming_like(x)),
        ("one frame", x[:, :, :1].expand_as(x), incoming_like(x)),
    ]:
        given, kept = {**arguments, "input": input}, incoming.clone()
        assert_near_reference(training_step(case.op, given, incoming), given, incoming, where)
        assert_identical(incoming, kept, where)


@each("case", IMAGE_KINDS)
def test_no_bit_depends_on_the_batch_the_alignment_or_the_run(case, device, plans):
    def run(given):
        found = training_step(case.op, given)
        # PyTorch's own ops find the gradients of `channel_rmsnorm`.
        return found if case.groups else {"out": found["out"]}

    arguments = case.but(dtype=FP32).example(device)
    x, expected = arguments["input"], run(arguments)
    for plan in plans() if device.type == "cuda" else ["CPU"]:
        assert_identical(run(arguments), expected, plan)
        alone = run({**arguments, "input": x[1:2]})
        for name in {"out", "input"} & expected.keys():
            assert_identical(alone[name], expected[name][1:2], f"{plan}, {name} of one sample")
        for offset in (1, 2, 4):
            moved = {"input": place(x, case.memory._replace(offset=offset))}
            moved["weight"] = place(arguments["weight"], Layout(offset))
            moved["bias"] = place(arguments["bias"], Layout(gaps=(offset,)))
            assert_identical(run({**arguments, **moved}), expected, f"{plan}, offset {offset}")


@each("case", IMAGE_KINDS)
def test_each_gradient_can_be_had_alone(case, device):
    arguments = case.example(device)
    expected = training_step(case.op, arguments)
    for name in tensors_of(arguments):
        found = gradients(case.op, arguments, {"out": expected["out"]}, [name])
        assert_identical(found, {name: expected[name]})


@each("memory", {**IMAGES_READ_IN_PLACE, **UNEVEN})
def test_channel_rmsnorm_is_one_launch_with_no_copy(memory, cuda):
    arguments = (case := CASES["channels"].but(memory=memory)).example(cuda)
    assert count_launches(functools.partial(case.op, **arguments)) == 1
    assert allocated_bytes(functools.partial(case.op, **arguments, out=arguments["input"])) == 0


@each("memory", IMAGES_READ_IN_PLACE)
def test_groupnorm_makes_no_copy(memory, cuda):
    arguments = (case := CASES["large-groups"].but(memory=memory)).example(cuda)
    assert count_launches(functools.partial(case.op, **arguments)) == 3
    for leaves, launches in [(["input"], 3), (["weight"], 2), (None, 4)]:
        incoming = {"out": arguments["input"]}
        train = functools.partial(gradients, case.op, arguments, incoming, leaves)
        assert count_launches(train) == 3 + launches, f"gradients of {leaves or 'all'}"


def test_a_small_group_is_one_launch(cuda):
    case = ImageCase((2, 8, 8192), 2)
    assert count_launches(functools.partial(case.op, **with_leaves(case.example(cuda)))) == 1
