"""The norms over channels refuse bad arguments by name, before they write anything."""

import pytest
import torch

from .backward import with_leaves
from .cases import FP16, FP32, each
from .compare import assert_identical
from .images import Call

GROUPS, CHANNELS = Call((2, 8, 4, 4), 2), Call((2, 8, 4, 4))


def of(name, change):
    return lambda arguments: {name: change(arguments[name])}


MISTAKES = {
    "integers": ("input", of("input", torch.Tensor.int)),
    "fp64": ("input", of("input", torch.Tensor.double)),
    "rank-1": ("input", of("input", torch.flatten)),
    "no-channels": ("input", of("input", lambda x: x[:, :0])),
    "no-tensor": ("input", of("input", lambda x: 1.0)),
    "sparse": ("input", of("input", torch.Tensor.to_sparse)),
    "short-weight": ("weight", of("weight", lambda w: w[:4])),
    "weight-of-rank-2": ("weight", of("weight", lambda w: w[None])),
    "weight-dtype": ("weight", of("weight", lambda w: w.to(FP16))),
    "long-bias": ("bias", of("bias", lambda b: b.repeat(2))),
    "bias-no-tensor": ("bias", of("bias", lambda b: 1e-5)),
    "negative-eps": ("eps", of("eps", lambda eps: -eps)),
    "nan-eps": ("eps", of("eps", lambda eps: torch.nan)),
    "no-eps": ("eps", of("eps", lambda eps: None)),
    "activation": ("activation", of("activation", lambda name: "relu")),
}
MISTAKEN_OUTS = {
    "dtype": lambda x: x.to(FP32),
    "shape": lambda x: x[:1].clone(),
    "overlaps-itself": lambda x: x[:1].clone().expand_as(x),
    "overlaps-the-input": lambda x: x.transpose(2, 3),
    "no-tensor": lambda x: "out",
}
each_op = each("call", {"groupnorm": GROUPS, "channel_rmsnorm": CHANNELS})


def assert_refused(call, arguments, name):
    """With and without `out`, and with and without a gradient."""
    __tracebackhide__ = True
    trained = "bias" if name == "weight" else "weight"
    out = torch.zeros(call.shape, dtype=call.dtype, device=arguments[trained].device)
    for form in (arguments, {"out": out, **arguments}):
        for given in (form, with_leaves(form, [trained])):
            with pytest.raises(ValueError, match=rf"^{name} "):
                call.op(**given)
    assert not out.any()


@each_op
@pytest.mark.parametrize(("name", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_a_bad_argument(name, mistake, call, device):
    arguments = call.arguments(device)
    assert_refused(call, {**arguments, **mistake(arguments)}, name)


@each_op
@each("make", MISTAKEN_OUTS)
def test_a_bad_out(make, call, device):
    arguments = call.arguments(device)
    before = arguments["input"].clone()
    assert_refused(call, {**arguments, "out": make(arguments["input"])}, "out")
    assert_identical(arguments["input"], before)


@each_op
def test_a_parameter_on_another_device(call, cuda):
    arguments = call.arguments(cuda)
    assert_refused(call, {**arguments, "weight": arguments["weight"].cpu()}, "weight")


@pytest.mark.parametrize("count", [0, -2, 3, 16, 2.0, None])
def test_a_bad_number_of_groups(count, device):
    assert_refused(GROUPS, {**GROUPS.arguments(device), "num_groups": count}, "num_groups")


@pytest.mark.parametrize(
    ("name", "value"), [("eps_on", "norm"), ("rounding", "twice"), ("rounding", "narrow")]
)
def test_a_bad_option(name, value, device):
    assert_refused(CHANNELS, {**CHANNELS.arguments(device), name: value}, name)
