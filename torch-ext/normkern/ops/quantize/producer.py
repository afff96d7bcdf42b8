"""The two operators that every producer has, and the `Quantized` that is made of their results."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ..._codes.buffers import E8M0, Buffer
from ..._codes.encoding import SCHEMA, Encoding, Packed
from ..._dispatch import checks, define
from ..._dispatch.overlap import check_writes
from ..._ops import ops
from ...formats import Format
from ...quantized import Quantized
from .formulas import encode_into

Inputs = tuple[Any, ...]
Outputs = dict[str, Optional[Tensor]]


class Rows(NamedTuple):
    """What the CPU path quantises, and the values of the producer's `extras`."""

    rows: Tensor
    extras: dict[str, Tensor]


class Producer:
    """The operator `name` returns new tensors, and `name_out` fills those that it is given.

    Both take the producer's inputs and then the format. A subclass says what the inputs are.
    """

    inputs: str  # As in a schema. The first is the tensor that the rows come from.
    extras: tuple[str, ...] = ()  # The fields of `Quantized` that it fills after `block_scale`.

    def __init__(self, family: str, name: str) -> None:
        self._fields = ("data", "scale", "block_scale", *self.extras)
        kinds = ["Tensor", *["Tensor?"] * (len(self._fields) - 1)]
        self.new = define(
            family,
            f"{name}({self.inputs}, {SCHEMA}) -> ({', '.join(kinds)})",
            cpu=self._allocate_and_write,
            fake=self._allocate,
            gradient=None,
        )
        outputs = ", ".join(
            f"{kind.replace('Tensor', f'Tensor({alias}!)')} out_{field}"
            for kind, alias, field in zip(kinds, "abcdef", self._fields)
        )
        self.write = define(
            family,
            f"{name}_out({outputs}, {self.inputs}, {SCHEMA}) -> ()",
            cpu=self._write,
            fake=self._check_write,
            gradient=self._write_without_gradient,
        )
        self._operator = getattr(ops, name).default

    def describe(self, *inputs: Any) -> tuple[tuple[int, ...], dict[str, Buffer]]:
        """Checks the inputs. Returns the shape of the rows, and the buffers of the extras."""
        raise NotImplementedError

    def compute(self, *inputs: Any) -> Rows:
        raise NotImplementedError

    def reads(self, *inputs: Any) -> tuple[checks.Named, checks.Named]:
        """The inputs that an output may replace, and the other ones."""
        raise NotImplementedError

    def produce(self, inputs: Inputs, format: Format, out: Quantized | None) -> Quantized:
        if out is not None:
            return self.fill(inputs, format, out)
        packed = _pack(format)
        return _result(format, packed[0], *self.new(*inputs, *packed))

    def fill(
        self, inputs: Inputs, format: Format, out: Quantized | None, **given: Tensor
    ) -> Quantized:
        """Writes to the tensors in `given`, and to those of `out` or new ones for the rest."""
        try:
            return self._fill(inputs, format, out, given)
        except Exception:
            # Looking for a mistake only after a failure costs a good call nothing.
            checks.argument_types(self._operator, inputs)
            raise

    def _fill(
        self, inputs: Inputs, format: Format, out: Quantized | None, given: dict[str, Tensor]
    ) -> Quantized:
        packed = _pack(format)
        buffers = {k: v for k, v in self._buffers(*inputs, *packed).items() if k not in given}
        if out is None:
            outputs: Outputs = {k: buffer.allocate(inputs[0]) for k, buffer in buffers.items()}
        else:
            outputs = _tensors_of(out, format, buffers)
        outputs.update(given)

        written, blocks = dict(outputs), outputs.get("block_scale")
        if blocks is not None and blocks.dtype == E8M0 and torch.compiler.is_compiling():
            written["block_scale"] = codes = buffers["block_scale"].allocate(blocks)
            self.write(*map(written.get, self._fields), *inputs, *packed)
            blocks.view(torch.uint8).copy_(codes)
        else:
            self.write(*map(written.get, self._fields), *inputs, *packed)

        result = _result(format, packed[0], *map(outputs.get, self._fields))
        names = ("scale", "block_scale", "rms", "residual", "normed")
        if out is not None and all(getattr(out, name) is getattr(result, name) for name in names):
            return out if out.format == format else result
        return result

    def _buffers(self, *args: Any) -> dict[str, Buffer]:
        shape, extras = self.describe(*args[:-3])
        checks.has_device("scale", args[-3], args[0].device)
        return {**Encoding.unpack(*args[-3:]).buffers(shape), **extras}

    def _allocate(self, *args: Any) -> tuple[Tensor | None, ...]:
        tensors = {name: buffer.allocate(args[0]) for name, buffer in self._buffers(*args).items()}
        return tuple(map(tensors.get, self._fields))

    def _allocate_and_write(self, *args: Any) -> tuple[Tensor | None, ...]:
        outputs = self._allocate(*args)
        self._write(*outputs, *args)
        return outputs

    def _check_write(self, *args: Any) -> None:
        inputs = args[len(self._fields) :]
        self._buffers(*inputs)
        for name, tensor in zip(self._fields, args):
            checks.has_device(f"out.{name}", tensor, inputs[0].device)

    def _write_without_gradient(self, *args: Any) -> None:
        """Overwriting a tensor behind autograd's back would leave it with a wrong gradient."""
        outputs, inputs = args[: len(self._fields)], args[len(self._fields) :]
        for name, tensor in zip(self._fields, outputs):
            if tensor is not None and tensor.requires_grad:
                name = name if any(tensor is input for input in inputs) else f"out.{name}"
                raise ValueError(f"{name} requires a gradient, so a producer cannot write it")
        with torch.no_grad():
            self.write(*args)

    def _write(self, *args: Any) -> None:
        self._check_write(*args)
        outputs = dict(zip(self._fields, args))
        inputs, encoding = args[len(outputs) : -3], Encoding.unpack(*args[-3:])
        replaceable, others = self.reads(*inputs)
        named = {f"out.{name}": tensor for name, tensor in outputs.items()}
        check_writes(named, replaceable, {**others, "scale": encoding.given_scale})
        rows, extras = self.compute(*inputs)
        data, scale, block_scale = args[:3]
        encode_into(data, scale, block_scale, rows, encoding)
        for name in self.extras:
            if outputs[name] is not None:
                outputs[name].copy_(extras[name])


def _pack(format: Format, name: str = "format") -> Packed:
    if not isinstance(format, Format):
        raise ValueError(f"{name} must be FP8(), NVFP4(), MXFP8() or MXFP4(), not {format!r}")
    return format._pack()


def _result(format: Format, given_scale: Tensor | None, *tensors: Any) -> Quantized:
    data, scale, block_scale, *extras = tensors
    if block_scale is not None and block_scale.dtype == torch.uint8:
        block_scale = block_scale.view(E8M0)
    return Quantized(format, data, given_scale if scale is None else scale, block_scale, *extras)


def _tensors_of(out: Quantized, format: Format, buffers: dict[str, Buffer]) -> Outputs:
    if not isinstance(out, Quantized):
        raise ValueError(f"out must be a Quantized, not {type(out).__name__}")
    tensors = {name: getattr(out, name) for name in buffers}
    for name, buffer in buffers.items():
        if tensors[name] is not None or not buffer.optional:
            buffer.check(f"out.{name}", tensors[name])
    if out.format is not format and not _decodes(out.format, format):
        raise ValueError(f"out has the format {out.format}, which cannot decode {format}")
    return tensors


def _decodes(reader: Format, writer: Format) -> bool:
    """Whether rows that were written in one format have the same values in the other."""
    read, written = Encoding.unpack(*_pack(reader, "out.format")), Encoding.unpack(*writer._pack())
    a, b = read.given_scale, written.given_scale
    same_scale = a is b or (a is not None and b is not None and a.data_ptr() == b.data_ptr())
    return same_scale and all(
        getattr(read, name) == getattr(written, name)
        for name in ("scheme", "group_size", "swizzled")
    )
