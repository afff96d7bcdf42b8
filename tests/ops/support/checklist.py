"""Gathers checks on the device, so that a whole case waits for the GPU once."""

from __future__ import annotations

import torch

from .compare import assert_same_kind, differences
from .placement import overwritten_guards


class Checklist:
    def __init__(self):
        self._checks = []

    def within(self, results, intervals, where):
        for name, result in results.items():
            result, interval = result.detach(), intervals[name]
            assert result.shape == interval.value.shape, f"{where}: {name} is {result.shape}"
            shown = {"found": result, "fp64": interval.value, "error bound": interval.error}
            self._add(f"{where}: {name} is out of bounds", interval.excludes(result), shown)

    def identical(self, results, expected, where):
        assert_same_kind(results, expected, where)
        for name, result in results.items():
            wanted = expected[name].to(result.device, non_blocking=True)
            shown = {"found": result, "expected": wanted}
            self._add(f"{where}: {name} differs", differences(result, wanted), shown)

    def guards_intact(self, tensors):
        for name, tensor in tensors.items():
            self._add(f"the guards around {name} were written", overwritten_guards(tensor), {})

    def assert_passed(self):
        __tracebackhide__ = True
        counts = torch.stack([wrong.sum() for _, wrong, _ in self._checks]).tolist()
        failures = [_describe(count, *check) for count, check in zip(counts, self._checks) if count]
        if failures:
            raise AssertionError("\n".join(failures))

    def _add(self, complaint, wrong, shown):
        self._checks.append((complaint, wrong, shown))


def _describe(count, complaint, wrong, shown):
    first = tuple(wrong.nonzero()[0].tolist())
    values = "".join(f", {label} {t.cpu()[first].item():.9g}" for label, t in shown.items())
    return f"{complaint} in {count} of {wrong.numel()} elements; at {first}{values}"
