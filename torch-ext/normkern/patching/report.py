"""What `patch` did, and why it did no more."""

from __future__ import annotations

import re
from dataclasses import dataclass, field


class Skip(Exception):
    """The module stays as it is. The message is the reason that the report gives."""


class Unrelated(Skip):
    """Not shown to be a norm at all, like most modules. Reported only if it is named like one."""


@dataclass(repr=False)
class Report:
    """Maps a module's name to what it now runs, or to why it was left alone."""

    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows = [*_rows("patched", self.patched), *_rows("skipped", self.skipped)]
        width = max((len(names) for _, _, names, _ in rows), default=0)
        lines = [f"normkern patched {len(self.patched)} modules and skipped {len(self.skipped)}"]
        lines += [f"{state} {n:4}  {names:{width}}  {text}" for state, n, names, text in rows]
        return "\n".join(lines)


def _rows(state: str, entries: dict[str, str]) -> list[tuple[str, int, str, str]]:
    """One row for each text, named after the first of its modules."""
    groups: dict[str, list[str]] = {}
    for name, text in entries.items():
        groups.setdefault(text, []).append(re.sub(r"\b\d+\b", "*", name) or "(the model)")
    return [
        (state, len(names), names[0] + (", ..." if len(set(names)) > 1 else ""), text)
        for text, names in groups.items()
    ]
