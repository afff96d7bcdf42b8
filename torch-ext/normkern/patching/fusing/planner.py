"""Chooses how to compute the steps that wait. It runs once for each signature, and is recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.recorded import Recorded
from ..._plans.recording import Opaque, Recording, real
from ..._plans.step import Step
from ..._probe.isolation import needs_gradient
from ...formats import Format
from ...quantization import sharing
from ...quantized import Quantized
from ..methods.channel_norms import ChannelNorm
from ..notes import note_in_plan
from ..steps import Add, Mul, NormCall
from ..steps.norm_calls import Codes, Norm
from ..steps.site import Facts, Node, Site, outline
from .fusion import Fusion

# Those that end at each site, the largest first.
Fusions = Mapping[Site[Any], Sequence[Fusion]]


class Peeked:
    """What a step's value will be, for code that asks for no more."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device


class Planner:
    """`variables` are the values of a forward's variables that may hold steps.

    Each method that the forward calls returns their new values. Those that it did not ask for
    are there because they may share steps with the others.
    """

    def __init__(self, fusions: Fusions, recording: Recording, variables: Sequence[Any]) -> None:
        self.recording, self._fusions = recording, fusions
        self._nodes: dict[Site[Any], Node] = {}
        self._facts: dict[Node, Facts[Any] | None] = {}
        self._begun: set[Node] = set()
        self._excused: set[Node] = set()  # The report has a reason for their running unfused.
        self._variables = [self._read(variable) for variable in variables]

    def compute(self, count: int) -> list[Any]:
        """For code that reads the first `count` variables."""
        self._compute(self._variables[:count])
        return self._results()

    def interrupt(self, count: int) -> list[Any]:
        """For code that might change what the steps in those variables would read."""
        for node in self._variables[:count]:
            if type(node) is Node and self.facts(node) and (fusion := self._waits_for(node)):
                reason = "had a step that ran by itself, before a call that might change its input"
                note_in_plan(self.recording, f"{fusion.label} {reason}")
        return self.compute(count)

    def encode(self, format: Format) -> list[Any]:
        """For a quantised layer that reads the first. It gets codes, or else rows."""
        node = self._variables[0]
        if type(node) is Node and node.readers == 1 and node.site.readers_format is not None:
            self._begun.add(node)
            facts, result = self.facts(node), self._fuse(node, Codes(format, keeps_rows=False))
            if facts and type(result) is Quantized:
                result = _for_a_layer(result, facts.dtype)
            node.value, node.is_computed = result, True
        return self.compute(1)

    def vouch(self) -> list[Any]:
        """The first goes on waiting only if it is known to have no effects."""
        return self.compute(0 if self.facts(self._variables[0]) else 1)

    def peek(self) -> list[Any]:
        """An object with the dtype and the device of the first, before the variables themselves."""
        found = outline(self._variables[0], self)
        peeked = self.value(self._variables[0]) if found is None else Peeked(*found)
        return [peeked, *self._results()]

    def value(self, x: Any) -> Any:
        if type(x) is not Node:
            return x
        if not x.is_computed:
            self._begun.add(x)
            x.value, x.is_computed = self._offered(x), True
        return x.value

    def facts(self, node: Node) -> Facts[Any] | None:
        if node not in self._facts:
            self._facts[node] = node.site.describe(node, self)
        return self._facts[node]

    def assume(self, node: Node, facts: Facts[Any]) -> Node:
        self._facts[node] = facts
        return node

    def settle(self) -> None:
        self._compute([x for x in self._variables if type(x) is Node and x not in self._begun])

    def _read(self, x: Any, is_reader: bool = True) -> Any:
        if not isinstance(x, Step):
            return x
        site = x.site
        if site not in self._nodes:
            count = len(site.parts)
            parts = [self._read(x[i], i not in site.peeked) for i in range(count)]
            found = x[count] if site.check else None
            self._nodes[site] = Node(site, parts, type(x), found)
        self._nodes[site].readers += is_reader
        return self._nodes[site]

    def _results(self) -> list[Any]:
        return list(map(self._result, self._variables))

    def _result(self, x: Any) -> Any:
        if type(x) is not Node:
            return x
        if x.is_computed:
            return x.value
        return x.step([*map(self._result, x.parts), *([] if x.found is None else [x.found])])

    def _compute(self, values: Sequence[Any]) -> None:
        """The latest goes first, so that it can absorb the others."""
        nodes = [x for x in values if type(x) is Node]
        for node in sorted(nodes, key=lambda node: -node.site.order):
            self.value(node)

    def _waits_for(self, node: Node) -> Fusion | None:
        """A fusion that could have absorbed it, unless a later step that waits has it already."""
        if any(node in other.parts for other in self._nodes.values()):
            return None
        fusions = (fusion for each in self._fusions.values() for fusion in each)
        return next((f for f in fusions if any(link.site is node.site for link in f.links)), None)

    def _offered(self, node: Node) -> Any:
        """Its value. Quantised layers that read it will find its codes too."""
        format = node.site.readers_format
        if format is None:
            return self._fuse(node, None)
        result = self._fuse(node, Codes(format, keeps_rows=True))
        rows = result.normed if type(result) is Quantized else result
        # Other steps may give back a tensor that other code has too, or a view of one.
        is_new = type(result) is Quantized or type(node.site) in (Add, Mul, NormCall)
        if type(rows) is not Recorded or not is_new:
            return rows
        codes = _for_a_layer(result, rows.dtype) if type(result) is Quantized else None
        owner, bits = self.recording.owner, format._pack()[1]
        return self.recording.call(node.site.offer, owner, rows, bits, codes)

    def _fuse(self, node: Node, codes: Codes | None) -> Any:
        excuse = None
        fusions = self._fusions.get(node.site, ())
        for fusion in fusions:
            if steps := self._steps(fusion, node):
                result = self._launch(fusion, steps, codes)
                if not isinstance(result, str):
                    return result
                excuse = excuse or (result if node not in self._excused else None)
                self._excused.update(absorbed for absorbed, _ in steps[1:])
        if fusions and not node.site.is_unvouched and self._has_odd_tensors(node):
            reason = "had a dtype, device or kind of tensor that its kernel does not take"
            excuse = f"{fusions[0].label} {reason}"
        if excuse:
            note_in_plan(self.recording, excuse)
        return node.site.alone(node, self)

    def _has_odd_tensors(self, node: Node) -> bool:
        if self.facts(node) is not None:
            return False
        operands = [self.value(x) for x in node.operands]
        are_tensors = all(isinstance(real(x), Tensor) for x in operands)
        return are_tensors and not all(outline(x, self) for x in operands)

    def _steps(self, fusion: Fusion, last: Node) -> list[tuple[Node, Facts[Any]]] | None:
        """None if this call took another path."""
        facts = self.facts(last)
        steps = [(last, facts)] if facts else []
        for parent, position, site in fusion.links if facts else ():
            node = steps[parent][1].operands[position]
            if type(node) is not Node or node.site is not site:
                return None
            if (facts := self.facts(node)) is None:
                return None
            steps.append((node, facts))
        return steps

    def _launch(
        self, fusion: Fusion, steps: list[tuple[Node, Facts[Any]]], codes: Codes | None
    ) -> Any:
        """The value of the last step or its codes, or else why the kernel cannot give it."""
        nodes, facts = zip(*steps)
        if any(node.is_computed for node in nodes):
            return fusion.excuse
        if any(node.readers > 1 for i, node in enumerate(nodes) if i not in (0, fusion.kept)):
            return f"{fusion.label} has a step whose value is needed elsewhere"
        tensors = [self.value(facts[leaf.parent].operands[leaf.position]) for leaf in fusion.leaves]
        if any(node.is_computed for node in nodes) or any(type(x) is Opaque for x in tensors):
            return fusion.excuse
        if fusion.kept_escapes and needs_gradient(*tensors):
            return f"{fusion.label} has a sum whose gradient other code may ask for"
        roles = [facts[index].role for _, index in fusion.roles]
        norms = [role for role in roles if type(role) in (Norm, ChannelNorm)]
        has_gradient = needs_gradient(*tensors, *(p for n in norms for p in (n.weight, n.bias)))
        way = fusion.way(facts, tensors, roles, has_gradient)
        if way is None:
            return fusion.excuse

        rule = fusion.bind(tensors, roles)
        results: Any = None
        with self.recording.attempt():
            if codes is not None and not (has_gradient or way.outputs):
                results = rule.producer(way.stepwise, facts[0].dtype, codes)
            results = results or way.run(rule, facts[0].dtype, tensors)
        if results is None:
            return fusion.excuse
        if type(results) is Quantized:
            results = results, results.residual
        result, kept = results if type(results) is tuple else (results, None)
        if fusion.kept is not None:
            nodes[fusion.kept].value, nodes[fusion.kept].is_computed = kept, True
        return result


def _for_a_layer(rows: Quantized, dtype: torch.dtype) -> sharing.Codes:
    return rows.data, rows.scale, rows.block_scale, dtype, []
