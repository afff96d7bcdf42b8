"""The kernel that writes a format's codes also writes its scales and its padding."""

import functools
import itertools

import torch

import normkern as nk
from ops.support.compare import assert_identical, bits
from ops.support.formats import ALL_FORMATS, ROW_PADDED_FORMATS, SWIZZLED_FORMATS, widths_for
from ops.support.marks import each
from ops.support.placement import GUARD_BYTE, dirty_quantized
from ops.support.probes import capture, count_launches

from .cases import PRODUCERS, RMSNORM_QUANT


@each("format", ALL_FORMATS)
def test_scales_and_padding_take_no_launch_of_their_own(format, cuda):
    for name, case in PRODUCERS.items():
        call = functools.partial(case.op, **case.but(format=format).arguments((33, 384), cuda))
        assert count_launches(call) == 1, name


@each("format", {**SWIZZLED_FORMATS, **ROW_PADDED_FORMATS})
def test_every_replay_zeroes_the_padding(format, cuda):
    for shape in itertools.product((1, 33, 129), widths_for(format, (48, 5472))):
        arguments = RMSNORM_QUANT.but(format=format).arguments(shape, cuda)
        expected = nk.rmsnorm_quant(**arguments)
        out, buffers = dirty_quantized(expected)
        graph, _ = capture(functools.partial(nk.rmsnorm_quant, **arguments, out=out))
        for replay in range(2):
            for buffer in buffers.values():
                bits(buffer).fill_(0x7F)
            graph.replay()
            assert_identical(out, expected, f"shape {shape}, replay {replay}")


@each("format", {**SWIZZLED_FORMATS, **ROW_PADDED_FORMATS})
def test_no_padding_is_written_before_the_previous_kernel_ends(format, cuda, late_copy):
    arguments = RMSNORM_QUANT.but(format=format).arguments((33, 384), cuda)
    expected = nk.rmsnorm_quant(**arguments)
    out, buffers = dirty_quantized(expected)
    for name, buffer in buffers.items():
        late_copy(buffer, torch.full((buffer.nbytes,), GUARD_BYTE, dtype=torch.uint8, device=cuda))
        assert_identical(nk.rmsnorm_quant(**arguments, out=out), expected, f"late {name}")
