"""The pages of the manual, and the examples in them."""

import re
from typing import NamedTuple

from ci_tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "CARD.md", *sorted(ROOT.glob("docs/*.md"))]


class Example(NamedTuple):
    place: str
    code: str


def text_of(page):
    text = page.read_text().replace("{{ repo_id }}", "org/normkern")
    return re.sub(r"{{ ?version ?}}", "1", text)


def examples(language):
    return [
        Example(f"{page.name}:{match.string.count(chr(10), 0, match.start()) + 1}", match[1])
        for page in PAGES
        for match in re.finditer(rf"^```{language}\n(.*?)^```", text_of(page), re.M | re.S)
    ]
