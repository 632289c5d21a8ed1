"""Writes the chosen layouts into the IR, with the conversions and the recomputed values that they need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from tilewright.layouts.registers import RegisterLayout
from tilewright.semantic.analysis.analyses import OpContext
from tilewright.semantic.inference import reasons
from tilewright.semantic.inference.choice import best_option
from tilewright.semantic.inference.graph import Graph
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.layout_rules import Option, Ruled

_DEEPEST_CHEAP = 48
"""A longer chain of arithmetic is no longer cheap to do again."""


def isolate_cheap_uses(body: Region) -> set[Value]:
    """Finds the cheap tiles, and puts a conversion before each use that would tie one to other tiles."""
    depths: dict[Value, int] = {}
    for op in body.walk():
        tiles = [value for value in op.operands if value.is_tile]
        if (
            op.rematerializable
            and op.result.is_tile
            and all(depths.get(value, _DEEPEST_CHEAP) < _DEEPEST_CHEAP for value in tiles)
        ):
            depths[op.result] = 1 + max((depths[value] for value in tiles), default=0)

    def isolate(into: list[Op]) -> Callable[[Value], Value]:
        def convert(value: Value) -> Value:
            if value not in depths:
                return value
            assert value.producer is not None
            into.append(conversion := ops.ConvertLayout(value, span=value.producer.span))
            conversion.result.name = value.name
            return conversion.result

        return convert

    for region in list(body.regions()):
        rewritten: list[Op] = []
        for op in region.ops:
            if not isinstance(op, Ruled) and not (op.results and op.results[0] in depths):
                op.map_operands(isolate(rewritten))
            rewritten.append(op)
        region.ops, region.results = rewritten, list(map(isolate(rewritten), region.results))
    return set(depths)


def isolate_chosen_products(body: Region) -> None:
    """Keeps fixed layouts off the accumulator of a `wgmma` that the compiler chose: it cannot be converted in flight.

    A conversion stands wherever a tile becomes pending or stops being so. Those that are not needed come to nothing.
    """
    chosen = any(isinstance(op, ops.Wgmma) and not op.explicit for op in body.walk())
    fixing = (isinstance(op, ops.FixLayout) or (isinstance(op, Ruled) and op.is_explicit) for op in body.walk())
    if not chosen or not any(fixing):
        return
    reason = "the product works in a layout of its own"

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


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._cheap = graph.cheap
        self._chosen: dict[Op, tuple[Option, OpContext]] = {
            rule.op: (best_option(graph, rule)[1], rule.place) for rule in graph.rules
        }
        self._recomputed: dict[Value, dict[RegisterLayout, Op]] = defaultdict(dict)
        self.renamed: dict[Value, Value] = {}

    def rewrite(self, region: Region, converted: dict[tuple[Value, RegisterLayout], Value]) -> None:
        rewritten: list[Op] = []
        for op in region.ops:
            for inner in op.regions:
                self.rewrite(inner, dict(converted))
            if isinstance(op, ops.ConvertLayout) and op.x in self._cheap:
                assert op.result.layout is not None
                self.renamed[op.result] = self._recompute(op.x, op.result.layout, self._chosen[op][1])
            elif op in self._chosen and not isinstance(op, ops.ConvertLayout):
                self._fit(op, rewritten, converted)
            else:
                rewritten.append(op)
        region.ops = rewritten

    def replacements(self, op: Op) -> list[Op]:
        """A cheap op gives way to its copies, one for each layout that is needed."""
        return list(self._recomputed[op.result].values()) if op.results and op.results[0] in self._cheap else [op]

    def _fit(self, op: Op, into: list[Op], converted: dict[tuple[Value, RegisterLayout], Value]) -> None:
        option, place = self._chosen[op]
        layouts = iter(option.layouts)

        def fit(value: Value) -> Value:
            if not value.is_tile or (layout := next(layouts)) == value.layout:
                return value
            if value in self._cheap:
                return self._recompute(value, layout, place)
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

    def _recompute(self, value: Value, layout: RegisterLayout, place: OpContext) -> Value:
        copies, op = self._recomputed[value], value.producer
        assert op is not None
        if layout not in copies:
            needed = [layout] * len(op.operands)
            if isinstance(op, Ruled):
                options = op.options([*[None] * (len(op.ports) - 1), layout], place)
                needed = list(next(option for option in options if option.layouts[-1] == layout).layouts)
            layouts, twin = iter(needed), op.clone({})
            twin.map_operands(lambda x: self._recompute(x, next(layouts), place) if x.is_tile else x)
            twin.result.layout, twin.result.why, copies[layout] = layout, reasons.RECOMPUTED, twin
        return copies[layout].result
