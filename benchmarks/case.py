"""What the benchmark needs to know about an op."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from benchmarks.accuracy import ELEMENT_LIMIT, Accuracy, compare, sample_rows
from benchmarks.inputs import Draw

PEERS_OF_PRODUCTS = ("scaled_mm", "tinygemm", "humming", "gemlite")
STOCK_EXPERTS = ("batched_mm", "grouped_mm")  # The two fast paths of transformers.
PEERS = ("pytorch", "compile", "flashinfer", "quack", "liger", *PEERS_OF_PRODUCTS, *STOCK_EXPERTS)
IMPLEMENTATIONS = ("normkern", "copy", "unfused", "eager", *PEERS)
EPS = 1e-6

Call = Callable[[], Any]
Checker = Callable[[Any], Accuracy]

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Pieces:
    """A result that a peer returns in parts. Only the check joins them, so that is not timed."""

    parts: tuple[Tensor, ...]
    dim: int


@dataclass(frozen=True)
class Case(ABC):
    """One op at one shape: a line of the table.

    A subclass has a method for each library that has the op, named as in `IMPLEMENTATIONS`. It
    takes the inputs, does whatever should not be timed, and returns the call to time.
    """

    name: ClassVar[str]
    outputs: ClassVar[int] = 1
    constants: ClassVar[int] = 0  # how many of the last inputs get no gradient
    row_dims: ClassVar[int] = 1  # how many of the last dimensions the check keeps together
    element_limit: ClassVar[float] = ELEMENT_LIMIT
    without_backward: ClassVar[tuple[str, ...]] = ("flashinfer",)
    built_by_nvcc: ClassVar[tuple[str, ...]] = ()  # peers whose first call builds all their kernels

    shape: tuple[int, ...]  # of the result
    _: KW_ONLY
    dtype: torch.dtype = torch.bfloat16
    host_time: bool = False

    @abstractmethod
    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        """Fresh random arguments."""

    @property
    @abstractmethod
    def formula(self) -> Callable[..., Any]:
        """The op as a model would write it. On fp64 inputs it is the reference."""

    @property
    @abstractmethod
    def bytes_read(self) -> int:
        """The size of the inputs."""

    @property
    def bytes_written(self) -> int:
        return self.tensor_bytes

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written

    @property
    def bytes_moved_backward(self) -> int:
        """The inputs and the incoming gradient are read; each input's gradient is written."""
        return 2 * self.bytes_read + self.bytes_written

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def tensor_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def compiled_for(self) -> Hashable:
        """The cells of an op that agree in this share a peer's compiled kernel."""
        return self.width, self.dtype

    @property
    def label(self) -> str:
        """The op, its shape and each option that is not at its default."""
        words = [self.name, "x".join(map(str, self.shape))]
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if value == field.default:
                continue
            if isinstance(value, torch.dtype):
                words.append(field.name.removesuffix("dtype") + _DTYPE_NAMES[value])
            elif type(value) in (int, float):
                words.append(f"{field.name}={value:g}")
            else:
                words.append(field.name if value is True else str(value))
        return " ".join(words)

    def like_result(self, draw: Draw) -> Tensor:
        """A random tensor with the result's shape and layout."""
        return draw.rows(self.shape, self.dtype)

    def offers(self, implementation: str) -> bool:
        if implementation == "copy":
            return not self.host_time
        return hasattr(self, implementation)

    def waits_for_gpu(self, implementation: str) -> bool:
        """Such a call cannot be captured, so the profiler adds up its kernels' times instead."""
        return False

    def bind(self, implementation: str, inputs: tuple[Tensor, ...]) -> Call:
        call: Call = getattr(self, implementation)(*inputs)
        return call

    def eager(self, *inputs: Tensor) -> Call:
        return partial(self.formula, *inputs)

    def compile(self, *inputs: Tensor) -> Call:
        return partial(_compiled(self), *inputs)

    def checker(self, inputs: tuple[Tensor, ...]) -> Checker:
        """Works out the right answer now, because the call may overwrite its inputs."""
        expected = as_tuple(self.formula(*self.sample(inputs)))

        def check(result: Any) -> Accuracy:
            # Some peers return their row statistics too, and some want their rows flattened.
            results = [tensor.view(self.shape) for tensor in as_tuple(result)[: self.outputs]]
            return compare([self.rows_of(each) for each in results], expected, self.element_limit)

        return check

    def sample(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The rows that are checked, in fp64."""
        return tuple(self.rows_of(tensor).double() for tensor in tensors)

    def rows_of(self, tensor: Tensor) -> Tensor:
        return sample_rows(tensor, self.shape, self.row_dims)


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    if isinstance(result, Pieces):
        return (torch.cat(result.parts, result.dim),)
    return result if isinstance(result, tuple) else (result,)


def widen(tensor: Tensor) -> Tensor:
    """A model's `.float()`, except that the fp64 reference stays in fp64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


@cache
def _compiled(case: Case) -> Callable[..., Any]:
    return compile_whole(case.formula)


def compile_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    # Imported late: they take seconds, which a run without this peer should not pay.
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    # One formula is compiled for many shapes.
    dynamo_config.recompile_limit = dynamo_config.accumulated_recompile_limit = 4096
    # The same backward is run many times, so it must not overwrite what the forward saved.
    autograd_config.donated_buffer = False
    # The workers already fill the cores, and a pool of compilers would disturb the host timings.
    inductor_config.compile_threads = 1
    return torch.compile(function, fullgraph=True, dynamic=False)
