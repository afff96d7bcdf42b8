"""Has transformers find the files, build the model, and load all that is not withheld.

Its interface for quantisers gives the empty model, the files and the steps that rename their keys.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .files import HUB_OPTIONS, Files
from .sources import Source
from .withholding import Withheld, refuse_missing

_HIDDEN = "withheld_by_normkern"


def load(
    cls: Any, name: Any, device: torch.device, options: dict[str, Any]
) -> tuple[Withheld, dict[str, Any]]:
    """The second result is the library's loading info."""
    hub = _take(options, *HUB_OPTIONS)
    stored_config = _quantization_config(name, hub)
    config, options = _config(cls, name, hub, options)
    found: list[Any] = []

    def before_loading(model: Any, paths: list[str], dtype: Any, steps: list[Any]) -> list[Any]:
        if Path(paths[0]).with_name("adapter_config.json").exists():
            raise ValueError(
                f"{name} has an adapter. Load its base model, and then add the adapter"
            )
        files = Files(paths)
        if any(".experts.0." in key for key in files.headers):
            _split_experts(model, dtype)
        ties = model.all_tied_weights_keys
        naming, tied = Naming(model, steps), {*ties, *ties.values()}
        withheld = Withheld(model, files, stored_config, naming, tied)
        withheld.hide(_planned_dtypes(model, dtype))
        for pair in [pair for pair in ties.items() if not withheld.targets.isdisjoint(pair)]:
            del ties[pair[0]]  # The checkpoint has codes for one of the two.
        ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {*(ignored or ()), _HIDDEN}
        found.extend((withheld, ignored, _shapes(model)))
        return [_hider(withheld.keys), *steps]

    model, info = cls.from_pretrained(
        name,
        **hub,
        **options,
        config=config,
        quantization_config=_plug_in()(before_loading),
        device_map={"": device},
        use_safetensors=True,
        output_loading_info=True,
    )
    withheld, model._keys_to_ignore_on_load_unexpected, shapes = found
    del model.hf_quantizer
    refuse_missing(info["missing_keys"])
    misfits = {key for key, *_ in info["mismatched_keys"]}
    # Before 5.27, transformers checks no shape while a quantiser is at work.
    for key in misfits | {key for key, shape in _shapes(model).items() if shape != shapes[key]}:
        raise ValueError(f"the checkpoint's {key} does not have the shape {list(shapes[key])}")
    return withheld, info


class Naming:
    """It follows transformers' steps: renamings, and converters that split and join tensors."""

    def __init__(self, model: Any, steps: list[Any], names: Iterable[str] | None = None) -> None:
        """`names` are those of the model's tensors, if its state dict has others."""
        from transformers.core_model_loading import WeightConverter

        self.model = model
        self.names = dict.fromkeys(model.state_dict() if names is None else names, True)
        self.renamings = [step for step in steps if not isinstance(step, WeightConverter)]
        self.converters = [step for step in steps if isinstance(step, WeightConverter)]

    def rename(self, key: str) -> str:
        return self.follow(key)[0]

    def follow(self, key: str) -> tuple[str, str | None]:
        """Its first name in the model, and the pattern of the converter that takes it, if any."""
        from transformers.core_model_loading import rename_source_key

        steps, prefix = (self.renamings, self.converters), self.model.base_model_prefix
        name, pattern = rename_source_key(key, *steps, prefix, self.names)
        return (key, None) if name not in self.names and key in self.names else (name, pattern)

    def sources(self, keys: Iterable[str]) -> list[Source]:
        from transformers.core_model_loading import dot_natural_key

        groups = defaultdict(list)
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = self.follow(key)
            if name in self.names:
                groups[name].append((key, pattern))
        return [self._source(name, group) for name, group in groups.items()]

    def _source(self, name: str, group: list[Any]) -> Source:
        from transformers.core_model_loading import Transpose

        keys, first_pattern = [key for key, _ in group], group[0][1]
        if first_pattern is None:
            return Source(keys, [name])
        converter = next(x for x in self.converters[::-1] if first_pattern in x.source_patterns)

        def join(tensors: list[Tensor]) -> dict[str, Tensor]:
            own: Any = copy.deepcopy(converter)
            for key, pattern in group:  # The converter frees each tensor as soon as it can.
                own.add_tensor(name, key, pattern, tensors.pop(0))
            made = own.convert(name, model=self.model, config=self.model.config)
            return {key: x[0] if isinstance(x, list) else x for key, x in made.items()}

        patterns = converter.target_patterns
        targets = [name.replace(patterns[0], pattern) for pattern in patterns]
        transposes = any(isinstance(step, Transpose) for step in converter.operations)
        return Source(keys, targets, join, transposes)


def split_class(module: nn.Module) -> Any:
    """For Llama 4's stacked experts: the list of Linear layers that compressed-tensors has."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    entry: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
    is_split = entry and "compressed-tensors" in entry["quantization_methods"]
    return entry["module_name"] if is_split else None


def _split_experts(model: Any, dtype: torch.dtype) -> None:
    for name, module in list(model.named_modules()):
        if cls := split_class(module):
            with torch.device("meta"):
                model.set_submodule(name, cls(model.config.get_text_config()).to(dtype))


def _quantization_config(name: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """That of the whole checkpoint, of which the model may be a part."""
    from transformers import PreTrainedConfig
    from transformers.utils import cached_file

    whole, _ = PreTrainedConfig.get_config_dict(name, **hub)
    for config in (whole, whole.get("text_config") or {}):
        if found := config.get("quantization_config") or config.get("compression_config"):
            return found
    optional = {
        "_raise_exceptions_for_missing_entries": False,
        "_raise_exceptions_for_connection_errors": False,
    }
    of_modelopt = cached_file(name, "hf_quant_config.json", **hub, **optional)
    return json.loads(Path(of_modelopt).read_text()) if of_modelopt else None


def _config(
    cls: Any, name: Any, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """With no `quantization_config` for transformers to act on, and the options that it left."""
    from transformers import AutoConfig, PreTrainedConfig

    config = options.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        own_class = getattr(cls, "config_class", None)
        dtypes = _take(options, "dtype", "torch_dtype")
        code = _take(options, "trust_remote_code", "code_revision")
        config, unused = (own_class or AutoConfig).from_pretrained(
            config or name,
            return_unused_kwargs=True,
            **hub,
            **options,
            **({} if own_class else code),
        )
        options = {**{key: unused[key] for key in options if key in unused}, **dtypes, **code}
    waiting = [config]
    for part in waiting:
        vars(part).pop("quantization_config", None)
        parts = (getattr(part, key, None) for key in part.sub_configs)
        waiting += [each for each in parts if isinstance(each, PreTrainedConfig)]
    return config, options


def _take(options: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: options.pop(key) for key in keys if key in options}


def _planned_dtypes(model: Any, dtype: torch.dtype) -> Callable[[str], torch.dtype | None]:
    """Some models keep some layers in fp32."""
    from transformers.core_model_loading import build_glob_alternation

    if not (plan := model._get_dtype_plan(dtype)):
        return lambda name: None
    alternation: Any = build_glob_alternation(list(plan))
    pattern, globs, _ = alternation
    return lambda name: (match := pattern.search(name)) and plan[globs[match.lastgroup]]


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {key: x.shape for key, x in model.state_dict().items() if isinstance(x, Tensor)}


def _hider(keys: set[str]) -> Any:
    """A renaming after which transformers has no place for `keys`, and ignores them."""
    from transformers.core_model_loading import WeightRenaming

    class Hider(WeightRenaming):
        def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
            return _HIDDEN if source_key in keys else source_key, None

    return Hider(_HIDDEN, _HIDDEN)


@functools.cache
def _plug_in() -> Any:
    """The config class of a quantiser that only calls back, and leaves no trace on the model."""
    from transformers.quantizers import HfQuantizer, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin

    class Config(QuantizationConfigMixin):
        def __init__(self, before_loading: Callable[..., list[Any]]) -> None:
            self.quant_method: Any = __name__
            self.before_loading = before_loading

        def to_dict(self) -> dict[str, Any]:
            return {"quant_method": self.quant_method}

    class Quantizer(HfQuantizer):
        is_trainable = False

        def is_serializable(self) -> bool:
            return False

        def preprocess_model(self, model: Any, dtype: Any = None, **others: Any) -> None:
            del model.config.quantization_config
            self.arguments = model, others["checkpoint_files"], dtype

        def update_weight_conversions(self, steps: list[Any], *_: Any) -> list[Any]:  # type: ignore[override]
            return self.quantization_config.before_loading(*self.arguments, steps)  # type: ignore[attr-defined]

        def postprocess_model(self, model: Any, **_: Any) -> None:
            pass

    with contextlib.suppress(ValueError):  # This module was loaded before, under the same name.
        register_quantizer(__name__)(Quantizer)
    return Config
