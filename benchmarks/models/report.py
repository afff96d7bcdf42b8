"""The tables: each variant's figures, its top kernels, the failures and the targets."""

from collections import defaultdict
from collections.abc import Iterator

from benchmarks.models.results import Record, Result
from benchmarks.models.targets import TARGETS, is_wrong, judge, ratio
from benchmarks.models.variants import STOCK
from benchmarks.table import align

LEGEND = """\
Times are medians for one step. Targets go by wall time, and ± is a standard error. 'GPU' is the
time that kernels run, and 'outside' its part outside matrix products, attention and convolutions.
'first' is the time to the first result, and 'resized' to the first at another resolution.
'distance' is from the stock output, in relative L2 norm; ! marks a wrong result."""
HEADINGS = (
    *("wall ms", "vs stock", "GPU ms", "vs stock", "outside ms", "launches"),
    *("weights GiB", "peak GiB", "first s", "resized s", "distance"),
)


def render(records: dict[str, Record], workloads: list[str], kernels_of: list[str]) -> str:
    """`kernels_of` names the variants whose kernels are listed."""
    shown = [records[name] for name in workloads if name in records]
    blocks = [*_kernels(shown, kernels_of), *_failures(shown), LEGEND, *_figures(shown)]
    return "\n\n".join([*blocks, _targets(records, workloads)])


def _failures(records: list[Record]) -> Iterator[str]:
    for record in records:
        if record.error:
            yield f"{record.workload} failed in {record.error}"
        for name, result in record.variants.items():
            if result.error:
                yield f"{record.workload}, {name} failed in {result.error}"


def _figures(records: list[Record]) -> Iterator[str]:
    """A table for each run, since a file may hold workloads from several."""
    runs = defaultdict(list)
    for record in records:
        machine = record.machine
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        runs[f"{machine['gpu']}; {machine['cpu']}; {machine['date']}\n{versions}"].append(record)
    for heading, run in runs.items():
        lines = [["[models]", "", *HEADINGS]]
        for record in run:
            stock = record.variants.get(STOCK, Result())
            for index, (name, result) in enumerate(record.variants.items()):
                label = {0: record.workload, 1: f"  {record.shape}"}.get(index, "")
                lines.append([label, name, *_row(name, result, stock)])
        yield f"{heading}\n{align(lines, left=(0, 1))}"


def _row(name: str, result: Result, stock: Result) -> list[str]:
    distance = _number(result.distance, ".1e") + "!" * is_wrong(name, result)
    return [
        _number(result.wall_ms, "#.4g"),
        _number(ratio(stock.wall_ms, result.wall_ms), ".2f"),
        _number(result.kernel_ms, "#.4g"),
        _number(ratio(stock.kernel_ms, result.kernel_ms), ".2f"),
        _number(result.outside_floor_ms, ".3f"),
        _number(result.launches, "d"),
        _number(ratio(result.weight_bytes, 2**30), ".2f"),
        _number(ratio(result.peak_bytes, 2**30), ".2f"),
        _number(result.first_seconds, ".2f"),
        _number(result.resized_seconds, ".2f"),
        "failed" if result.error else distance,
    ]


def _kernels(records: list[Record], variants: list[str]) -> Iterator[str]:
    for record in records:
        for name, result in record.variants.items():
            if name in variants:
                lines = [["ms", "launches", f"[{record.workload}, {name}]"]] + [
                    [f"{milliseconds:.4f}", str(launches), kernel]
                    for kernel, milliseconds, launches in result.kernels
                ]
                yield "\n".join([align(lines, left=(2,)), *_coverage(result)])


def _coverage(result: Result) -> Iterator[str]:
    if result.patched is not None:
        yield f"patched {result.patched} modules"
    for reason, count in result.skipped.items():
        yield f"skipped {count}: {reason}"


def _targets(records: dict[str, Record], workloads: list[str]) -> str:
    lines = [["[targets]", "speed-up by wall time of", "needs", "measured", "verdict"]]
    for target in TARGETS:
        if target.workload in workloads:
            verdict, speedup, error = judge(target, records)
            measured = "-" if speedup is None else f"{speedup:.3f} ±{error:.3f}"
            labels = [target.workload, f"{target.variant} over {target.baseline}"]
            lines.append([*labels, f"{target.least_speedup:.3f}", measured, verdict])
    return align(lines, left=(0, 1, 3, 4))


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
