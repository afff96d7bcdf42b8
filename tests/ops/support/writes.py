"""Runs an op in the forms that write into a caller's tensors."""

from __future__ import annotations

from .placement import DENSE, LAYOUTS, Layout


def overwrite(case, arguments, target, out=None):
    """Returns the op's result, and the tensors that were to receive it.

    `target` is the name of an argument to pass as `out`, or "buffer" to pass the given `out`, or
    "inplace" for a norm that replaces its input and its residual.
    """
    if target == "inplace":
        return case.op(**arguments, inplace=True), (arguments["input"], arguments["residual"])
    out = out if target == "buffer" else arguments[target]
    return case.op(**arguments, out=out), out


def replaced_by(target):
    """The names of the arguments that a write to `target` overwrites."""
    return {"buffer": [], "inplace": ["input", "residual"]}.get(target, [target])


def writes_of(cases, in_place_only=False):
    """A `(case, target)` for each target of each case."""
    return {
        f"{name}-into-{target}": (case, target)
        for name, case in cases.items()
        for target in case.targets()
        if replaced_by(target) or not in_place_only
    }


def placed_calls(case, device):
    """Dense arguments, the result that they should give, a layout to move them to, and a label."""
    shapes = case.shapes
    for sizes, layouts in [
        (shapes.awkward, {"dense": DENSE}),
        (shapes.launches, {"offset-1": Layout(1)}),
        (shapes.strided[:2], LAYOUTS),
    ]:
        for shape in sizes:
            arguments = case.arguments(shape, device)
            expected = case.op(**arguments)
            for name, layout in layouts.items():
                yield arguments, expected, layout, f"{shape}, {name}"
