"""Hatch build hook: ships the native sources in the wheel, for the first CUDA call to compile."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShipNativeSources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # It compiles from the checkout.
            return
        root = Path(self.root)
        # Importing the package would need torch, which the build environment lacks.
        sources = runpy.run_path(str(root / "torch-ext/normkern/_jit/sources.py"))
        destination = f"normkern/{sources['SHIPPED_SOURCES']}"
        for path in sources["read_sources"](root).files:
            build_data["force_include"][str(root / path)] = f"{destination}/{path}"
