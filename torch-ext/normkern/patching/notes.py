"""What a patched module keeps about itself."""

from __future__ import annotations

import copy
from typing import Any, Protocol

from torch import nn

from .._plans.recording import Recording
from .dormancy import Watch

# The attribute that holds them. Without it our methods run the stock code, which is how `unpatch`
# reaches those that another library has wrapped.
NOTES = "_normkern_active"


class Generated(Protocol):
    def sources(self) -> list[str]: ...


class Notes:
    """They hold no tensor, and not the module. A copy starts with no fallbacks."""

    def __init__(self) -> None:
        self.fallbacks: set[str] = set()
        # The code that it runs, by the name of a method or by a processor's function.
        self.generated: dict[Any, Any] = {}
        # What a probe last found of each replaced method. A verdict may last no longer than this.
        self.verdicts: dict[str, Any] = {}
        self.watch: Watch | None = None  # If its forward may go dormant.

    def keep_rewrite(self, rewrite: Generated) -> None:
        """Of the forward. Those of processors were made for the model as it was before."""
        methods = {name: code for name, code in self.generated.items() if isinstance(name, str)}
        self.generated = {**methods, "forward": rewrite}

    def source(self) -> str:
        parts: list[Generated] = list(self.generated.values())
        return "\n".join(dict.fromkeys(text for part in parts for text in part.sources()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Notes:
        duplicate = Notes()
        duplicate.generated, duplicate.verdicts = dict(self.generated), dict(self.verdicts)
        duplicate.watch = copy.deepcopy(self.watch, memo)
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def notes(module: nn.Module) -> Notes:
    found = module.__dict__.get(NOTES)
    return found if type(found) is Notes else Notes()


def note(module: nn.Module, reason: object) -> None:
    """Tells the report why a call ran as it is written."""
    found = module.__dict__.get(NOTES)
    if type(found) is Notes:
        found.fallbacks.add(str(reason))


def note_in_plan(recording: Recording, reason: object) -> None:
    """The same, for every module that comes to run the plan."""
    recording.call(note, recording.owner, str(reason))
