"""The cells of the benchmark, by suite."""

from dataclasses import replace

import torch

from benchmarks.case import Case
from benchmarks.formats import Format
from benchmarks.ops.activation import Activation
from benchmarks.ops.add_rmsnorm import AddRMSNorm
from benchmarks.ops.backward import Backward
from benchmarks.ops.gated import Gated
from benchmarks.ops.layernorm import AddLayerNorm, LayerNorm
from benchmarks.ops.modulated import Modulated
from benchmarks.ops.quantize import ActivationQuant, LayerNormQuant, Quantize, RMSNormQuant
from benchmarks.ops.rmsnorm import RMSNorm

LARGE_BYTES = 512 * 2**20

# The hidden and MLP widths of the quantising suites.
HIDDEN, MLP = 7168, 14336

FP8_STATIC = Format("fp8", static=True)
FP8_ROW = Format("fp8")
FP8_GROUP = Format("fp8", group=128)
NVFP4_ROW = Format("nvfp4")
FORMATS = (
    FP8_STATIC,
    FP8_ROW,
    FP8_GROUP,
    Format("fp8", group=64, power_of_two=True),
    Format("mxfp8"),
    NVFP4_ROW,
    Format("nvfp4", static=True, swizzled=True),
    Format("mxfp4"),
)

GB10_SHAPES = (
    (1, 1024, 2048),
    (2, 1024, 2048),
    (4, 1024, 2048),
    (1, 4096, 2048),
    (2, 4096, 3072),
    (1, 8192, 2048),
    (4, 4096, 3072),
)
EVEN_WIDTHS = sorted([2**power for power in range(6, 17)] + [96, 768, 3072, 5120, 7168, 12288])
ODD_WIDTHS = (127, 1001, 4097, 12289)


def large(case: Case, *, backward: bool = False) -> Case:
    """`case`, or its backward pass, with the first dimension grown to move about 512 MiB."""

    def sized(first: int) -> Case:
        forward = replace(case, shape=(first, *case.shape[1:]))
        return Backward.of(forward) if backward else forward

    step = 64
    bytes_per_step = sized(2 * step).bytes_moved - sized(step).bytes_moved
    return sized(step * round(LARGE_BYTES / bytes_per_step))


def rmsnorm_quant(rows: int, format: Format) -> Case:
    # The models that use NVFP4 with a scale for each row keep their norm weights in fp32.
    weight_dtype = torch.float32 if format == NVFP4_ROW else torch.bfloat16
    return RMSNormQuant((rows, HIDDEN), format=format, weight_dtype=weight_dtype)


SUITES: dict[str, list[Case]] = {
    "gb10": [RMSNorm(shape) for shape in GB10_SHAPES],
    "decode": [
        *(RMSNorm((rows, width)) for width in (2048, 4096, 8192) for rows in (1, 8, 32, 256)),
        *(RMSNorm((rows, HIDDEN)) for rows in (1, 32, 128)),
    ],
    "widths": [
        *(large(RMSNorm((1, width))) for width in (*EVEN_WIDTHS, *ODD_WIDTHS)),
        large(RMSNorm((1, 4096), dtype=torch.float16)),
        *(large(RMSNorm((1, width), dtype=torch.float32)) for width in (1024, 8192)),
        *(large(RMSNorm((1, width), layout="misaligned")) for width in (128, 4096)),
    ],
    "qkv": [RMSNorm((tokens, 32, 128), layout="qkv") for tokens in (1, 32, 32768)],
    "residual": [
        *(AddRMSNorm((rows, 4096), inplace=True) for rows in (1, 32)),
        large(AddRMSNorm((1, 4096))),
        large(AddRMSNorm((1, 4096), inplace=True)),
        large(AddRMSNorm((1, 4096), residual_dtype=torch.float32)),
        large(AddRMSNorm((1, HIDDEN), residual_dtype=torch.float32, inplace=True)),
    ],
    "million": [RMSNorm((1, 1_000_000, 4096), inplace=True)],
    "host": [op((1, 4096), host_time=True) for op in (RMSNorm, AddRMSNorm, LayerNorm)],
    "rmsnorm_quant": [
        *(rmsnorm_quant(1, format) for format in (FP8_ROW, FP8_GROUP)),
        *(rmsnorm_quant(n, format) for format in (FP8_STATIC, NVFP4_ROW) for n in (1, 32, 1024)),
        *(rmsnorm_quant(16384, format) for format in FORMATS),
    ],
    "activation": [
        *(Activation((rows, MLP)) for rows in (1, 32, 1024, 16384)),
        large(Activation((1, MLP), activation="gelu")),
        large(Activation((1, MLP), activation="gelu_tanh", two_tensors=True)),
    ],
    "activation_quant": [
        *(ActivationQuant((rows, MLP), format=FP8_STATIC) for rows in (1, 32, 1024, 16384)),
        *(ActivationQuant((rows, MLP), format=NVFP4_ROW) for rows in (1, 32)),
        *(ActivationQuant((8192, MLP), format=format) for format in FORMATS[1:]),
    ],
    "quantize": [
        Quantize((1, HIDDEN), format=FP8_ROW),
        *(Quantize((16384, HIDDEN), format=format) for format in FORMATS),
    ],
    "layernorm": [
        LayerNorm((rows, width)) for width in (4096, 8192) for rows in (512, 1024, 2048, 4096)
    ],
    "norms": [
        *(large(LayerNorm((1, width))) for width in (1024, 4096, 8192)),
        large(AddLayerNorm((1, 4096))),
        *(LayerNormQuant((16384, HIDDEN), format=format) for format in (FP8_ROW, NVFP4_ROW)),
        Modulated((4, 10240, 3072), norm="layernorm"),
        Modulated((4, 16384, 2048), norm="rmsnorm"),
        large(Gated((1, 128))),
        large(Gated((1, 4096), activation="sigmoid")),
        large(Gated((1, 4096), gate_first=True)),
    ],
    "backward": [
        *(large(RMSNorm((1, width)), backward=True) for width in (128, 1024, 4096, 8192)),
        large(AddRMSNorm((1, 4096)), backward=True),
        large(LayerNorm((1, 4096)), backward=True),
        large(Gated((1, 128)), backward=True),
        large(Activation((1, MLP)), backward=True),
    ],
}
