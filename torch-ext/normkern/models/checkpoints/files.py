"""Reads the tensors of a checkpoint one at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The options of both libraries that say where a checkpoint's files are.
HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)


class Header(NamedTuple):
    dtype: str  # As safetensors spells it, such as "BF16".
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Files:
    """They are not mapped into memory, where every page that was read would stay to the end."""

    def __init__(self, paths: Iterable[Any]) -> None:
        from safetensors import SafetensorError, safe_open

        self.headers: dict[str, Header] = {}
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt", backend="pread")
            except SafetensorError as error:
                raise ValueError(
                    f"{path} is truncated or is not a safetensors file: {error}"
                ) from error
            for key in file.keys():  # noqa: SIM118
                part = file.get_slice(key)
                self.headers[key] = Header(part.get_dtype(), tuple(part.get_shape()))
                self._files[key] = file

    def read(self, key: str, device: torch.device | str = "cpu") -> Tensor:
        return self._files[key].get_tensor(key).to(device)
