"""The table of results."""

from collections import defaultdict

from benchmarks.case import IMPLEMENTATIONS
from benchmarks.results import Cell, Result, SuiteResults

LEGEND = "Times are p50, in µs a call. 'vs peer' above 1 beats the best peer. ! is a wrong result."
SUMMARY_HEADINGS = ("normkern", "GB/s", "of copy", "vs peer", "ok")


def render(suites: dict[str, SuiteResults]) -> str:
    blocks = [LEGEND]
    shown = None
    for name, suite in suites.items():
        for machine, cells in suite.runs:
            if machine != shown:
                shown = machine
                versions = ", ".join(" ".join(map(str, v)) for v in machine["versions"].items())
                blocks.append(f"{machine['gpu']}, {machine['date']}\n{versions}")
            blocks.append(_suite(name, cells))
    if failures := _failures(suites):
        blocks.append(failures)
    return "\n\n".join(blocks)


def align(lines: list[list[str]], left: tuple[int, ...] = (0,)) -> str:
    """Columns padded to one width: those in `left` on their right, the others on their left."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            text.ljust(width) if index in left else text.rjust(width)
            for index, (text, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def _suite(name: str, cells: dict[str, Cell]) -> str:
    present = {implementation for cell in cells.values() for implementation in cell.results}
    others = [other for other in IMPLEMENTATIONS if other in present and other != "normkern"]
    lines = [[f"[{name}]", *SUMMARY_HEADINGS, *others]]
    for label, cell in cells.items():
        lines.append(
            [label, *_summary(cell), *(_time(cell.results.get(other)) for other in others)]
        )
    return align(lines)


def _summary(cell: Cell) -> list[str]:
    ours = cell.results.get("normkern")
    if ours is None:
        return ["-"] * len(SUMMARY_HEADINGS)
    time, share, ratio = cell.time("normkern"), cell.share_of_copy, cell.against_best_peer
    return [
        _time(ours),
        f"{ours.bytes / time / 1e3:.0f}" if time else "-",
        f"{share:.1%}" if share else "-",
        f"{ratio:.2f}" if ratio else "-",
        "yes" if ours.status == "ok" else "NO",
    ]


def _time(result: Result | None) -> str:
    if result is None:
        return "-"
    if result.microseconds is None:
        return result.status
    decimals = 2 if result.microseconds < 10 else 1 if result.microseconds < 1000 else 0
    return f"{result.microseconds:.{decimals}f}" + ("" if result.status == "ok" else "!")


def _failures(suites: dict[str, SuiteResults]) -> str:
    """One line for each way in which an implementation gave no time, with its first reason."""
    groups: defaultdict[tuple[str, str], list[Result]] = defaultdict(list)
    for suite in suites.values():
        for cell in suite.cells.values():
            for result in cell.results.values():
                if result.detail:
                    groups[result.implementation, result.status].append(result)
    return "\n".join(
        f"{name} {status} ({len(results)}), first at {results[0].cell}: {results[0].detail:.160}"
        for (name, status), results in groups.items()
    )
