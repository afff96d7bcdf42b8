"""A mixture of experts, beside the modules of transformers that it replaces."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normkern as nk
from benchmarks.accuracy import Accuracy
from benchmarks.case import Call, Case, Checker, as_tuple, compile_whole
from benchmarks.formats import Format, Packed
from benchmarks.inputs import Draw

MOST_TOKENS_FOR_BATCHED_MM = 16  # It copies an expert for each slot.
# In units of the dtype's epsilon, for each token. A result has been rounded up to ten times.
L2_LIMIT = 2.0
GPT_OSS_GATE: dict[str, Any] = {"gate": "even", "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}


class Model(NamedTuple):
    name: str
    hidden: int
    inner: int
    experts: int
    top: int

    def __str__(self) -> str:
        return self.name

    @property
    def is_gpt_oss(self) -> bool:
        """Its stacks are transposed and interleaved, and have biases."""
        return self.name.startswith("gpt-oss")


QWEN3 = Model("Qwen3-30B-A3B", hidden=2048, inner=768, experts=128, top=8)
GPT_OSS = Model("gpt-oss-20b", hidden=2880, inner=2880, experts=32, top=4)


@dataclass(frozen=True, kw_only=True)
class Experts(Case):
    """The inputs are the tokens, the two 16-bit stacks, and any biases. Quantising is not timed.

    A token's first columns are its logits. They all differ, so every router chooses alike.
    """

    name = "routed_experts"

    model: Model
    format: Format | None = None
    block: bool = False  # Whether the model's own router is timed too.

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        model, x = self.model, draw.rows(self.shape, self.dtype)
        x[:, : model.experts] = draw.angles((self.rows, model.experts)).argsort() / model.experts
        shapes = [(model.experts, *shape) for shape in self.matrix_shapes]
        if not model.is_gpt_oss:
            return x, *(draw.bias(shape, self.dtype) for shape in shapes)
        stacks = (draw.bias((count, width, rows), self.dtype).mT for count, rows, width in shapes)
        return x, *stacks, *(draw.bias(shape[:2], self.dtype) for shape in shapes)

    @property
    def matrix_shapes(self) -> tuple[tuple[int, int], ...]:
        return (2 * self.model.inner, self.width), (self.width, self.model.inner)

    @property
    def formula(self) -> Callable[..., Tensor]:
        def mix(x: Tensor, gate_up: Tensor, down: Tensor, *biases: Tensor) -> Tensor:
            (index, weights), total = self.routing(x), torch.zeros_like(x)
            for expert in index.unique().tolist():
                tokens, slots = (index == expert).nonzero().unbind(1)
                first, second = [bias[expert].to(x.dtype) for bias in biases] or (None, None)
                both = F.linear(x[tokens], self.as_held(gate_up[expert]).to(x.dtype), first)
                y = F.linear(self.gated(both), self.as_held(down[expert]).to(x.dtype), second)
                total[tokens] += y * weights[tokens, slots, None]
            return total

        return mix

    @property
    def bytes_read(self) -> int:
        """Each expert counts once, and as many count as random tokens hit on average."""
        model, size = self.model, self.dtype.itemsize
        hit = round(model.experts * (1 - (1 - model.top / model.experts) ** self.rows))
        row_bytes = self.format.row_bytes if self.format else lambda width: width * size
        bias = size if model.is_gpt_oss else 0
        expert = sum(rows * (row_bytes(width) + bias) for rows, width in self.matrix_shapes)
        return self.tensor_bytes + hit * expert

    def offers(self, implementation: str) -> bool:
        """A quantised cell is held against the stock code in the bf16 cell of its size."""
        is_plain = self.format is None
        return {
            "normkern": True,
            "copy": self.rows <= MOST_TOKENS_FOR_BATCHED_MM,
            "batched_mm": is_plain and self.rows <= MOST_TOKENS_FOR_BATCHED_MM,
            "grouped_mm": is_plain,
            "compile": is_plain and self.block and self.dtype == torch.bfloat16,
        }.get(implementation, False)

    def waits_for_gpu(self, implementation: str) -> bool:
        """PyTorch's grouped product is a loop over the experts, unless it has a kernel for them."""
        if implementation not in ("grouped_mm", "compile"):
            return False
        return self.dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] not in (9, 10)

    def routing(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, index = x[:, : self.model.experts].topk(self.model.top)
        return index, logits.softmax(-1)

    def gated(self, both: Tensor) -> Tensor:
        if not self.model.is_gpt_oss:
            gate, up = both.chunk(2, -1)
            return F.silu(gate) * up
        limit, alpha, offset = (GPT_OSS_GATE[name] for name in ("limit", "alpha", "up_offset"))
        gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        result: Tensor = gate * torch.sigmoid(gate * alpha) * (up + offset)
        return result

    def quantized(self, weight: Tensor) -> Any:
        if self.format is None:
            return weight
        # No value of the weight comes near one.
        scale = weight.new_full((1,), 1 / self.format.largest, dtype=torch.float32)
        return nk.quantize(weight, self.format.for_normkern(scale))

    def as_held(self, matrix: Tensor) -> Tensor:
        """The values that one expert's weight has in the format."""
        if self.format is None:
            return matrix
        codes = self.quantized(matrix)
        return self.format.decode(Packed(codes.data, codes.scale, codes.block_scale), matrix.shape)

    def checker(self, inputs: tuple[Tensor, ...]) -> Checker:
        expected = self.formula(self.rows_of(inputs[0]).double(), *inputs[1:])

        def check(result: Any) -> Accuracy:
            miss = self.rows_of(as_tuple(result)[0].view(self.shape)) - expected
            worst = float((miss.norm(dim=1) / expected.norm(dim=1)).max())
            error = float(miss.norm() / expected.norm())
            return Accuracy(worst <= L2_LIMIT * torch.finfo(self.dtype).eps, error)

        return check

    def normkern(self, x: Tensor, gate_up: Tensor, down: Tensor, *biases: Tensor) -> Call:
        options: dict[str, Any] = {}
        if self.model.is_gpt_oss:
            options = {"gate_up_bias": biases[0], "down_bias": biases[1], **GPT_OSS_GATE}
        experts = partial(
            nk.routed_experts,
            gate_up=self.quantized(gate_up),
            down=self.quantized(down),
            **options,
        )
        if not self.block:
            return partial(experts, x, *self.routing(x))
        block = self.stock_block("grouped_mm", x)
        block.experts.forward = experts
        return partial(block, x[None])

    def batched_mm(self, *inputs: Tensor) -> Call:
        return self.stock_call("batched_mm", *inputs)

    def grouped_mm(self, *inputs: Tensor) -> Call:
        return self.stock_call("grouped_mm", *inputs)

    def compile(self, *inputs: Tensor) -> Call:
        return partial(_compiled_call(), self.stock_block("grouped_mm", *inputs), inputs[0][None])

    def stock_call(self, implementation: str, x: Tensor, *weights: Tensor) -> Call:
        block = self.stock_block(implementation, x, *weights)
        return (
            partial(block, x[None]) if self.block else partial(block.experts, x, *self.routing(x))
        )

    def stock_block(self, implementation: str, x: Tensor, *weights: Tensor) -> Any:
        """Its router passes a token's first columns on as the logits."""
        model = self.model
        with torch.device("meta"):
            block = _empty_block(model, implementation)
        names = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
        for name, weight in zip(names, weights, strict=False):
            stored = weight.mT if model.is_gpt_oss and weight.dim() == 3 else weight
            setattr(block.experts, name, nn.Parameter(stored))
        router = block.router if model.is_gpt_oss else block.gate
        router.weight = nn.Parameter(torch.eye(model.experts, self.width).to(x))
        if model.is_gpt_oss:
            router.bias = nn.Parameter(x.new_zeros(model.experts))
        return block.requires_grad_(False).eval()


def _empty_block(model: Model, implementation: str) -> Any:
    shared = {
        "hidden_size": model.hidden,
        "num_experts_per_tok": model.top,
        "experts_implementation": implementation,
    }
    if model.is_gpt_oss:
        code = import_module("transformers.models.gpt_oss.modeling_gpt_oss")
        sizes = {"intermediate_size": model.inner, "num_local_experts": model.experts}
        return code.GptOssMLP(code.GptOssConfig(**sizes, **shared))
    code = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    sizes = {"moe_intermediate_size": model.inner, "num_experts": model.experts}
    return code.Qwen3MoeSparseMoeBlock(code.Qwen3MoeConfig(**sizes, **shared, norm_topk_prob=True))


@cache
def _compiled_call() -> Callable[..., Any]:
    return compile_whole(lambda block, x: block(x))
