"""Forwards in which a step that is put off, or fused, could give another result than Python's."""

import contextlib
import functools
import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import normkern as nk

from . import expressions
from .compare import Launches, assert_same, normal, relative_error, twins
from .expressions import HEADS, ROWS, Parts, apply_rotary
from .specimens import WIDTH, rms

FORWARDS = {}


def odd(forward):
    FORWARDS[forward.__name__] = forward
    return forward


def doubled_in_place(x):
    return x.mul_(2)


class Odd(Parts):
    def __init__(self):
        super().__init__()
        self.identity, self.relu, self.flatten = nn.Identity(), nn.ReLU(True), nn.Flatten(0, 1)
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.write = doubled_in_place

    def normalised(self, x, factor=1):
        return self.norm(x) * factor

    def normalised_without_gradient(self, x):
        with torch.no_grad():
            return self.norm(x)

    def normalised_after_a_write(self, x, other):
        other.mul_(2)
        return self.norm(x)


def module_with(forward):
    return type("Model", (Odd,), {"forward": forward})()


@odd
def a_write_behind_dropout(self, a, b):
    return self.act(self.dropout(a)) * self.relu(a)


@odd
def a_write_behind_identity(self, a, b):
    return self.act(self.identity(a)) * self.write(a)


@odd
def a_write_behind_a_view(self, a, b):
    return self.act(self.flatten(a)) * self.write(a).flatten(0, 1)


@odd
def a_write_behind_a_cast_that_does_nothing(self, a, b):
    return self.act(a.to(b.dtype).contiguous()) * self.write(a)


@odd
def a_write_to_the_other_half(self, a, b):
    both = torch.cat([a, b], -1)
    return self.act(both[..., :WIDTH]) * self.write(both)[..., WIDTH:]


@odd
def a_write_through_detach(self, a, b):
    total = a + b
    other = a.detach().zero_()
    return self.norm(total), other


@odd
def a_write_through_out(self, a, b):
    total = a + b
    other = torch.tanh(a.detach(), out=b.detach())
    return self.norm(total), other


@odd
def a_write_through_inplace(self, a, b):
    total = a + b
    other = F.relu(b, inplace=True)
    return self.norm(total), other


@odd
def a_write_to_a_slice(self, a, b):
    total = a + b
    b[:, 0] = 0
    return self.norm(total)


@odd
def a_write_to_the_sum(self, a, b):
    total = a + b
    alias = total
    alias += 1
    return self.norm(total)


@odd
def a_write_in_a_comprehension(self, a, b):
    total = a + b
    others = [x.mul_(2) for x in (a, b)]
    return self.norm(total), others


@odd
def a_write_in_a_generator(self, a, b):
    writes = (x.mul_(2) for x in (a, b))
    total = a + b
    first, second = writes
    return self.norm(total), first, second


@odd
def a_write_in_a_closure(self, a, b):
    def write():
        return b.mul_(2)

    total = a + b
    other = write()
    return self.norm(total), other


@odd
def a_write_in_a_helper(self, a, b):
    return self.normalised_after_a_write(a + b, b)


@odd
def a_write_in_a_condition(self, a, b):
    total = a + b
    if self.write(b).numel():
        return self.norm(total)


@odd
def a_write_to_the_weight(self, a, b):
    y = self.norm(a.detach())
    self.norm.g.data.mul_(2)
    return y.detach() * (1 + b)


@odd
def a_sum_that_is_read_under_no_grad(self, a, b):
    total = a + b
    with torch.no_grad():
        y = self.norm(total)
    return y, total


@odd
def a_sum_that_is_made_under_no_grad(self, a, b):
    with torch.no_grad():
        total = a + b
    return self.norm(total)


@odd
def a_helper_without_gradient(self, a, b):
    total = a + b
    return self.normalised_without_gradient(total) + total


@odd
def a_mode_that_an_assignment_switches(self, a, b):
    total = a + b
    mode = torch.set_grad_enabled(False)
    y = self.norm(total)
    torch.set_grad_enabled(mode.prev)
    return total + y


@odd
def a_product_outside_autocast(self, a, b):
    with torch.autocast(a.device.type, torch.bfloat16):
        y = self.act(self.linear(a))
    return y * b


@odd
def a_loop(self, a, b):
    for step in range(4):
        a = a + b
        if step == 1:
            continue
        b = self.norm(a)
        if step == 2:
            break
    return a, b


@odd
def a_rebound_operand(self, a, b):
    total = a + b
    a, b = b * 3, total
    return self.norm(b) + a


@odd
def a_walrus(self, a, b):
    return self.norm(total := a + b) + total


@odd
def a_late_closure(self, a, b):
    total = a + b
    y = self.norm(total)
    return (lambda: total * y)()


@odd
def keywords(self, a, b):
    return self.normalised(factor=3, x=a + b) + self.norm(x=a + b)


@odd
def operators_on_lists(self, a, b):
    parts = [a] + [b] * 2
    return self.norm(parts[0] + parts[2]) * (1 + len(parts))


@odd
def one_tensor_twice(self, a, b):
    return self.norm(a + a), self.act(b) * b


@odd
def one_sum_for_two_norms(self, a, b):
    total = a + b
    return self.norm(total) + self.layer_norm(total)


@odd
def one_norm_for_two_modulations(self, a, b):
    y = self.bare_norm(a)
    return y * (1 + b), y * (1 + b[:, :1]) + b


@odd
def a_mask_as_the_gate(self, a, b):
    return self.norm(a + b * (a > 0))


@odd
def a_round_trip_through_16_bits(self, a, b):
    return self.norm((a + b).half().float())


@odd
def a_hook_on_the_sum(self, a, b):
    total = a + b
    y = self.norm(total)
    if total.requires_grad:
        total.register_hook(lambda grad: -grad)
    return total + y


@odd
def a_norm_whose_result_is_left_out_of_the_loss(self, a, b):
    total = a + b
    y = self.norm(total)
    return total + y.detach()


@odd
def a_sum_of_frozen_tensors(self, a, b):
    total = a.detach() + b.detach()
    return self.norm(total), total


@odd
def an_add_that_fails_and_is_caught(self, a, b):
    try:
        a = a + b[:, :4]
        y = self.norm(a)
    except RuntimeError:
        y = self.norm(a)
    return y


@odd
def an_exception_between_the_steps(self, a, b):
    with contextlib.suppress(KeyError):
        a = a + b
        y = self.norm(a) * {}["missing"]
    b.mul_(2)
    y = self.norm(a)
    return y


def outcome(model, device, dtype, with_gradients):
    leaves = [normal(*ROWS, device=device, dtype=dtype, seed=i).requires_grad_() for i in (0, 1)]
    with torch.set_grad_enabled(with_gradients):
        inputs = [x.clone() for x in leaves]
        results = tree_leaves(model(*inputs))
    losses = [y.sin().sum() for y in results if y.requires_grad]
    if losses:
        sum(losses).backward()
    return [*results, *inputs], [x.grad for x in (*leaves, *model.parameters())]


@pytest.mark.parametrize("name", FORWARDS)
def test_inference(name, device):
    stock, patched, _ = twins(module_with(FORWARDS[name]).to(device, torch.bfloat16))
    assert_same(*(outcome(model, device, torch.bfloat16, False)[0] for model in (patched, stock)))


@pytest.mark.parametrize("name", FORWARDS)
def test_training(name, device):
    stock, patched, _ = twins(module_with(FORWARDS[name]).to(device))
    try:
        expected, their_gradients = outcome(stock, device, torch.float32, True)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        pytest.skip("the stock model has no gradients either")
    actual, our_gradients = outcome(patched, device, torch.float32, True)
    assert_same(actual, expected)
    assert [y.requires_grad for y in actual] == [y.requires_grad for y in expected]
    for ours, theirs in zip(our_gradients, their_gradients, strict=True):
        assert (ours is None) == (theirs is None)
        assert ours is None or relative_error(ours, theirs) < 1e-5


def negated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return -function(*args, **kwargs)

    return wrapper


def with_an_array(function, signs=numpy.array([1.0, -1.0])):  # noqa: B008
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) * float(signs[1])

    return wrapper


DECORATORS = {
    "two wrappers": lambda f: negated(torch.no_grad()(f)),
    "autocast": torch.autocast("cpu", enabled=False),
    "an array in the closure": with_an_array,
    "compiler.disable": torch.compiler.disable,
}


@pytest.mark.parametrize("name", DECORATORS)
def test_a_decorated_forward_is_fused(name, device):
    forward = DECORATORS[name](expressions.PreNorm.forward)
    stock, patched, _ = twins(module_with(forward).to(device))
    inputs = [normal(*ROWS, device=device, seed=seed).float() for seed in (0, 1)]
    with Launches() as seen:
        actual = patched(*inputs)
    assert_same(actual, expected := stock(*inputs))
    assert actual.requires_grad == expected.requires_grad
    assert seen.counts == {"add_rmsnorm": 1}


def test_a_forward_that_is_decorated_with_compile(device):
    torch.compiler.reset()
    forward = torch.compile(expressions.PreNorm.forward, backend="eager", fullgraph=True)
    stock, patched, _ = twins(module_with(forward).to(device))
    inputs = [normal(*ROWS, device=device, seed=seed).float() for seed in (0, 1)]
    assert_same(patched(*inputs), stock(*inputs))


def apply_rotary_with_log_scaling(x, cos, sin):
    """Qwen's way to go beyond the length that it was trained at."""
    return apply_rotary(x, cos, sin) * max(1.0, math.log(x.shape[1], 64))


def apply_rotary_with_a_ratio(x, cos, sin):
    stretch = x.shape[1] / 64
    return apply_rotary(x, cos, sin) * (stretch if stretch > 1 else 1)


@pytest.mark.parametrize("function", [apply_rotary_with_log_scaling, apply_rotary_with_a_ratio])
def test_a_rotation_that_depends_on_the_length(function, device):
    def forward(self, x, cos, sin):
        return self.apply_rotary(x, cos, sin)

    stock, patched = module_with(forward), module_with(forward)
    stock.apply_rotary = patched.apply_rotary = function
    nk.patch(patched)
    x = normal(2, 128, *HEADS[2:], device=device)
    cos, sin = (normal(128, 1, WIDTH, device=device, seed=seed) for seed in (1, 2))
    assert_same(patched(x, cos, sin), stock(x, cos, sin))


def test_a_norm_that_depends_on_the_length(device):
    class Tempered(nn.Module):
        def forward(self, x):
            return (rms(x) * max(1.0, x.shape[-2] / 512)).to(x.dtype)

    stock, patched, _ = twins(Tempered())
    x = normal(1, 1024, WIDTH, device=device)
    assert_same(patched(x), stock(x))
