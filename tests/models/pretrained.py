"""Fetches a pretrained model, or skips the test at once."""

import functools
from pathlib import Path

import huggingface_hub as hub
import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["*config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json"]


def folder_of(name):
    return _find(name) or pytest.skip(f"{name} cannot be downloaded")


@functools.cache
def _find(name):
    cached = [hub.try_to_load_from_cache(name, f) for f in ("model.safetensors", "tokenizer.json")]
    if all(isinstance(path, str) for path in cached):
        return str(Path(cached[0]).parent)
    try:
        # One request, where a download would retry for minutes. Offline mode refuses it at once.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=3)
    except Exception:
        return None
    return hub.snapshot_download(name, allow_patterns=FILES, ignore_patterns="*/*")
