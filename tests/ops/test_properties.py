"""Drawn calls of every op, forward and backward, against fp64 and among guard cells.

To repeat a failure, pass the `Call` that it prints to `check`, under the plan that it names.
"""

import pytest
import torch

import normkern as nk
from normkern.ops.quantize.elements import encode_e4m3, encode_e4m3fnuz

from . import bounds
from .backward import with_leaves
from .cases import format_on
from .compare import bits, named
from .placement import dirty, dirty_quantized, place
from .strategies import PRODUCERS, VLLM, draw_calls
from .unfused import unquantized_call
from .verdict import Verdict

SHARDS = 39  # Test items, for xdist to share out.
SHOWN_FAILURES = 5


@pytest.mark.parametrize("shard", range(SHARDS))
def test_drawn_calls(shard, device, use_plan, pytestconfig, record_property):
    count = len(range(shard, pytestconfig.getoption("cases"), SHARDS))
    if count == 0:
        pytest.skip("--cases leaves none for this shard")
    calls, failures = draw_calls(count, seed=shard), []
    assert len(calls) == count
    for call in calls:
        use_plan(call.plan)
        try:
            check(call, device)
        except (AssertionError, ValueError) as failure:
            failures.append(f"{failure}\n{call}")
        except Exception as error:  # After a CUDA error, the later cases would mean nothing.
            raise RuntimeError(f"in {call}") from error
    record_property("drawn cases", (device.type, len(calls), len(failures)))
    if failures:
        heading = f"{len(failures)} of {count} cases failed"
        pytest.fail("\n\n".join([heading, *failures[:SHOWN_FAILURES]]), pytrace=False)


def check(call, device):
    torch.default_generator.manual_seed(call.seed)
    dense = {name: values.make(device) for name, values in call.tensors.items()}
    placed = {name: place(dense[name], values.layout) for name, values in call.tensors.items()}
    verdict = Verdict()
    if call.op == VLLM:
        replaced = check_vllm_op(call, dense, placed, verdict)
    elif call.op in PRODUCERS:
        replaced = check_producer(call, dense, placed, verdict)
    else:
        replaced = check_differentiable(call, dense, placed, verdict)
    kept = dense.keys() - replaced
    verdict.identical({n: placed[n] for n in kept}, {n: dense[n] for n in kept}, "an argument")
    verdict.guards_intact({name: placed[name] for name in replaced})
    verdict.assert_passed()


# Each of these returns the names of the arguments that the call was asked to overwrite.


def check_differentiable(call, dense, placed, verdict):
    op, input = getattr(nk, call.op), dense["input"]
    dtype = call.options.get("out_dtype") or input.dtype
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
    verdict.within(result, model.results(), "forward")
    if call.out is not None:
        verdict.guards_intact(targets)

    if call.incoming:
        incoming = {n: place(v.make(input.device), v.layout) for n, v in call.incoming.items()}
        found = torch.autograd.grad(
            [result[name] for name in incoming],
            [arguments[name] for name in call.differentiated],
            list(incoming.values()),
        )
        verdict.within(dict(zip(call.differentiated, found)), model.gradients(incoming), "backward")
    return replaced


def check_producer(call, dense, placed, verdict):
    """Its bytes are those that the CPU encodes from the rows of the unquantised op."""
    op, format = getattr(nk, call.op), call.options["format"]
    options = {**call.options, "format": format_on(dense["input"].device, format)}
    allocated = op(**dense, **options)
    out, buffers = dirty_quantized(allocated, call.out.offset)
    filled = op(**placed, **options, out=out, **({"inplace": True} if call.inplace else {}))
    verdict.guards_intact(buffers)
    verdict.identical(named(filled), named(allocated), "strided and with out=")

    rows, found = {"out": dense["input"]}, named(allocated)
    if op is not nk.quantize:
        rows, model = checked_rows(*unquantized_call(op, **dense, **options), verdict)
        if op is nk.rmsnorm_quant:
            verdict.within({"rms": found.pop("rms")}, {"rms": model.variance.sqrt()}, "fused")
    expected = named(nk.quantize(rows["out"].cpu(), format))
    if "residual" in dense:
        expected["residual"] = rows["summed"]
    if options.get("keep_normed"):
        expected["normed"] = rows["out"]
    verdict.identical(found, expected, "fused")
    if call.inplace:
        verdict.identical({"sum": placed["residual"]}, {"sum": rows["summed"]}, "in place")
    return ["residual"] if call.inplace else []


def check_vllm_op(call, dense, placed, verdict):
    rows = checked_rows(nk.silu_and_mul, dense, verdict)[0]["out"]
    scale, dtype = torch.tensor([call.options["scale"]]), call.options["dtype"]
    out = dirty(rows.new_empty(rows.shape, dtype=dtype), call.out)
    nk.silu_and_mul_quant(out, placed["input"], scale.to(rows.device, non_blocking=True))
    encode = encode_e4m3 if dtype == torch.float8_e4m3fn else encode_e4m3fnuz
    expected = encode(rows.cpu().float() * scale.reciprocal())
    verdict.identical({"out": bits(out)}, {"out": expected}, "fused")
    verdict.guards_intact({"out": out})
    return []


def checked_rows(op, arguments, verdict):
    result = named(op(**arguments))
    model = bounds.model(op, arguments, result)
    verdict.within(result, model.results(), "unfused")
    return result, model
