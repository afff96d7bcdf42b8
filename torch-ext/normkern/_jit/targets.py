"""Which architectures to compile for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

import torch

from .messages import BuildError

_OLDEST = 75
_BLACKWELL = 100


@dataclass(frozen=True, order=True)
class Target:
    """An architecture as nvcc spells it: sm_90 and sm_121a are machine code, compute_75 is PTX."""

    kind: str
    capability: int  # 121 for compute capability 12.1.
    suffix: str

    @classmethod
    def parse(cls, name: str) -> Target:
        match = re.fullmatch(r"(sm|compute)_(\d{2,3})([af]?)", name)
        if not match:
            raise BuildError(
                f"{name!r} is not a CUDA target. Set NORMKERN_ARCH to names such as sm_90, "
                "sm_121a or compute_75, separated by commas, or unset it."
            )
        return cls(match[1], int(match[2]), match[3])

    @classmethod
    def native(cls, capability: int) -> Target:
        # Blackwell's FP4 conversion instruction exists only in the `a` targets.
        return cls("sm", capability, "a" if capability >= _BLACKWELL else "")

    def __str__(self) -> str:
        return f"{self.kind}_{self.capability}{self.suffix}"

    def nvcc_flag(self) -> str:
        return f"-gencode=arch=compute_{self.capability}{self.suffix},code={self}"

    def runs_on(self, capability: int) -> bool:
        if self.suffix == "a":
            return capability == self.capability
        portable = self.kind == "compute" and not self.suffix
        same_family = capability // 10 == self.capability // 10
        return capability >= self.capability and (portable or same_family)


def choose_targets() -> list[Target]:
    """The targets in NORMKERN_ARCH, or else those of the visible GPUs."""
    gpus = _visible_gpus()
    requested = os.environ.get("NORMKERN_ARCH", "").replace(",", " ").split()
    targets = sorted(set(map(Target.parse, requested) if requested else map(Target.native, gpus)))
    if not targets:
        raise BuildError(
            "torch sees no CUDA GPU for normkern to build for. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or name a target, as in NORMKERN_ARCH=sm_90."
        )
    for capability, name in gpus.items():
        gpu = f"{name} (sm_{capability})"
        if capability < _OLDEST:
            raise BuildError(
                f"normkern needs sm_{_OLDEST} or later, which {gpu} is not. "
                "If there is a newer GPU, hide this one with CUDA_VISIBLE_DEVICES."
            )
        # CUDA would report this only at the first launch, as "no kernel image".
        if not any(target.runs_on(capability) for target in targets):
            raise BuildError(
                f"{gpu} cannot run kernels built for {', '.join(map(str, targets))}. "
                f"Add {Target.native(capability)} to NORMKERN_ARCH, or unset it."
            )
    return targets


def _visible_gpus() -> dict[int, str]:
    """The name of one GPU of each compute capability."""
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {gpu.major * 10 + gpu.minor: gpu.name for gpu in gpus}
