"""Every family's cases. The tests in `contract/` run on whatever is listed here."""

from __future__ import annotations

from ops.support.tensors import FP32

from .families.activation import cases as activation
from .families.cache import cases as cache
from .families.experts import cases as experts
from .families.groupnorm import cases as groupnorm
from .families.linear import cases as linear
from .families.modulation import cases as modulation
from .families.norm import cases as norm
from .families.quantize import cases as quantize
from .families.rope import cases as rope

# By the name of the family's folder.
FAMILIES = {
    "norm": norm.FAMILY,
    "activation": activation.FAMILY,
    "quantize": quantize.FAMILY,
    "rope": rope.FAMILY,
    "modulation": modulation.FAMILY,
    "groupnorm": groupnorm.FAMILY,
    "cache": cache.FAMILY,
    "linear": linear.FAMILY,
    "experts": experts.FAMILY,
}


def _joined(*fields):
    pairs = [
        pair
        for field in fields
        for family in FAMILIES.values()
        for pair in getattr(family, field).items()
    ]
    assert len(dict(pairs)) == len(pairs), "two cases have the same name"
    return dict(pairs)


# Each table contains the one before it. The longer a test takes, the shorter its table.
EACH_OP = _joined("ops")
EACH_KERNEL = _joined("ops", "kernels")
EACH_OPTION = _joined("ops", "kernels", "options")
# A producer's format decides which tensors its result has.
EACH_KERNEL_AND_FORMAT = {
    name: case for name, case in EACH_OPTION.items() if name in EACH_KERNEL or case.takes("format")
}
OTHER_WRITES = _joined("other_writes")


def having(promise, cases):
    return {name: case for name, case in cases.items() if promise not in case.exemptions}


def differentiable(cases):
    return {name: case for name, case in cases.items() if case.formula}


def taking(parameter, cases):
    return {name: case for name, case in cases.items() if case.takes(parameter)}


def sharing_parameters(cases):
    return {name: case for name, case in cases.items() if case.shares_parameters()}


def in_fp32(cases):
    return {f"{name}-in-fp32": case.but(dtype=FP32) for name, case in cases.items()}
