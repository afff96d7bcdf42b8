"""Gives each site its fusions, and says what the report will list."""

from __future__ import annotations

from collections.abc import Iterator

from ..run.sites import QuantizedLinearCall, Site
from .dataflow import Flow
from .matching import Match, matches
from .patterns import patterns
from .values import Term


class Selection:
    def __init__(self, flow: Flow) -> None:
        self.used: set[Site] = set()
        self.refusals: list[str] = []
        self._flow = flow
        self._matches: list[Match] = []
        # A rotation is worth a kernel even with nothing beside it.
        self._rotations: list[Term] = []
        readers = [(t.site, t) for t in flow.all_terms() if isinstance(t.site, QuantizedLinearCall)]
        fed = [(site, x) for site, term in readers for x in term.operands[0] if x.operands]
        for site, term in fed:
            term.site.readers_format = site.format
        for term in flow.all_terms():
            found = [match for pattern in patterns() for match in matches(pattern, term)]
            for match in sorted(found, key=_largest_first):
                self._consider(match)
            if getattr(term.site, "second", None) and self._accepts([term]):
                self._rotations.append(term)
        for site, term in fed:
            if term.site.fusions and not term.is_shared_by(site):
                term.site.is_deferred = True
                site.reads_alone.add(term.site)

    def labels(self) -> Iterator[str]:
        """Of the largest fusion that each step is in."""
        covered: set[Term] = set()
        for match in sorted(self._matches, key=_largest_first):
            if covered.isdisjoint(match.terms):
                covered.update(match.terms)
                yield match.fusion.label
        if not covered.issuperset(self._rotations):
            yield "rotate(x)"

    def _consider(self, match: Match) -> None:
        if match.fusion.rule.is_for_codes and match.terms[0].site.readers_format is None:
            return
        # Plain arithmetic is everywhere, and seldom on rows of activations where there is no norm.
        has_a_call = any(term.site.kind in ("norm", "activation") for term in match.terms)
        if (has_a_call or self._flow.names.questions.has_norm()) and self._accepts(match.terms):
            last, *absorbed = match.terms
            self._matches.append(match)
            last.site.fusions.append(match.fusion)
            for term in absorbed:
                term.site.is_deferred = True

    def _accepts(self, terms: list[Term]) -> bool:
        refusals = [term.refusal for term in terms if term.refusal]
        self.refusals += refusals
        self.used.update(() if refusals else (term.site for term in terms))
        return not refusals


def _largest_first(match: Match) -> int:
    return -len(match.terms)
