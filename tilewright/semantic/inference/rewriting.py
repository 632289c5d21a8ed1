"""Writes the chosen layouts into the IR, with the conversions and the rematerialized values that they need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from tilewright.layouts.registers import RegisterLayout
from tilewright.semantic.analysis.analyses import OpContext
from tilewright.semantic.inference import reasons
from tilewright.semantic.inference.choice import best_option
from tilewright.semantic.inference.graph import Graph
from tilewright.semantic.inference.indices import hand_out, sink_indices, slow_divisions, spread_over_lanes
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.layout_rules import Option, Ruled

_MAX_REMAT_DEPTH = 48
"""A longer chain of arithmetic costs too much to rematerialize."""


def isolate_remat_uses(body: Region) -> set[Value]:
    """Finds the rematerializable tiles, and puts a conversion before each use that would tie one to other tiles."""
    depths: dict[Value, int] = {}
    for op in body.walk():
        if op.rematerializable and op.result.is_tile:
            depth = max((depths.get(value, _MAX_REMAT_DEPTH) for value in op.operands if value.is_tile), default=0)
            if depth < _MAX_REMAT_DEPTH:
                depths[op.result] = depth + 1

    def isolate(into: list[Op], value: Value) -> Value:
        if value not in depths:
            return value
        assert value.producer is not None
        into.append(conversion := ops.ConvertLayout(value, span=value.producer.span))
        conversion.result.name = value.name
        return conversion.result

    for region in list(body.regions()):
        rewritten: list[Op] = []
        for op in region.ops:
            if not isinstance(op, Ruled) and not (op.results and op.results[0] in depths):
                op.map_operands(partial(isolate, rewritten))
            rewritten.append(op)
        region.ops, region.results = rewritten, [isolate(rewritten, value) for value in region.results]
    return set(depths)


def isolate_chosen_mmas(body: Region) -> None:
    """Keeps fixed layouts off the accumulator of a `wgmma` that the compiler chose: it cannot be converted in flight.

    A conversion goes wherever a tile starts or stops being pending. Between equal layouts it emits no code.
    """
    chosen = any(isinstance(op, ops.Wgmma) and not op.explicit for op in body.walk())
    fixing = (isinstance(op, ops.FixLayout) or (isinstance(op, Ruled) and op.explicit) for op in body.walk())
    if not chosen or not any(fixing):
        return
    reason = "the MMA works in a layout of its own"

    def entering(values: Iterable[Value], targets: Iterable[Value], op: Op, into: list[Op]) -> Iterator[Value]:
        for value, target in zip(values, targets):
            if target.pending and not value.pending:
                into.append(conversion := ops.ConvertLayout(value, reason=reason, span=op.span))
                value = conversion.result
            yield value

    for region in list(body.regions()):
        rewritten: list[Op] = []
        for op in region.ops:
            if isinstance(op, ops.Loop):
                op.initial = tuple(entering(op.initial, op.body.arguments[1:], op, rewritten))
                op.body.results = list(entering(op.body.results, op.body.arguments, op, op.body.ops))
            for branch in op.regions if isinstance(op, ops.If) else ():
                branch.results = list(entering(branch.results, op.results, op, branch.ops))
            rewritten.append(op)
            for i, value in enumerate(op.results if isinstance(op, ops.WgmmaWait) else ()):
                op.results[i] = Value(value.type, value.name, op)
                rewritten.append(conversion := ops.ConvertLayout(op.results[i], reason=reason, span=op.span))
                conversion.results, value.producer = [value], conversion
        region.ops = rewritten


def apply_choices(graph: Graph) -> None:
    for group in graph.groups():
        why = reasons.of_group(graph, group)
        for value in group.members:
            value.layout, value.why = group.layout, why
    rewriter = _Rewriter(graph)
    body = graph.analyses.program.body
    rewriter.rewrite(body, {})
    for region in body.regions():
        region.ops = [new for op in region.ops for new in rewriter.replacements(op)]
    body.substitute(rewriter.renamed)
    sink_indices(
        body, {copy for value in graph.remat if value.producer for copy in rewriter.replacements(value.producer)}
    )


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._remat = graph.remat
        self._chosen: dict[Op, tuple[Option, OpContext]] = {
            rule.op: (best_option(graph, rule)[1], rule.context) for rule in graph.rules
        }
        self._copies: dict[Value, dict[RegisterLayout, list[Op]]] = defaultdict(dict)
        self._ranges, self._slow = graph.analyses.ranges, slow_divisions(graph.analyses)
        self.renamed: dict[Value, Value] = {}

    def rewrite(self, region: Region, converted: dict[tuple[Value, RegisterLayout], Value]) -> None:
        rewritten: list[Op] = []
        for op in region.ops:
            for inner in op.regions:
                self.rewrite(inner, dict(converted))
            if isinstance(op, ops.ConvertLayout) and op.x in self._remat:
                assert op.result.layout is not None
                self.renamed[op.result] = self._rematerialize(op.x, op.result.layout, self._chosen[op][1])
            elif op in self._chosen and not isinstance(op, ops.ConvertLayout):
                self._fit(op, rewritten, converted)
            else:
                rewritten.append(op)
        region.ops = rewritten

    def replacements(self, op: Op) -> list[Op]:
        """A rematerializable op is replaced by its copies, one for each layout that is needed."""
        if op.results and op.results[0] in self._remat:
            return [new for made in self._copies[op.result].values() for new in made]
        return [op]

    def _fit(self, op: Op, into: list[Op], converted: dict[tuple[Value, RegisterLayout], Value]) -> None:
        option, context = self._chosen[op]
        layouts = iter(option.layouts)

        def fit(value: Value) -> Value:
            if not value.is_tile or (layout := next(layouts)) == value.layout:
                return value
            if value in self._remat:
                return self._rematerialize(value, layout, context)
            if (value, layout) not in converted:
                into.append(conversion := ops.ConvertLayout(value, reason=f"`{op.name}` takes it so", span=op.span))
                conversion.result.layout, conversion.result.name = layout, value.name
                conversion.result.why = reasons.needed_by(op)
                converted[value, layout] = conversion.result
            return converted[value, layout]

        op.map_operands(fit)
        into.append(op)
        for i, value in enumerate(op.results):
            if value.is_tile and (layout := next(layouts)) != value.layout:
                op.results[i] = Value(value.type, value.name, op, layout, why=reasons.given_by(op))
                reason = f"`{op.name}` gives it in another layout than its users take"
                into.append(conversion := ops.ConvertLayout(op.results[i], reason=reason, span=op.span))
                conversion.results, value.producer = [value], conversion

    def _rematerialize(self, value: Value, layout: RegisterLayout, context: OpContext) -> Value:
        copies, op = self._copies[value], value.producer
        assert op is not None
        if layout not in copies and op in self._slow and (spread := spread_over_lanes(layout)):
            source = self._rematerialize(value, spread, context)
            copies[layout] = hand_out(source, layout, self._ranges[value])
        elif layout not in copies:
            needed = [layout] * len(op.operands)
            if isinstance(op, Ruled):
                options = op.options([*[None] * (len(op.ports) - 1), layout], context)
                needed = list(next(option for option in options if option.layouts[-1] == layout).layouts)
            layouts, clone = iter(needed), op.clone({})
            clone.map_operands(lambda x: self._rematerialize(x, next(layouts), context) if x.is_tile else x)
            clone.result.layout, clone.result.why, copies[layout] = layout, reasons.REMATERIALIZED, [clone]
        return copies[layout][-1].result
