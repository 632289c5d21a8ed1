"""Builds the groups, propagates the fixed layouts through them, and reports where two conflict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.errors import CompileError
from tilewright.lang.limits import REPORTED_ERRORS
from tilewright.layouts.conversion import plan_conversion
from tilewright.layouts.registers import RegisterLayout
from tilewright.semantic.analysis.analyses import OpContext
from tilewright.semantic.inference.graph import Graph, LayoutGroup, Rule
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.layout_rules import Option, Ruled, Tied
from tilewright.targets import Target


def propagate_fixed(graph: Graph) -> None:
    """Written layouts propagate in program order, so that a conflict is found at the op where the two meet."""
    errors: list[Diagnostic] = []
    contexts = dict(graph.analyses.op_contexts())
    for op, context in ((op, contexts[op]) for op in _inner_first(graph.analyses.program.body)):
        if op.results and op.results[0] in graph.remat:
            continue
        if isinstance(op, ops.FixLayout):
            origin = Label(op.span, f"fixed to {op.spelled} here")
            graph.assign(graph.group(op.result, context), op.layout, origin)
        if isinstance(op, Tied):
            for values in op.ties():
                errors += _tie(graph, [value for value in values if value.is_tile], op, context)
        elif isinstance(op, Ruled) and op.ports:
            errors += _propagate(graph, [graph.add_rule(op, context)], instructions=False)
    explicit = [rule for rule in graph.rules if rule.op.explicit]
    for rule in sorted(explicit, key=lambda rule: not any(graph.known(rule))):
        if not errors:
            errors += _settle_instruction(graph, rule)
    if errors:
        raise CompileError(list({error.primary.span: error for error in errors}.values())[:REPORTED_ERRORS])


def _inner_first(region: Region) -> Iterator[Op]:
    for op in region.ops:
        for inner in op.regions:
            yield from _inner_first(inner)
        yield op


def _tie(graph: Graph, values: Sequence[Value], op: Op, context: OpContext) -> list[Diagnostic]:
    errors = []
    for value in values[1:]:
        first, second = graph.group(values[0], context), graph.group(value, context)
        if first is second:
            continue
        if first.layout and second.layout and first.layout != second.layout:
            assert second.origin is not None
            return [_conflict(op, values[0], first, second.layout, second.origin)]
        one_is_fixed = (first.layout is None) != (second.layout is None)
        worklist = list(second.rules if first.layout else first.rules) if one_is_fixed else []
        graph.merge(first, second)
        errors += _propagate(graph, worklist, instructions=False)
    if values:
        graph.group(values[0], context)
    return errors


def _settle_instruction(graph: Graph, rule: Rule) -> list[Diagnostic]:
    """Gives an explicit instruction the first of its options that leads to no conflict."""
    known = graph.known(rule)
    if all(group is None or group.layout for group in graph.groups_of(rule)):
        return _propagate(graph, [rule], instructions=True)
    for option in rule.options(known):
        if _agrees(option, known):
            with graph.trial():
                clean = not _propagate(graph, [*_adopt(graph, rule, option), rule], instructions=True)
            if clean:
                return _propagate(graph, _adopt(graph, rule, option), instructions=True)
    return _propagate(graph, [rule], instructions=True)


def _propagate(graph: Graph, rules: Iterable[Rule], instructions: bool) -> list[Diagnostic]:
    worklist = list(rules)
    while worklist:
        rule = worklist.pop()
        known, groups = graph.known(rule), graph.groups_of(rule)
        drivers = [port for port, layout in enumerate(known) if layout and rule.op.fixes(port)]
        if not (instructions if rule.op.explicit else drivers):
            continue
        options = rule.options(known)
        if option := next((option for option in options if _agrees(option, known)), None):
            worklist += _adopt(graph, rule, option)
            continue
        fitting = [x for x in options if rule.op.explicit or x.layouts[drivers[0]] == known[drivers[0]]]
        if fitting:  # Otherwise the op cannot work in that layout at all, and a conversion is inserted before it.
            option = max(fitting, key=lambda x: sum(mine == theirs for mine, theirs in zip(x.layouts, known)))
            port = next(i for i, layout in enumerate(known) if layout and layout != option.layouts[i])
            group = groups[port]
            assert group is not None
            return [_conflict(rule.op, rule.ports[port], group, option.layouts[port], _origin(graph, rule))]
    return []


def _agrees(option: Option, known: Sequence[RegisterLayout | None]) -> bool:
    return all(layout in (None, offered) for layout, offered in zip(known, option.layouts))


def _origin(graph: Graph, rule: Rule) -> Label:
    if rule.op.explicit:
        return Label(rule.op.span, f"`{rule.op.name}` fixes the layout here")
    groups = graph.groups_of(rule)
    return next(group.origin for i, group in enumerate(groups) if group and group.origin and rule.op.fixes(i))


def _adopt(graph: Graph, rule: Rule, option: Option) -> list[Rule]:
    """Fixes the rule's free ports, and returns the rules that must be visited again."""
    worklist, origin = [], _origin(graph, rule)
    for group, layout in zip(graph.groups_of(rule), option.layouts):
        if group and group.layout is None:
            graph.assign(group, layout, origin)
            worklist += group.rules
    return worklist


def _conflict(op: Op, value: Value, group: LayoutGroup, needed: RegisterLayout, cause: Label) -> Diagnostic:
    assert group.layout is not None and group.origin is not None
    name = value.name or group.name
    route = plan_conversion(group.layout, needed, value.dtype.bytes, group.context.target.banks).route
    primary = Label(op.span, "the two meet here")
    related = [label for label in dict.fromkeys((group.origin, cause)) if label.span != op.span]
    if len(related) < 2:
        primary = replace(cause if cause.span == op.span else group.origin, span=op.span)
    return Diagnostic(
        Code.LAYOUT_CONFLICT,
        f"{f'`{name}`' if name else 'a tile'} is needed in two layouts",
        primary,
        tuple(related),
        f"write `convert_layout({name or '...'})` where it is used; that works by {route}",
        (f"it has   {group.layout}", f"it needs {needed}", *_what_mma_takes(op, group.context.target)),
    )


def _what_mma_takes(op: Op, target: Target) -> list[str]:
    if not isinstance(op, ops.Mma) or not (cores := target.matrix_cores):
        return []
    return [
        f"on {target.name}, `mma` takes `{cores.kind}_layout({cores.version}, ...)` with a shape that divides M and N, "
        "and its operands with one `k_width` that leaves each group of lanes a share of K"
    ]
