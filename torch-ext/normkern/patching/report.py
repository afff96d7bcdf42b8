"""What `patch` did, and why it did no more."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .notes import Notes


@dataclass(repr=False)
class Report:
    """Maps a module's name to what it now runs, or to what was left alone and why.

    A module of which only a part is patched is in both dictionaries.
    """

    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    _notes: dict[str, Notes] = field(default_factory=dict, compare=False)

    def follow(self, name: str, notes: Notes) -> None:
        """That module's calls will add to `notes`."""
        self._notes[name] = notes

    def source(self, name: str) -> str:
        """The code that was generated for a patched module, with the plans of its calls so far."""
        if name not in self._notes:
            raise ValueError(f"name must be one of the report's patched modules, not {name!r}")
        return self._notes[name].source()

    @property
    def fallbacks(self) -> dict[str, str]:
        """The patched modules that have since run something as it is written, and why."""
        reasons = {name: sorted(notes.fallbacks) for name, notes in self._notes.items()}
        return {name: "; ".join(why) for name, why in reasons.items() if why}

    def __repr__(self) -> str:
        rows = [*_rows("patched", self.patched), *_rows("skipped", self.skipped)]
        rows += _rows("unfused", self.fallbacks)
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
