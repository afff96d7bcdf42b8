"""A norm in place needs no memory beside its input, however large that is."""

import functools
import math

import normkern as nk
from ops.reference import formulas
from ops.support.compare import assert_follows, assert_identical
from ops.support.marks import huge
from ops.support.probes import allocated_bytes
from ops.support.tensors import BF16

from .cases import RMSNORM


@huge
def test_a_million_rows_in_place_with_no_byte_allocated(cuda, reserve):
    shape = (1, 1_000_000, 4096)
    reserve(math.prod(shape) * BF16.itemsize)
    x, weight = RMSNORM.arguments(shape, cuda).values()
    sample = (0, slice(999, None, 1000))  # It ends with the last row.
    originals = {"input": x[sample].clone(), "weight": weight}
    assert allocated_bytes(functools.partial(nk.inplace_rms_norm, x, weight, 1e-6)) == 0
    assert_follows(formulas.rmsnorm, originals, x[sample])
    assert_identical(x[sample], nk.rmsnorm(**originals))
