"""The cells of the benchmark, by suite."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks.case import Case
from benchmarks.formats import Format
from benchmarks.ops.activation import Activation
from benchmarks.ops.add_rmsnorm import AddRMSNorm
from benchmarks.ops.backward import Backward
from benchmarks.ops.channels import ChannelRMSNorm, GroupNorm, MovedRMSNorm
from benchmarks.ops.experts import GPT_OSS, QWEN3, Experts, Model
from benchmarks.ops.gated import Gated
from benchmarks.ops.host import WithBackward, WithGradient
from benchmarks.ops.layernorm import AddLayerNorm, LayerNorm
from benchmarks.ops.linear import LARGE_WEIGHTS, Linear
from benchmarks.ops.modulate import Modulate, ScaledAdd
from benchmarks.ops.modulated import Modulated
from benchmarks.ops.quantize import ActivationQuant, LayerNormQuant, Quantize, RMSNormQuant
from benchmarks.ops.rmsnorm import RMSNorm
from benchmarks.ops.rope import RMSNormRope, Rope

LARGE_BYTES = 512 * 2**20

# The hidden and MLP widths of the quantising suites.
HIDDEN, MLP = 7168, 14336

PREFILL = 8192  # The tokens on which a whole block of experts is timed.

FP8_STATIC = Format("fp8", static=True)
FP8_ROW = Format("fp8")
FP8_GROUP = Format("fp8", group=128)
NVFP4_ROW = Format("nvfp4")
NVFP4_WEIGHT = Format("nvfp4", static=True, swizzled=True)
FORMATS = (
    FP8_STATIC,
    FP8_ROW,
    FP8_GROUP,
    Format("fp8", group=64, power_of_two=True),
    Format("mxfp8"),
    NVFP4_ROW,
    NVFP4_WEIGHT,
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
# [N, K] of the queries and the output, of the keys and values, and of the MLP.
QWEN3_WEIGHTS = ((2048, 2048), (1024, 2048), (6144, 2048), (2048, 6144))
LLAMA_WEIGHTS = ((4096, 4096), (1024, 4096), *LARGE_WEIGHTS)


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


def trained(*cases: Case) -> list[Case]:
    """Each case and its backward pass."""
    return [each for case in cases for each in (case, Backward.of(case))]


def in_both_layouts(*cases: GroupNorm | ChannelRMSNorm) -> list[Case]:
    return [each for case in cases for each in (case, replace(case, channels_last=True))]


def modulation(op: type[Modulate | ScaledAdd]) -> list[Case]:
    return [
        # FLUX: a few tokens, its text, one image, and a batch of them.
        *(op((1, tokens, 3072)) for tokens in (32, 512)),
        *trained(op((1, 4608, 3072)), op((8, 4608, 3072))),
        # Wan 1.3B: a short clip, and 81 frames with guidance.
        op((1, 7800, 1536), parameter_dtype=torch.float32),
        *trained(op((2, 32760, 1536), parameter_dtype=torch.float32)),
        # LTX-Video, with a timestep for each token.
        op((1, 5280, 2048), per_token=True),
        *trained(op((6, 5280, 2048), per_token=True)),
    ]


def products(
    weights: Sequence[tuple[int, int]],
    counts: Sequence[int],
    formats: Sequence[Format] = (FP8_ROW, NVFP4_WEIGHT),
) -> list[Case]:
    return [
        Linear((rows, n), k=k, format=format)
        for n, k in weights
        for format in formats
        for rows in counts
    ]


def mixtures(model: Model, in_4_bits: Format) -> list[Case]:
    return [
        Experts((tokens, model.hidden), model=model, format=format, block=tokens == PREFILL)
        for tokens in (1, 16, 256, PREFILL)
        for format in (None, FP8_ROW, in_4_bits)
    ]


# Each model's conventions. Its shapes are [batch, tokens, heads, head width].
flux_rope = partial(Rope, pairing="adjacent", table_dtype=torch.float32)
flux_qk = partial(RMSNormRope, pairing="adjacent", table_dtype=torch.float32)
wan_qk = partial(flux_qk, across_heads=True, tables="strided")
ltx_qk = partial(flux_qk, across_heads=True, tables="per_head")
gpt_oss_gate = partial(Activation, gate="even", limit=7.0, alpha=1.702, up_offset=1.0)

HOST_RMSNORM = RMSNorm((1, 4096), host_time=True)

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
    "host": [
        HOST_RMSNORM,
        *(op((1, 4096), host_time=True) for op in (AddRMSNorm, LayerNorm)),
        RMSNormQuant((1, 4096), host_time=True, format=FP8_ROW),
        WithGradient.of(HOST_RMSNORM),
        WithBackward.of(HOST_RMSNORM),
    ],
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
    "rope": [
        # Llama-8B's query and key heads, alone and in its fused projection.
        *(Rope((1, tokens, 40, 128)) for tokens in (1, 32)),
        *trained(Rope((1, 2048, 40, 128)), Rope((6, 4096, 40, 128))),
        Rope((6, 4096, 40, 128), layout="qkv", inplace=True),
        # gpt-oss, and GLM-4.5, which turns half of each head.
        *trained(Rope((6, 4096, 72, 64), tables="half")),
        Rope((2, 4096, 104, 128), rotary_dim=64),
        # FLUX, and Qwen-Image.
        flux_rope((1, 4608, 24, 128)),
        *trained(flux_rope((8, 4608, 24, 128))),
        flux_rope((8, 4096, 24, 128), tables="half"),
    ],
    "rmsnorm_rope": [
        # Qwen3-8B's queries in a fused projection, and Qwen3-1.7B's from their own.
        *(RMSNormRope((1, tokens, 32, 128), layout="qkv") for tokens in (1, 32, 2048)),
        *trained(RMSNormRope((6, 4096, 32, 128), layout="qkv"), RMSNormRope((4, 2048, 16, 128))),
        flux_qk((1, 4608, 24, 128)),
        flux_qk((8, 4608, 24, 128)),
        # OLMo 2 7B in decode, Wan 1.3B and 14B, and LTX-Video.
        RMSNormRope((1, 1, 32, 128), across_heads=True, table_dtype=torch.float32),
        wan_qk((1, 7800, 12, 128)),
        *trained(wan_qk((2, 32760, 12, 128))),
        wan_qk((1, 32760, 40, 128)),
        ltx_qk((4, 5280, 32, 64)),
    ],
    "act_and_mul": [
        # The experts of gpt-oss, four for each token, and of Qwen3-30B-A3B, eight.
        *(gpt_oss_gate((rows, 2880)) for rows in (4, 128)),
        *trained(gpt_oss_gate((2048, 2880)), gpt_oss_gate((24576, 2880))),
        Activation((8, 768)),
        *trained(Activation((98304, 768))),
        # DeepSeek V4's limit, SDXL's GEGLU, and diffusers' SwiGLU at Mochi's width.
        Activation((49152, 2048), limit=10.0),
        Activation((2048, 5120), activation="gelu", gate="second"),
        *trained(Activation((32768, 2560), activation="gelu", gate="second")),
        Activation((11130, 8192), gate="second"),
    ],
    "modulate": modulation(Modulate),
    "scaled_add": modulation(ScaledAdd),
    "groupnorm": [
        # The largest and the smallest input of FLUX's VAE at 1024².
        *in_both_layouts(GroupNorm((1, 256, 1024, 1024)), GroupNorm((1, 512, 128, 128))),
        # Those of SDXL's UNet.
        *trained(*in_both_layouts(GroupNorm((2, 960, 128, 128)))),
        *trained(GroupNorm((2, 640, 32, 32))),
        GroupNorm((2, 640, 32, 32), channels_last=True),
    ],
    "channel_rmsnorm": [
        # The largest and the smallest input of Wan's VAE at 480x832.
        *in_both_layouts(ChannelRMSNorm((1, 96, 4 * 480, 832), wan=True)),
        *in_both_layouts(ChannelRMSNorm((1, 384, 60, 104), wan=True)),
        # Those of LTX-Video's, and the widest of LTX-2's.
        *in_both_layouts(ChannelRMSNorm((1, 128, 121 * 120, 176))),
        ChannelRMSNorm((1, 512, 16 * 15, 22)),
        ChannelRMSNorm((1, 1024, 16 * 16, 24)),
        MovedRMSNorm((1, 121 * 120 * 176, 128)),
        MovedRMSNorm((1, 16 * 15 * 22, 512)),
    ],
    "linear": [
        *products((*QWEN3_WEIGHTS, *LLAMA_WEIGHTS), (1, 8, 16, 64)),
        # On both sides of where PyTorch's matmul takes over, and a prefill.
        *products((QWEN3_WEIGHTS[2], LARGE_WEIGHTS[0]), (128, 256, 512, 2048)),
        *products(LARGE_WEIGHTS[1:], (2048,)),
        *products(LARGE_WEIGHTS[:1], (1, 16), (Format("mxfp8"), Format("mxfp4"))),
        *(Linear((rows, 14336), k=4096, format=FP8_ROW, fp8_input=True) for rows in (1, 16)),
    ],
    "experts": [
        *mixtures(QWEN3, NVFP4_WEIGHT),
        *mixtures(GPT_OSS, Format("mxfp4", swizzled=True)),
        # These come last, since their peer needs the profiler, which slows later launches.
        *(
            Experts((PREFILL, model.hidden), dtype=torch.float16, model=model, block=True)
            for model in (QWEN3, GPT_OSS)
        ),
    ],
}
