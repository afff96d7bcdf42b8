"""Gives each site its fusions, and says what the report will list."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..._probe.isolation import Skip
from ..fusing.fusion import Fusion
from ..steps import QuantizedCall, Site
from . import siblings
from .dataflow import Flow
from .matching import Match, matches
from .patterns import patterns
from .values import Term

_MOST_MATCHES = 4096


class Selection:
    def __init__(self, flow: Flow) -> None:
        self.used: set[Site[Any]] = set()
        self.fusions: dict[Site[Any], list[Fusion]] = {}  # Those that end there, the largest first.
        self.refusals: list[str] = []
        self._flow = flow
        self._matches: list[Match] = []
        # A rotation is worth a kernel even with nothing beside it.
        self._rotations: list[Term] = []
        readers = [(t.site, t) for t in flow.all_terms() if isinstance(t.site, QuantizedCall)]
        fed = [(site, x) for site, term in readers for x in term.operands[0] if x.operands]
        for site, term in fed:
            term.site.readers_format = site.format
        for term in flow.all_terms():
            every = (match for pattern in patterns() for match in matches(pattern, term))
            found = list(islice(every, _MOST_MATCHES))
            if len(found) + len(self._matches) >= _MOST_MATCHES:
                raise Skip(f"its code has over {_MOST_MATCHES} ways to fuse its steps")
            for match in sorted(found, key=_largest_first):
                self._consider(match)
            if term.site.second and self._accepts([term]):
                self._rotations.append(term)
            elif term.site.is_costly:  # Its plan is reached sooner than through its module.
                self._accepts([term])
        for site, term in fed:
            if term.site in self.fusions and not term.is_shared_by(site):
                term.site.is_deferred = True
        self._groups = siblings.groups(flow, self.used)

    def labels(self) -> Iterator[str]:
        """Of the largest fusion that each step is in."""
        covered: set[Term] = set()
        for match in sorted(self._matches, key=_largest_first):
            if covered.isdisjoint(match.terms):
                covered.update(match.terms)
                yield match.fusion.label
        if not covered.issuperset(self._rotations):
            yield "rotate(x)"
        yield from map(siblings.label, self._groups)

    def pays_at_any_size(self) -> bool:
        is_costly = any(site.is_costly or site.readers_format is not None for site in self.used)
        return is_costly or bool(self._groups)

    def _consider(self, match: Match) -> None:
        if match.fusion.rule.is_for_codes and match.terms[0].site.readers_format is None:
            return
        is_telling = any(term.site.is_telling for term in match.terms)
        if (is_telling or self._flow.names.questions.has_norm()) and self._accepts(match.terms):
            last, *absorbed = match.terms
            self._matches.append(match)
            self.fusions.setdefault(last.site, []).append(match.fusion)
            for term in absorbed:
                term.site.is_deferred = True

    def _accepts(self, terms: list[Term]) -> bool:
        refusals = [term.site.refusal for term in terms if term.site.refusal]
        self.refusals += refusals
        self.used.update(() if refusals else (term.site for term in terms))
        return not refusals


def _largest_first(match: Match) -> int:
    return -len(match.terms)
