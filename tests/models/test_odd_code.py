"""Forwards in which a step that is put off, or fused, could give another result than Python's."""

import contextlib
import functools

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import normkern as nk

from . import expressions
from .compare import Launches, assert_same, normal, relative_error, twins
from .expressions import ROWS, Parts
from .specimens import WIDTH

FORWARDS, DIFFERENTIABLE = {}, []


def odd_in_inference(forward):
    """It overwrites what the stock model's backward pass needs."""
    FORWARDS[forward.__name__] = forward


def odd(forward):
    odd_in_inference(forward)
    DIFFERENTIABLE.append(forward.__name__)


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

    def gated(self, x, y):
        return F.silu(y) * y + x.sin()

    def normalised_without_gradient(self, x):
        with torch.no_grad():
            return self.norm(x)

    def normalised_after_a_write(self, x, other):
        other.mul_(2)
        return self.norm(x)


def module_with(forward):
    return type("Model", (Odd,), {"forward": forward})()


@odd_in_inference
def a_write_behind_dropout(self, a, b):
    return self.act(self.dropout(a)) * self.relu(a)


@odd_in_inference
def a_write_behind_identity(self, a, b):
    return self.act(self.identity(a)) * self.write(a)


@odd_in_inference
def a_write_behind_a_view(self, a, b):
    return self.act(self.flatten(a)) * self.write(a).flatten(0, 1)


@odd_in_inference
def a_write_behind_a_cast_that_does_nothing(self, a, b):
    return self.act(a.to(b.dtype).contiguous()) * self.write(a)


@odd_in_inference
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
    writes = (x.add_(2) for x in (a, b))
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
def a_modulated_sum_of_frozen_tensors(self, a, b):
    total = a.detach() + b.detach()
    return self.norm(total) * (1 + b[:, :1]), total


@odd
def a_write_to_the_sum_in_the_next_add(self, a, b):
    total = a + b
    return total + self.norm(self.relu(total))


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


@odd
def a_value_that_leaves_a_loop_early(self, a, b):
    for _ in range(2):
        h = self.act(a)
        y = h * b
        if y.numel():
            break
        h = b
    b = a.data.zero_()
    return y, h


@odd
def a_write_in_a_starred_generator(self, a, b):
    writes = (x.add_(2) for x in (a, b))
    total = a + b
    others = [*writes]
    return self.norm(total), others


@odd
def a_write_in_an_earlier_argument(self, a, b):
    return torch.stack([self.write(a).sum(-1), self.norm(a + b).sum(-1), self.write(b).sum(-1)])


@odd
def a_write_in_a_short_circuit(self, a, b):
    total = a + b
    if a.dim() == 3 and self.write(b) is not None:
        return self.norm(total)


@odd
def a_write_that_is_short_circuited(self, a, b):
    total = a + b
    if a.dim() == 2 and self.write(b) is not None:
        return total
    return self.norm(total)


@odd
def a_choice_of_steps(self, a, b):
    return self.norm(a + b if a.dim() == 3 else a * b)


@odd
def a_variable_that_one_branch_assigns(self, a, b):
    if a.dim() == 2:
        total = a + b
    other = self.write(b)
    if a.dim() == 2:
        return self.norm(total)
    return self.norm(a + other)


@odd
def a_dtype_that_is_asked_of_a_step(self, a, b):
    total = a + b
    dtype = total.dtype
    return self.norm(total).to(dtype)


@odd
def variables_named_like_generated_code(self, value, call):
    Step, isinstance, _found, Add = value + call, call, 2, 3
    step = self.norm(Step)
    return step * _found * Add + isinstance


@odd
def an_activation_that_a_jump_leaves_behind(self, a, b):
    y = h = a
    for index in range(3):
        h = self.act(y)
        if index == 1:
            continue
        y = h * b
        h = b
    return y + h


@odd
def a_choice_that_keeps_the_variable(self, a, b, absent=None):
    a = a if b is None else a + b
    a = a if absent is None else a + absent
    for _ in range(1):
        b = b
    return self.norm(a + b)


@odd
def a_dtype_behind_a_condition(self, a, b, absent=None):
    total = a + b
    if absent is not None and absent.dtype == total.dtype:
        return absent
    factor = {}[total.dtype] if absent else 2
    return self.norm(total) * factor


@odd
def an_annotation_without_a_value(self, a, b):
    y: torch.Tensor
    if a.dim() == 2:
        y = a + b
    total = a + b
    if a.dim() == 3:
        total: torch.Tensor
    if a.dim() == 2:
        return self.layer_norm(y)
    return self.norm(total)


@odd
def an_inner_function_with_the_same_variable(self, a, b):
    total = a + b
    if a.dim() == 3:

        def negated(total):
            total = -total
            return total

    return negated(self.norm(total))


@odd
def a_suppressed_error_in_a_loop(self, a, b):
    total = y = a
    with contextlib.suppress(KeyError):
        for _ in range(2):
            total = a + b
            y = {}["missing"]
            y = self.norm(total)
    return total, y


@odd
def a_suppressed_error_of_the_step_itself(self, a, b):
    total, factor = a, 2
    with contextlib.suppress(RuntimeError):
        total = a + b[:, :4]
        factor = 3
        total = self.norm(total)
    return total * factor


@odd
def a_sum_that_outlives_a_mode(self, a, b):
    with torch.autocast("cpu", enabled=False):
        total = a + b
        y = self.norm(total)
    return total + y


def applied(module, method, x, y):
    total = x + y
    return method(total, y) + module.norm(total)


@odd
def a_method_that_is_passed_on(self, a, b):
    return applied(self, self.gated, a, b)


@odd
def a_size_in_a_tensor(self, a, b):
    """The two views have one signature, and only the second is broadcast against the tables."""
    results, table = [], b[0, :3].detach()
    for groups in torch.tensor([3, 9]):
        rows = self.norm(a[0]).view(groups, -1, WIDTH)
        rows = expressions.apply_rotary(rows, table, table)
        results.append(rows)
    return results


# The fused operators that run. The other forwards put steps off, and then run them as written.
FUSED = {
    "a_write_to_the_weight": "modulate",
    "a_loop": "add_rmsnorm",
    "a_rebound_operand": "add_rmsnorm",
    "keywords": "add_rmsnorm",
    "operators_on_lists": "add_rmsnorm",
    "one_tensor_twice": "add_rmsnorm act_and_mul",
    "one_sum_for_two_norms": "add_rmsnorm",
    "one_norm_for_two_modulations": "modulate",
    "a_mask_as_the_gate": "add_rmsnorm",
    "a_hook_on_the_sum": "add_rmsnorm",
    "a_norm_whose_result_is_left_out_of_the_loss": "add_rmsnorm",
    "a_sum_of_frozen_tensors": "add_rmsnorm",
    "a_modulated_sum_of_frozen_tensors": "modulated_norm",
    "a_write_in_an_earlier_argument": "add_rmsnorm",
    "a_write_that_is_short_circuited": "add_rmsnorm",
    "a_choice_of_steps": "add_rmsnorm",
    "a_variable_that_one_branch_assigns": "add_rmsnorm",
    "a_dtype_that_is_asked_of_a_step": "add_rmsnorm",
    "variables_named_like_generated_code": "add_rmsnorm",
    "an_activation_that_a_jump_leaves_behind": "act_and_mul",
    "a_choice_that_keeps_the_variable": "add_rmsnorm",
    "a_dtype_behind_a_condition": "add_rmsnorm",
    "an_annotation_without_a_value": "add_rmsnorm",
    "an_inner_function_with_the_same_variable": "add_rmsnorm",
    "a_sum_that_outlives_a_mode": "add_rmsnorm",
    "a_method_that_is_passed_on": "scaled_add",
}
# Other code could ask for the gradient of the sum, so these are not fused in training.
SUM_ESCAPES = ["a_sum_that_outlives_a_mode", "a_loop", "a_hook_on_the_sum"]
# These are not rewritten at all.
NO_PATTERN = [
    "a_sum_that_is_read_under_no_grad",
    "a_sum_that_is_made_under_no_grad",
    "a_helper_without_gradient",
    "a_product_outside_autocast",
    "a_walrus",
    "a_late_closure",
    "a_write_to_the_sum_in_the_next_add",
    "an_add_that_fails_and_is_caught",
    "a_value_that_leaves_a_loop_early",
]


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
    stock, patched, report = twins(module_with(FORWARDS[name]).to(device, torch.bfloat16))
    for _ in range(2):  # The second call runs the plans that the first one made.
        with Launches() as seen:
            assert_same(*(outcome(m, device, torch.bfloat16, False)[0] for m in (patched, stock)))
    assert ("" in report.patched) == (name not in NO_PATTERN)
    assert set(seen.counts) - {"rmsnorm", "layernorm"} == set(FUSED.get(name, "").split())
    assert report.patched["norm"]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_training(name, device):
    stock, patched, report = twins(module_with(FORWARDS[name]).to(device))
    assert report.patched["norm"] and ("" in report.patched) == (name not in NO_PATTERN)
    expected, their_gradients = outcome(stock, device, torch.float32, True)
    with Launches() as seen:
        actual, our_gradients = outcome(patched, device, torch.float32, True)
    assert name in SUM_ESCAPES or set(FUSED.get(name, "").split()) <= set(seen.counts)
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


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_torchs_own_transformer(norm_first, training, device):
    """In inference its encoder has a fast path, on nested tensors."""
    model = nn.Transformer(WIDTH, 4, 1, 1, WIDTH, 0.0, batch_first=True, norm_first=norm_first)
    stock, patched, _ = twins(model.to(device).train(training))
    x = normal(*ROWS, device=device, dtype=torch.float32)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [5]], device=device)
    with torch.set_grad_enabled(training), Launches() as seen:
        patched(x, x, src_key_padding_mask=padding)
    assert seen.total
    with torch.set_grad_enabled(training):
        assert_same(*(m(x, x, src_key_padding_mask=padding) for m in (patched, stock)))


def recursive_pair():
    def even(x, steps=2):
        return odd(x, steps - 1) if steps else x

    def odd(x, steps):
        return even(-x, steps - 1)

    return even


def with_an_empty_cell(verbose=False):
    if verbose:
        log = print

    def forward(self, x):
        return log(x) if verbose else -x

    return forward


class Callable:
    def __call__(self, x):
        return -x


UNUSUAL_CLASSES = {
    "a static method": {"forward": staticmethod(lambda x: -x)},
    "a class method": {"forward": classmethod(lambda cls, x: -x)},
    "a builtin": {"forward": torch.neg},
    "a partial method": {"forward": functools.partialmethod(lambda self, n, x: n * x, -1)},
    "a property": {"forward": property(lambda self: torch.neg)},
    "an object": {"forward": Callable()},
    "only *args": {"forward": lambda *args: -args[1]},
    "an empty cell": {"forward": with_an_empty_cell()},
}


@pytest.mark.parametrize("name", [*UNUSUAL_CLASSES, "closures that call each other"])
def test_an_unusual_forward_is_passed_over(name, device):
    members = UNUSUAL_CLASSES.get(name, {"forward": lambda self, x: self.function(x)})
    module = type("Unusual", (nn.Module,), members)()
    if name not in UNUSUAL_CLASSES:
        module.function = recursive_pair()
    assert not nk.patch(module).patched
    x = normal(*ROWS, device=device)
    assert torch.equal(module(x), -x)
