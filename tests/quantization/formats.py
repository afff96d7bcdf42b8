"""The formats of `quantize_model`, and what a layer must compute, from their definitions."""

import copy
from typing import NamedTuple

import torch
from ops.reference import codes
from torch import nn

import normkern as nk

# Those in which inputs can be quantised too.
FORMATS = {
    "fp8": nk.FP8(),
    "fp8_groups": nk.FP8(group_size=128),
    "mxfp8": nk.MXFP8(),
    "nvfp4": nk.NVFP4(),
}


class Kind(NamedTuple):
    """The arguments that make one kind of layer."""

    format: nk.formats.Format
    weight_only: bool

    def layer(self, linear):
        return nk.QuantizedLinear(linear, self.format, weight_only=self.weight_only)

    def quantize(self, model):
        return nk.quantize_model(model, self.format, weight_only=self.weight_only)


WEIGHT_FORMATS = {**FORMATS, "mxfp4": nk.MXFP4()}
KINDS = {name: Kind(format, False) for name, format in FORMATS.items()}
KINDS |= {f"{name}_weight_only": Kind(format, True) for name, format in WEIGHT_FORMATS.items()}
# Neither fills its last tile of swizzled scales.
IN, OUT = 384, 48


def has_product(format):
    capability = torch.cuda.get_device_capability()
    if format == nk.FP8():
        return capability >= (8, 9)
    return capability == (9, 0) if isinstance(format, nk.FP8) else capability >= (10, 0)


def uneven(*shape, dtype=torch.bfloat16, device="cpu"):
    """Every row and every run of 16 columns has a size of its own, and so a scale of its own."""
    sizes = torch.randn(*shape[:-1], shape[-1] // 16).exp2().repeat_interleave(16, -1)
    return (torch.randn(shape) * sizes).to(device, dtype)


def linear(dtype=torch.bfloat16, device="cpu", bias=True):
    layer = nn.Linear(IN, OUT, bias=bias)
    layer.weight.copy_(uneven(OUT, IN) / 32)
    if bias:
        layer.bias.normal_()
    return layer.to(device, dtype)


def values(quantized):
    return codes.elements(quantized) * codes.element_scales(quantized)


def stored_weight(state, format):
    """Reads a layer's state dict as the manual describes it, in fp64."""
    tensors = (state.get(name) for name in ("weight", "weight_scale", "weight_block_scale"))
    return values(nk.Quantized(format, *tensors))


def stored_stack(state, projection, format):
    """Reads one projection of a module of experts as the manual describes it, in fp64."""
    data, scale, blocks = (
        state.get(f"{projection}_{name}") for name in ("codes", "scale", "block_scale")
    )
    if isinstance(format, (nk.FP8, nk.MXFP8)):
        data = data.view(torch.float8_e4m3fn)
    if blocks is not None:
        blocks = blocks.view(torch.float8_e4m3fn if format == nk.NVFP4() else torch.float8_e8m0fnu)
    return values(nk.Quantized(format, data, scale, blocks))


@torch.no_grad()
def decoded_twin(stock, quantized, report, format):
    """A copy of the stock model, with the values that the quantised one has stored."""
    twin = copy.deepcopy(stock)
    for name in report.quantized:
        state = quantized.get_submodule(name).state_dict()
        twin.get_submodule(name).weight.copy_(stored_weight(state, format))
    for name in report.experts:
        state, experts = quantized.get_submodule(name).state_dict(), twin.get_submodule(name)
        for projection in ("gate_up", "down"):
            stack = stored_stack(state, projection, format)
            is_transposed = getattr(experts, "is_transposed", False)
            getattr(experts, f"{projection}_proj").copy_(stack.mT if is_transposed else stack)
    return twin


def exact_result(layer, x, format):
    state = layer.state_dict()
    rows = x.cpu().double() if layer.weight_only else values(nk.quantize(x.cpu(), format))
    product = rows @ stored_weight(state, format).T
    return product + state["bias"].cpu().double() if "bias" in state else product


def relative_error(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def assert_rounds(actual, exact):
    """Within one rounding to bf16 at its worst, which is about two and a half average ones."""
    assert actual.shape == exact.shape
    assert relative_error(actual, exact) <= 2**-8


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for name, ours in actual.items():
        theirs = expected[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        assert torch.equal(*(t.cpu().flatten().view(torch.uint8) for t in (ours, theirs))), name
