"""Walks a model, and patches each module that a probe or its own source vouches for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from .._probe.channel_norms import channel_norm_of
from .._probe.experts import could_be_experts, experts_of
from .._probe.gates import gate_of
from .._probe.hooks import is_scripted
from .._probe.isolation import Skip, Unrelated
from .._probe.norms import could_be_norm, norm_of
from .._probe.standin import StandIn, parameter_shapes
from ..quantization.experts import QuantizedExperts
from ..quantization.linear import QuantizedLinear
from . import payoff, slots
from .dormancy import PeersByName, Watch
from .methods import channel_norms, experts, gates, norms
from .modules import named_modules, skipped_names
from .notes import notes
from .payoff import SizeRule
from .report import Report
from .rewrite import Rewriter

# Names only decide which of the modules left alone a reader would look for in the report.
_NORM_NAME = re.compile(r"norm(?!al)", re.IGNORECASE)


def patch(model: Any, *, skip: Iterable[str] = (), fuse_small: bool = False) -> Report:
    """Makes the steps between the matrix products of `model` run the kernels, in place.

    `model` is a module, compiled or not, or a pipeline of transformers or diffusers. `skip` holds
    glob patterns of the names of modules to leave, with all that is in them. Parameters and state
    dicts stay as they are, and a call that the kernels do not take runs as it is written.

    So does a call on a small tensor, where a kernel would cost the host more than it saves. With
    `fuse_small` the kernels run there too, which suits a model that a CUDA graph will replay.
    """
    modules = named_modules(model)
    left, entries = skipped_names(modules, skip), _entries(modules, fuse_small)
    chosen = [entry for entry in entries if entry.name not in left]
    for entry in entries:
        if entry.name in left:
            slots.remove(entry.module)
            is_outermost = not entry.name or entry.name.rpartition(".")[0] not in left
            entry.skipped += ["it matches skip"] if is_outermost else []
    # A block's forward is rewritten around the norms that are patched by then.
    convolutions = channel_norms.nearest_convolutions(modules)
    for entry in chosen:
        _patch_norm(entry, rms_only=False)
        if not entry.patched:
            _patch_channel_norm(entry, convolutions)
    skipped = {modules[name] for name in left}
    rewriter = Rewriter(skipped)
    for entry in chosen:
        if not entry.patched:
            _patch_gates(entry, skipped)
            _patch_forward(entry, rewriter)
            _patch_experts(entry, skipped)
        if not entry.patched:  # An earlier call may have patched it, with less to skip.
            slots.remove(entry.module)
    _let_go_dormant(chosen)
    return _report(entries)


def patch_rmsnorm(model: Any) -> Report:
    """`patch`, for the RMS norms alone."""
    entries = _entries(named_modules(model), fuse_small=False)
    for entry in entries:
        _patch_norm(entry, rms_only=True)
    _let_go_dormant([entry for entry in entries if entry.patched])
    return _report(entries)


def unpatch(model: Any) -> None:
    """Gives every module its original methods back. A quantised model has no way back."""
    modules = named_modules(model).values()
    if any(isinstance(module, (QuantizedLinear, QuantizedExperts)) for module in modules):
        raise ValueError(
            "model cannot be unpatched, since quantize_model has discarded its 16-bit weights. "
            "Load it again, or quantise a copy.deepcopy of it to keep both."
        )
    for module in modules:
        slots.remove(module)


class _Entry:
    """A module, and what the report will say of it."""

    def __init__(self, name: str, module: nn.Module, fuses_small: bool) -> None:
        self.name, self.module, self._fuses_small = name, module, fuses_small
        self.patched: list[str] = []
        self.skipped: list[str] = []
        self.size: SizeRule | None = None

    def size_rule(self, pays_at_any_size: bool, otherwise: SizeRule) -> SizeRule | None:
        self.size = None if pays_at_any_size or self._fuses_small else otherwise
        return self.size

    @contextmanager
    def attempt(self, is_expected: bool = False) -> Iterator[None]:
        """Ends at a `Skip`, which is reported unless the module was merely something else."""
        try:
            yield
        except Skip as skip:
            skip.__traceback__ = None  # It would close a cycle, and keep the model alive.
            if is_expected or not isinstance(skip, Unrelated):
                self.skipped.append(str(skip))


def _entries(modules: Mapping[str, nn.Module], fuse_small: bool) -> list[_Entry]:
    return [_Entry(*pair, fuse_small) for pair in modules.items() if not is_scripted(pair[1])]


def _let_go_dormant(entries: list[_Entry]) -> None:
    peers = PeersByName()
    for entry in entries:
        depends_on_size_alone = entry.size is not None and not entry.size.only_with_gradient
        notes(entry.module).watch = Watch(peers.of(entry.name)) if depends_on_size_alone else None


def _report(entries: list[_Entry]) -> Report:
    report = Report()
    for entry in entries:
        if entry.patched:
            report.patched[entry.name] = "; ".join(dict.fromkeys(entry.patched))
            report.follow(entry.name, notes(entry.module))
        if entry.skipped:
            reasons = "; ".join(dict.fromkeys(entry.skipped))
            report.skipped[entry.name] = f"{type(entry.module).__name__}: {reasons}"
    return report


def _patch_norm(entry: _Entry, rms_only: bool) -> None:
    module = entry.module
    is_named_so = _is_innermost_norm_by_name(module)
    with entry.attempt(is_expected=is_named_so):
        if module._modules and (
            not is_named_so or any(c._parameters for c in module.modules() if c is not module)
        ):
            raise Unrelated("it has child modules")
        if not could_be_norm(parameter_shapes(module).values()):
            raise Unrelated("its parameters are not those of a norm")
        norm = norm_of(module, while_running=False)
        if isinstance(norm, Skip):
            raise type(norm)(*norm.args)
        if rms_only and norm.formula.options.centered:
            raise Skip("it is a LayerNorm, which patch_rmsnorm leaves alone")
        description = norms.describe(norm, module)
        norms.FORWARD.install(module, entry.size_rule(not norms.is_one_op(norm), SizeRule()))
        entry.patched.append(description)
        for name in norms.unknown_arguments(norm):
            entry.skipped.append(f"a call that passes `{name}` runs as written")


def _patch_channel_norm(entry: _Entry, convolutions: Mapping[str, nn.Module]) -> None:
    if entry.module._modules or not could_be_norm(parameter_shapes(entry.module).values()):
        return
    norm = channel_norm_of(entry.module, while_running=False)
    if not isinstance(norm, Skip):
        entry.skipped.clear()  # Those were the reasons why it is no norm over rows.
        with entry.attempt():
            size = entry.size_rule(not norm.formula.groups, SizeRule())
            channel_norms.install(entry.module, entry.name, convolutions, size)
            entry.patched.append(str(norm.formula))


def _patch_gates(entry: _Entry, skipped: set[nn.Module]) -> None:
    for name in gates.candidates(type(entry.module)):
        with entry.attempt():
            gate = gate_of(entry.module, name, while_running=False)
            if isinstance(gate, Skip):
                refusal = Skip if gates.GATE_NAME.search(name) else Unrelated
                raise refusal(f"{name} runs as written, as {gate}")
            if _calls_any(entry.module, gate.standin, skipped):
                raise Skip(f"{name} runs as written, as its activation matches skip")
            gates.replacement(name).install(entry.module)
            entry.patched.append(str(gate))


def _patch_forward(entry: _Entry, rewriter: Rewriter) -> None:
    with entry.attempt():
        rewrite = rewriter(type(entry.module).forward, entry.module)
        entry.skipped += rewrite.refusals
        notes(entry.module).generated.pop("forward", None)  # An earlier call may have made one.
        if rewrite.function is not None:
            otherwise = payoff.of_forward(entry.module, len(rewrite.labels))
            size = entry.size_rule(rewrite.pays_at_any_size, otherwise)
            slots.install(entry.module, "forward", rewrite.function, size)
            notes(entry.module).keep_rewrite(rewrite)
            entry.patched += [f"fused {label}" for label in rewrite.labels]


def _patch_experts(entry: _Entry, skipped: set[nn.Module]) -> None:
    """The calls that the op does not take go on to what has been patched so far."""
    module = entry.module
    if isinstance(module, QuantizedExperts) or not could_be_experts(module):
        return
    with entry.attempt(is_expected=True):
        known = experts_of(module, while_running=False)
        if isinstance(known, Skip):
            raise Skip(f"its experts run as written, as {known}")
        if _calls_any(module, known.standin, skipped):
            raise Skip("its experts run as written, as its activation matches skip")
        experts.FORWARD.install(module)
        entry.patched, entry.size = [str(known)], None
        if reason := experts.doubt(known, module):
            entry.skipped.append(reason)


def _calls_any(module: nn.Module, standin: StandIn, skipped: set[nn.Module]) -> bool:
    return any(module._modules[name] in skipped for name in standin.read_children)


def _is_innermost_norm_by_name(module: nn.Module) -> bool:
    if not _NORM_NAME.search(type(module).__name__):
        return False
    return not any(_NORM_NAME.search(type(m).__name__) for m in module.modules() if m is not module)
