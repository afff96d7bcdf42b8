"""What goes into each library, and the names under which the cache keeps its files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from .flags import LINK_FLAGS, STATIC_RUNTIME, compile_flags
from .includes import files_read_by
from .sources import COMMON, PACKAGE, Sources, Unit, digest
from .targets import Target

# Hidden symbols keep two versions in one process from sharing their static variables.
HIDE_SYMBOLS = "-fvisibility=hidden"


@dataclass(frozen=True)
class Blueprint:
    """One library. A name changes exactly when something that its file is made from does."""

    name: str
    units: tuple[Unit, ...]
    files: Mapping[str, bytes]  # Those that the units may include, and the units themselves.
    targets: tuple[Target, ...]
    common: Blueprint | None = None  # The library that this one links against.

    def object_name(self, unit: Unit) -> str:
        inputs = digest(files_read_by(unit, self.files)), compile_flags(unit, self.targets)
        return f"{Path(unit.path).stem}-{short_hash(unit.path, inputs)}.o"

    @cached_property
    def library_name(self) -> str:
        objects = [self.object_name(unit) for unit in self.units]
        common = self.common and self.common.library_name
        return f"{self.name}-{short_hash(objects, common, LINK_FLAGS, STATIC_RUNTIME)}.so"


def family_blueprints(
    sources: Sources, families: Sequence[str], targets: Sequence[Target]
) -> list[Blueprint]:
    """The blueprint of the common library, followed by those of the other `families`."""
    for name in families:
        if name not in sources.units:
            raise ValueError(f"family must be one of {', '.join(sources.units)}, not {name!r}")
    files = {**sources.files, **build_headers()}
    common = Blueprint(COMMON, tuple(map(_exported, sources.units[COMMON])), files, tuple(targets))

    def linked_to_common(name: str) -> Blueprint:
        units = tuple(with_flags(unit, HIDE_SYMBOLS) for unit in sources.units[name])
        return replace(common, name=name, units=units, common=common)

    return [common, *(linked_to_common(name) for name in families if name != COMMON)]


def build_headers() -> dict[str, bytes]:
    """The headers that the build adds, in the folder where kernel-builder writes its own."""
    return {f"torch-ext/{path.name}": path.read_bytes() for path in PACKAGE.glob("_jit/*.h")}


def with_flags(unit: Unit, *flags: str) -> Unit:
    return replace(unit, flags=(*unit.flags, *flags))


def short_hash(*values: object) -> str:
    return digest({"": repr(values).encode()})[:16]


def _exported(unit: Unit) -> Unit:
    return with_flags(unit, "-include", "torch-ext/export_all.h") if unit.is_binding else unit
