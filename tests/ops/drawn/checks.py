"""Checks a call from `strategies.py`, forward and backward, against fp64 and among guard cells."""

from __future__ import annotations

import torch

import normkern as nk
from normkern.ops.quantize.elements import encode_e4m3, encode_e4m3fnuz
from ops.reference import bounds
from ops.reference.unfused import unquantized_call
from ops.support.backward import with_leaves
from ops.support.checklist import Checklist
from ops.support.compare import bits, named
from ops.support.formats import format_on
from ops.support.placement import dirty, dirty_quantized, place

from .draws import Draws
from .strategies import QUANTIZING, VLLM, calls


def check(call, device):
    torch.default_generator.manual_seed(call.seed)
    dense = {name: values.make(device) for name, values in call.tensors.items()}
    placed = {name: place(dense[name], values.layout) for name, values in call.tensors.items()}
    checklist = Checklist()
    if call.op == VLLM:
        replaced = check_vllm_op(call, dense, placed, checklist)
    elif call.op in QUANTIZING:
        replaced = check_producer(call, dense, placed, checklist)
    else:
        replaced = check_differentiable(call, dense, placed, checklist)
    kept = dense.keys() - replaced
    checklist.identical({n: placed[n] for n in kept}, {n: dense[n] for n in kept}, "an argument")
    checklist.guards_intact({name: placed[name] for name in replaced})
    checklist.assert_passed()


# Each of these returns the names of the arguments that the call was asked to overwrite.


def check_differentiable(call, dense, placed, checklist):
    op, input = getattr(nk, call.op), dense["input"]
    dtype = call.result_dtype()
    arguments = with_leaves({**placed, **call.options}, call.differentiated)
    targets, replaced = {}, []
    if call.inplace and "residual" in dense:
        arguments["inplace"], replaced = True, ["input", "residual"]
        targets = {"out": placed["input"], "summed": placed["residual"]}
    elif call.inplace:
        arguments["out"], replaced = placed["input"], ["input"]
        targets = {"out": placed["input"]}
    elif call.out is not None:
        packed = op in bounds.ACTIVATIONS and "up" not in dense
        like = input.chunk(2, -1)[0] if packed else input
        arguments["out"] = dirty(like.new_empty(like.shape, dtype=dtype), call.out)
        targets = {"out": arguments["out"]}

    result = {**named(op(**arguments)), **targets}
    assert result["out"].dtype == dtype
    model = bounds.model(op, {**dense, **call.options}, result)
    checklist.within(result, model.results(), "forward")
    if call.out is not None:
        checklist.guards_intact(targets)

    if call.incoming:
        incoming = {n: place(v.make(input.device), v.layout) for n, v in call.incoming.items()}
        found = torch.autograd.grad(
            [result[name] for name in incoming],
            [arguments[name] for name in call.differentiated],
            list(incoming.values()),
        )
        checklist.within(
            dict(zip(call.differentiated, found)), model.gradients(incoming), "backward"
        )
    return replaced


def check_producer(call, dense, placed, checklist):
    """Its bytes are those that the CPU encodes from the rows of the unquantised op."""
    op, format = getattr(nk, call.op), call.options["format"]
    options = {**call.options, "format": format_on(dense["input"].device, format)}
    allocated = op(**dense, **options)
    out, buffers = dirty_quantized(allocated, call.out.offset)
    filled = op(**placed, **options, out=out, **({"inplace": True} if call.inplace else {}))
    checklist.guards_intact(buffers)
    checklist.identical(named(filled), named(allocated), "strided and with out=")

    rows, found = {"out": dense["input"]}, named(allocated)
    if op is not nk.quantize:
        rows, model = checked_rows(*unquantized_call(op, **dense, **options), checklist)
        if op is nk.rmsnorm_quant:
            checklist.within({"rms": found.pop("rms")}, {"rms": model.variance.sqrt()}, "fused")
    expected = named(nk.quantize(rows["out"].cpu(), format))
    if "residual" in dense:
        expected["residual"] = rows["summed"]
    if options.get("keep_normed"):
        expected["normed"] = rows["out"]
    checklist.identical(found, expected, "fused")
    if call.inplace:
        checklist.identical({"sum": placed["residual"]}, {"sum": rows["summed"]}, "in place")
    return ["residual"] if call.inplace else []


def check_vllm_op(call, dense, placed, checklist):
    rows = checked_rows(nk.silu_and_mul, dense, checklist)[0]["out"]
    scale, dtype = torch.tensor([call.options["scale"]]), call.options["dtype"]
    out = dirty(rows.new_empty(rows.shape, dtype=dtype), call.out)
    nk.silu_and_mul_quant(out, placed["input"], scale.to(rows.device, non_blocking=True))
    encode = encode_e4m3 if dtype == torch.float8_e4m3fn else encode_e4m3fnuz
    expected = encode(rows.cpu().float() * scale.reciprocal())
    checklist.identical({"out": bits(out)}, {"out": expected}, "fused")
    checklist.guards_intact({"out": out})
    return []


def checked_rows(op, arguments, checklist):
    result = named(op(**arguments))
    model = bounds.model(op, arguments, result)
    checklist.within(result, model.results(), "unfused")
    return result, model


ROW_DRAWS = Draws(lambda device: calls(), check, shards=39)
