"""Writes symbols.json, from which `kernels describe-api` lists a variant's public names."""

from __future__ import annotations

import inspect
import json
from typing import Any

import normkern

SYMBOLS = "symbols.json"
_LAYER_FLAGS = ("has_backward", "can_torch_compile")


def render_symbols(identifier: str) -> bytes:
    """The checkout's API in kernel-builder's schema, for a variant imported as `identifier`."""
    exported = {name: getattr(normkern, name) for name in normkern.__all__}
    layers = {name: getattr(normkern.layers, name) for name in normkern.layers.__all__}

    def entry(name: str, value: Any, kind: str) -> dict[str, Any]:
        return {
            "name": name,
            "kind": kind,
            "module": value.__module__.replace("normkern", identifier, 1),
            "qualname": value.__qualname__,
            "signature": _signature(inspect.signature(value)),
            "doc": inspect.getdoc(value),
        }

    symbols = {
        "schema_version": 1,
        "module": identifier,
        "functions": [
            entry(name, value, "function")
            for name, value in exported.items()
            if inspect.isfunction(value)
        ],
        "layers": [
            entry(name, layer, "class")
            | {"attributes": {flag: getattr(layer, flag) for flag in _LAYER_FLAGS}}
            for name, layer in layers.items()
        ],
    }
    return json.dumps(symbols, indent=2).encode() + b"\n"


def _signature(signature: inspect.Signature) -> dict[str, Any]:
    def annotation(value: Any) -> str | None:
        return None if value is signature.empty else inspect.formatannotation(value)

    parameters = [
        {
            "name": name,
            "kind": parameter.kind.name,
            "annotation": annotation(parameter.annotation),
            "default": None if parameter.default is signature.empty else repr(parameter.default),
        }
        for name, parameter in signature.parameters.items()
    ]
    return {"parameters": parameters, "return_annotation": annotation(signature.return_annotation)}
