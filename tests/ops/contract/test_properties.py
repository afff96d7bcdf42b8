"""Drawn calls of every op, forward and backward, against fp64.

To repeat a failure, pass the call that it prints to the `check` of its `Draws`, under the plan that
it names.
"""

import importlib.util

import pytest

from ops.drawn.checks import ROW_DRAWS
from ops.drawn.draws import draw
from ops.registry import FAMILIES

SHOWN_FAILURES = 5


def all_draws():
    """A family whose calls `drawn/strategies.py` does not make has a `drawn.py` with `DRAWS`."""
    draws = {"rows": ROW_DRAWS}
    for family in FAMILIES:
        if importlib.util.find_spec(module := f"ops.families.{family}.drawn"):
            draws.update(importlib.import_module(module).DRAWS)
    return draws


SHARDS = {
    f"{name}-{shard}": (draws, shard)
    for name, draws in all_draws().items()
    for shard in range(draws.shards)
}


@pytest.mark.parametrize(("draws", "shard"), SHARDS.values(), ids=SHARDS)
def test_drawn_calls(draws, shard, device, use_plan, pytestconfig, record_property):
    total = max(int(pytestconfig.getoption("cases") * draws.share), 1)
    count = len(range(shard, total, draws.shards))
    if count == 0:
        pytest.skip("--cases leaves none for this shard")
    calls, failures = draw(draws.strategy(device), count, seed=shard), []
    assert len(calls) == count
    for call in calls:
        use_plan(call.plan)
        try:
            draws.check(call, device)
        except (AssertionError, ValueError) as failure:
            failures.append(f"{failure}\n{call}")
        except Exception as error:  # After a CUDA error, the later cases would mean nothing.
            raise RuntimeError(f"in {call}") from error
    record_property("drawn cases", (device.type, len(calls), len(failures)))
    if failures:
        heading = f"{len(failures)} of {count} cases failed"
        pytest.fail("\n\n".join([heading, *failures[:SHOWN_FAILURES]]), pytrace=False)
