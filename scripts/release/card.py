"""Renders CARD.md with the variables that kernel-builder gives it."""

import jinja2

import normkern

from . import ROOT
from .variant import manifest


def render_card(repo_id: str) -> bytes:
    template = jinja2.Template((ROOT / "CARD.md").read_text(), undefined=jinja2.StrictUndefined)
    return template.render(
        repo_id=repo_id,
        version=manifest()["general"]["version"],
        functions=[name for name in normkern.__all__ if name != "layers"],
        layers=normkern.layers.__all__,
    ).encode()
