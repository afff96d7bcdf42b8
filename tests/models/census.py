"""Finds, builds and calls every class that transformers or diffusers names as a norm."""

import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from .compare import normal

WIDTH = 64
CLASS = re.compile(r"^class (\w*(?:Norm|_norm)(?!al)\w*)\(", re.MULTILINE)
CONFIG = SimpleNamespace(hidden_size=WIDTH, rms_norm_eps=1e-6, layer_norm_eps=1e-5)
# Options that change what an instance computes.
VARIANTS = (
    {"elementwise_affine": False},
    {"elementwise_affine": True, "bias": True},
    {"with_scale": False},
    {"use_weight": False},
    {"use_bias": True},
    {"data_format": "channels_first"},
    {"channel_first": False},
    {"activation": "sigmoid"},
    {"group_size": WIDTH // 4},
    {"n_groups": 4},
    {"norm_before_gate": False},
    {"chunk_dim": 1},
    {"norm_type": "rms_norm"},
)


def norm_classes(package):
    root = Path(importlib.import_module(package).__file__).parent
    for path in sorted(root.rglob("*.py")):
        is_model = path.name.startswith("modeling_") or package == "diffusers"
        if not is_model or path.name.startswith("modular_"):
            continue
        names = CLASS.findall(path.read_text(encoding="utf-8"))
        if not names:
            continue
        try:
            module = importlib.import_module(
                ".".join(path.relative_to(root.parent).with_suffix("").parts)
            )
        except (ImportError, RuntimeError, AttributeError):
            continue  # It needs a package that is missing, or something that torch has removed.
        classes = (getattr(module, name) for name in names)
        yield from (cls for cls in classes if issubclass(cls, torch.nn.Module))


def instances(cls):
    """The default instance first, then one for each variant that the class has."""
    parameters = inspect.signature(cls.__init__).parameters
    required = {
        name: _argument(name)
        for name, p in list(parameters.items())[1:]
        if p.kind is p.POSITIONAL_OR_KEYWORD and (p.default is p.empty or name == "hidden_size")
    }
    positional = [WIDTH] if "args" in parameters and not required else []
    for variant in ({}, *(v for v in VARIANTS if v.keys() <= parameters.keys())):
        try:
            yield _initialised(cls, positional, {**required, **variant})
        except Exception:
            continue  # It wants a whole model's configuration.


def _initialised(cls, positional, keywords):
    """Some classes leave their weight to the model. Deterministic mode fills it with NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        module = cls(*positional, **keywords)
    finally:
        torch.use_deterministic_algorithms(False)
    for parameter in module.parameters():
        parameter.data.nan_to_num_(1.0)
    return module.eval()


def calls(module):
    """The fp32 arguments of each of our guesses at a call that the module accepts."""
    shapes = [(2, 12, WIDTH), (2, 3, 4, WIDTH), (2, WIDTH, 3, 4), (1, WIDTH, 2, WIDTH)]
    shapes += [(2, WIDTH, WIDTH), (16, 1, WIDTH), (1, WIDTH, 2, 3, 2)]
    embedding = normal(2, WIDTH, dtype=torch.float32, seed=2)
    for shape in shapes:
        x, gate = (normal(*shape, dtype=torch.float32, seed=seed) for seed in (0, 1))
        guesses = [((x,), {}), ((x, gate), {}), ((x, embedding), {}), ((x, gate, embedding), {})]
        guesses += [((x,), {"emb": embedding}), ((x,), {"temb": embedding})]
        for args, kwargs in guesses:
            try:
                result = module(*args, **kwargs)
            except Exception:
                continue
            if isinstance(result, torch.Tensor | tuple):
                yield args, kwargs


def is_last_dimension_norm(module):
    """Judges a new instance, whose parameters still scale by one and add nothing."""
    x, gate = (normal(2, 12, WIDTH, dtype=torch.float32, seed=seed) for seed in (0, 1))
    plain = [F.rms_norm(x, [WIDTH]), F.layer_norm(x, [WIDTH])]
    gated = [
        plain[0] * F.silu(gate),
        plain[0] * gate.sigmoid(),
        F.rms_norm(x * F.silu(gate), [WIDTH]),
    ]
    for args, formulas in (((x,), plain), ((x, gate), gated)):
        try:
            y = module(*args)
        except Exception:
            continue
        is_alike = isinstance(y, torch.Tensor) and y.shape == x.shape
        if is_alike and any(torch.allclose(y, formula, atol=1e-2) for formula in formulas):
            return True
    return False


def _argument(name):
    if "eps" in name:
        return 1e-6
    if name == "config":
        return CONFIG
    if "affine" in name or "bias" in name:
        return True
    return 4 if name in ("num_groups", "num_heads") else WIDTH
