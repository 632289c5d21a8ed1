"""Chooses each buffer's layout in tensor memory: the simplest that all its users accept.

This runs first, because an MMA accepts few layouts, and the buffer's layout limits those in which tiles can be loaded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.errors import CompileError
from tilewright.layouts.instructions.nvidia.tmem_access import workable_layouts
from tilewright.layouts.shapes import LayoutError
from tilewright.layouts.tensor_memory import TmemLayout, candidate_layouts
from tilewright.semantic.analysis.analyses import Analyses, OpContext
from tilewright.semantic.inference import reasons
from tilewright.semantic.inference.graph import Graph
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.layout_rules import UsesTmem
from tilewright.semantic.ir.ops.tensor_memory import TmemTransfer
from tilewright.semantic.ir.views import View

_Use = tuple[UsesTmem, View, OpContext]


def lay_out_tensor_memory(analyses: Analyses) -> None:
    uses: dict[Value, list[_Use]] = defaultdict(list)
    buffers: list[ops.Tmem | ops.TmemAlias] = []
    for op, context in analyses.op_contexts():
        if isinstance(op, (ops.Tmem, ops.TmemAlias)):
            buffers.append(op)
        elif isinstance(op, UsesTmem):
            for view in (effect.view for effect in effects_of(op) if effect.view.in_tmem):
                uses[view.memory].append((op, view, context))
    reinterpreted = {op.source.memory for op in buffers if isinstance(op, ops.TmemAlias)}
    errors = []
    for op in buffers:
        candidates = [op.layout] if op.layout else list(candidate_layouts(op.type.shape, op.type.dtype.bytes))
        if error := _lay_out(op, candidates[:1] if op.result in reinterpreted else candidates, uses[op.result]):
            errors.append(error)
    if errors:
        raise CompileError(errors)


def _lay_out(
    buffer: ops.Tmem | ops.TmemAlias, candidates: Sequence[TmemLayout], uses: Sequence[_Use]
) -> Diagnostic | None:
    rejections = []
    for layout in candidates:
        buffer.result.tmem_layout = layout
        if (rejection := _first_rejection(uses)) is None:
            buffer.result.why = reasons.of_buffer(buffer, (op for op, _, _ in uses))
            return None
        rejections.append(rejection)
    number, reason = max(rejections, key=lambda rejection: rejection[0])
    op, name = uses[number][0], f"`{buffer.result.name}`" if buffer.result.name else "the buffer"
    message, advice = f"no layout of {name} suits this `{op.name}` and the buffer's other uses", None
    if len(candidates) == 1:
        message = f"`{op.name}` cannot use {name} in `{candidates[0]}`"
        for layout in candidate_layouts(buffer.type.shape, buffer.type.dtype.bytes):
            buffer.result.tmem_layout = layout
            if advice is None and _first_rejection(uses) is None:
                advice = f"`layout={layout}` would work"
    related = (Label(buffer.span, "declared here"),)
    return Diagnostic(Code.INSTRUCTION, f"{message}: {reason}", Label(op.span), related, advice)


def _first_rejection(uses: Sequence[_Use]) -> tuple[int, str] | None:
    for number, (op, view, context) in enumerate(uses):
        try:
            op.check_tmem(view, context.tmem_window(view), context)
        except LayoutError as failure:
            return number, str(failure)
    return None


def check_fixed_transfers(graph: Graph) -> None:
    """Reports a load or store of the user's own buffer in a fixed layout that no `tcgen05` instruction supports."""
    errors = []
    for rule in graph.rules:
        if not isinstance(op := rule.op, TmemTransfer) or getattr(op.view.memory.producer, "reason", None):
            continue
        (group,) = graph.groups_of(rule)
        try:
            if group and group.layout:
                op.plan(group.layout, rule.context)
        except LayoutError as failure:
            assert group is not None and group.origin is not None
            offered = workable_layouts(rule.context.tmem_window(op.view), rule.context.warps)
            notes = [f"it has {group.layout}", *(f'"{name}" would work: {x}' for name, x in offered.items())]
            message = f"`{op.name}` cannot move this window of tensor memory in this layout: {failure}"
            related = (group.origin,) if group.origin.span != op.span else ()
            advice = "take a layout from `tmem_register_layout`, leave it to inference, or write `convert_layout`"
            errors.append(Diagnostic(Code.LAYOUT, message, Label(op.span), related, advice, tuple(notes)))
    if errors:
        raise CompileError(errors)
