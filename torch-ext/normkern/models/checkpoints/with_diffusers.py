"""Has diffusers find the files, build the model, and load all that is not withheld.

It has no interface for other quantisers, so a subclass of the model takes part in the loading.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .files import HUB_OPTIONS, Files
from .sources import Source
from .withholding import Withheld, refuse_missing

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


def load(
    cls: Any, name: Any, device: torch.device, options: dict[str, Any]
) -> tuple[Withheld, dict[str, Any]]:
    """The second result is the library's loading info."""
    config = cls.load_config(name, **{key: options[key] for key in HUB_OPTIONS if key in options})
    own_class: Any = _model_class(cls, config)
    found = []

    class Loader(own_class):
        @classmethod
        def load_config(cls, *args: Any, **kwargs: Any) -> Any:
            plain, *others = super().load_config(*args, **kwargs)
            plain.pop("quantization_config", None)
            return plain, *others

        @classmethod
        def _load_pretrained_model(
            cls, model: Any, state: Any, paths: Any, name: Any, keys: Any, **settings: Any
        ) -> Any:
            model.__class__, files = own_class, Files(paths)
            stored_config = config.get("quantization_config")
            withheld = Withheld(model, files, stored_config, _SameNames(model), ())
            dtype, in_fp32 = settings["dtype"], set(settings["keep_in_fp32_modules"])
            if dtype is None and withheld.stored:
                raise _DtypeFound(_saved_dtype(withheld))
            found.append(withheld)
            withheld.hide(lambda key: torch.float32 if in_fp32 & set(key.split(".")) else dtype)
            # Of a checkpoint in one file, diffusers has renamed old keys in `state`.
            keys = [key for key in state or files.headers if key not in withheld.keys]
            rest = {key: files.read(key) if key in files.headers else state[key] for key in keys}
            settings.update(device_map={"": device})
            return own_class._load_pretrained_model(model, rest, paths, name, keys, **settings)

    Loader.__name__ = own_class.__name__
    options.update(use_safetensors=True, output_loading_info=True)
    try:
        model, info = Loader.from_pretrained(name, **options)
    except _DtypeFound as signal:
        options.update(torch_dtype=signal.args[0], force_download=False)
        model, info = Loader.from_pretrained(name, **options)
    refuse_missing(info["missing_keys"])
    torch.nn.Module.to(model, device)  # Its buffers.
    return found.pop(), info


class _DtypeFound(Exception):
    """A quantised model comes back in its own dtype, rather than in diffusers' default of fp32.

    Only the files show that dtype, and diffusers finds them after it has built the empty model.
    """


class _SameNames:
    def __init__(self, model: Any) -> None:
        self.names = model.state_dict().keys()

    def rename(self, key: str) -> str:
        return key

    def sources(self, keys: Iterable[str]) -> list[Source]:
        return [Source([key], [key]) for key in keys if key in self.names]


def _model_class(cls: Any, config: dict[str, Any]) -> Any:
    """`AutoModel` and `Transformer2DModel` stand for other classes."""
    import diffusers
    from diffusers.models.model_loading_utils import _fetch_remapped_cls_from_config
    from diffusers.models.modeling_utils import LegacyModelMixin

    if cls is diffusers.AutoModel:
        cls = getattr(diffusers, config.get("_class_name", ""), None)
        if cls is None:
            raise ValueError("the checkpoint names no class of diffusers, so cls must be its own")
    is_legacy = issubclass(cls, LegacyModelMixin)
    return _fetch_remapped_cls_from_config(config, cls) if is_legacy else cls


def _saved_dtype(withheld: Withheld) -> torch.dtype:
    """A model in 16 bits may keep some modules in fp32."""
    plain = (each for key, each in withheld.files.headers.items() if key not in withheld.keys)
    return next((_NARROW[each.dtype] for each in plain if each.dtype in _NARROW), torch.float32)
