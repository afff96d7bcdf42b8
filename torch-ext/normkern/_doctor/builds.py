"""Which build serves CUDA tensors, and which part of it a GPU runs."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from .._jit import load_kernels
from .._jit.sources import PACKAGE
from .._jit.targets import Target, choose_targets
from .._ops import add_op_namespace_prefix

WAY_OUT = 'get_kernel(repo_id, revision="v1-jit", trust_remote_code=True)'
_FIRST_WITH_FP4 = 100


@dataclass(frozen=True)
class LoadedBuild:
    description: str
    library: Path  # The prebuilt binary, or the folder of the families' libraries.
    targets: list[Target]  # Empty if a binary's metadata does not name them.

    def code_for(self, capability: int) -> Target | None:
        """What the driver picks: machine code over PTX, then the newest and most specific."""
        fitting = [target for target in self.targets if target.runs_on(capability)]
        return max(
            fitting,
            key=lambda t: (t.kind == "sm", t.capability, t.suffix == "a", t.suffix == "f"),
            default=None,
        )

    def describe_code(self, capability: int) -> str:
        if not self.targets:
            return "unknown, as the binary's metadata names no architectures"
        code = self.code_for(capability) or "nothing for this GPU"
        return f"{code} (the build holds {', '.join(map(str, self.targets))})"

    def describe_fp4(self, capability: int) -> str:
        if capability < _FIRST_WITH_FP4:
            return "in software, as this GPU has no FP4 instruction"
        code = self.code_for(capability)
        if code is None:
            return "unknown"
        if code.suffix and code.capability >= _FIRST_WITH_FP4:
            return "in hardware"
        return f"in software, as {code} lacks the instruction; {Target.native(capability)} has it"


def prebuilt_library() -> Path | None:
    """The binary that kernel-builder's `_ops.py` imported. It is named after the op namespace."""
    namespace = add_op_namespace_prefix("").rstrip(":")
    return next(PACKAGE.glob(f"{namespace}.*so"), None)


def load() -> LoadedBuild:
    """Describes the build, after compiling every family that the cache lacks."""
    metadata_file = PACKAGE / "metadata.json"
    from_hub = metadata_file.exists()
    library = prebuilt_library()
    if library:
        metadata = json.loads(metadata_file.read_text()) if from_hub else {}
        archs = metadata.get("backend", {}).get("archs") or []
        description = (
            f"prebuilt, because the variant {PACKAGE.name} matches this torch, CUDA and CPU; "
            'revision="v1-jit" compiles one here instead'
        )
        return LoadedBuild(description, library, [t for arch in archs for t in _targets(arch)])
    if from_hub:
        why = 'no binary matched this machine, or revision="v1-jit" was asked for'
    else:
        why = "a wheel or a checkout holds no binary"
    folder = Path(os.path.commonpath(list(load_kernels().values())))
    return LoadedBuild(f"JIT, compiled here because {why}", folder, choose_targets())


def _targets(arch: str) -> list[Target]:
    """What kernel-builder makes of a capability such as "12.1a" or "9.0+PTX"."""
    number = arch.removesuffix("+PTX").replace(".", "")
    kinds = ("sm", "compute") if arch.endswith("+PTX") else ("sm",)
    return [Target.parse(f"{kind}_{number}") for kind in kinds]
