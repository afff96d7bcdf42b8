"""What programs that were written for 0.1.0 rely on: its names and its pickles."""

import importlib
from pathlib import Path

import pytest
import torch

import normkern as nk

FORMATS = ["FP8", "MXFP4", "MXFP8", "NVFP4"]
RELEASED_ALL = [
    *FORMATS,
    *("add_layernorm", "add_rmsnorm", "gated_rmsnorm", "inplace_rms_norm", "layernorm", "rmsnorm"),
    *("gelu_and_mul", "silu_and_mul"),
    *("act_and_mul_quant", "layernorm_quant", "quantize", "rmsnorm_quant", "silu_and_mul_quant"),
    *("Quantized", "doctor", "layers", "patch", "patch_rmsnorm", "unpatch"),
]
RELEASED_LAYERS = ["LayerNorm", "RMSNorm", "RMSNormGated", "RMSNormZeroCentered", "SiluAndMul"]

# Written by 0.1.0 with `torch.save`. "results" has, for each format below,
# `rmsnorm_quant(**arguments, format=format, keep_normed=True)`, and "decoded" its `dequantize()`.
SAVED = Path(__file__).with_name("quantized_0.1.0.pt")
SAVED_FORMATS = {
    "fp8-static": nk.FP8(scale=torch.tensor([0.03])),
    "fp8-rows": nk.FP8(),
    "fp8-groups": nk.FP8(group_size=64, power_of_two=True, scale_layout="row", pad_rows_to=4),
    "fp8-column-major": nk.FP8(group_size=64),
    "nvfp4": nk.NVFP4(divisor=1344.0),
    "nvfp4-static": nk.NVFP4(scale=torch.tensor([0.011]), swizzled=True),
    "mxfp8": nk.MXFP8(),
    "mxfp4": nk.MXFP4(swizzled=True),
}


def test_a_star_import_has_the_released_names():
    names = {}
    exec("from normkern import *", names)
    assert set(RELEASED_ALL) <= set(names)


def test_the_layers_keep_their_names():
    layers = importlib.import_module("normkern.layers")
    for name in RELEASED_LAYERS:
        assert issubclass(getattr(layers, name), torch.nn.Module), name


def test_patching_keeps_its_names():
    patching = importlib.import_module("normkern.patching")
    for name in ("patch", "patch_rmsnorm", "unpatch"):
        assert getattr(patching, name) is getattr(nk, name), name
    assert isinstance(patching.patch(torch.nn.RMSNorm(8)), patching.Report)


def contents(value):
    """Every attribute of a `Quantized` or a format, in a form that `==` compares in full."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.stride(), value.contiguous().view(torch.uint8).tolist()
    if isinstance(value, (nk.Quantized, nk.formats.Format)):
        return type(value), {name: contents(field) for name, field in vars(value).items()}
    return value


@pytest.mark.parametrize("name", SAVED_FORMATS)
def test_a_released_pickle_loads_whole(name):
    saved = torch.load(SAVED, weights_only=False)
    loaded, arguments = saved["results"][name], {**saved["arguments"], "keep_normed": True}
    expected = contents(nk.rmsnorm_quant(**arguments, format=SAVED_FORMATS[name]))
    assert contents(loaded) == expected
    assert torch.equal(loaded.dequantize(), saved["decoded"][name])

    loaded.data.view(torch.uint8).zero_()
    assert nk.rmsnorm_quant(**arguments, format=loaded.format, out=loaded) is loaded
    assert contents(loaded) == expected
