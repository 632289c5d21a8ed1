"""Notes on loads, stores and copies: vector widths, coalescing and bank conflicts, from the emitter's own plans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tilewright.lang.diagnostics import plural
from tilewright.layouts.banks import Banks
from tilewright.layouts.global_access import touched, vector_bases
from tilewright.layouts.memory import CHUNK_BYTES, SharedLayout
from tilewright.layouts.overlap import Piece
from tilewright.layouts.pictures import Picture, picture
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import show
from tilewright.layouts.shared_access import Instruction, SharedAccess, Window, bank_conflicts
from tilewright.lowering.memory.accesses import copied_vector, edge_vector, shared_plan
from tilewright.runtime.explain.report import Catalogue, Note, NoteKind
from tilewright.semantic.analysis.analyses import OpContext
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.ops.asynchronous import LEAST_ASYNC_BYTES, BulkTransfer
from tilewright.semantic.ir.ops.memory import Transfer
from tilewright.semantic.ir.ops.tensor_memory import TmemTransfer
from tilewright.semantic.ir.views import View


def of_transfer(op: Transfer, context: OpContext, catalogue: Catalogue) -> Iterator[Note]:
    if (layout := op.layout) is None:
        return
    if op.view.is_global:
        yield _global(op, layout, context, catalogue)
    buffer = op.buffer if isinstance(op, ops.CopyAsync) else op.view
    if not buffer.is_global:
        yield _shared(op, buffer, layout, context, catalogue)


def of_pieces(op: ops.Load, pieces: Sequence[Piece], context: OpContext, catalogue: Catalogue) -> Note:
    assert op.layout is not None
    widths = Counter(len(piece.places) * op.view.dtype.bytes for piece in pieces)
    moves = " and ".join(f"{count} x {plural(width, 'byte')}" for width, count in sorted(widths.items(), reverse=True))
    text = f"{_subject(op, op.view, context)}: {f'{moves} a thread' if moves else 'all from earlier windows'}"
    figures = {"op": op.name, "vector_bytes": max(widths, default=0), "instructions": len(pieces)}
    return Note(NoteKind.GLOBAL, op.span, text, (catalogue.of(op.layout),), figures)


def _subject(op: Transfer | BulkTransfer | TmemTransfer, view: View, context: OpContext) -> str:
    name = context.analyses.names.get(view.memory) or view.memory.name
    return f"{op.name} {name or 'a buffer'}"


def _global(op: Transfer, layout: RegisterLayout, context: OpContext, catalogue: Catalogue) -> Note:
    memory, size = op.contiguity(context), op.view.dtype.bytes
    vector = vector_bases(layout, memory)
    if isinstance(op, ops.CopyAsync):
        vector = copied_vector(op, vector, layout, context)
    width, count = size << len(vector), layout.size >> len(vector)
    text = f"{_subject(op, op.view, context)}: {count} x {plural(width, 'byte')} a thread"
    figures: dict[str, object] = {"op": op.name, "vector_bytes": width, "instructions": count}
    # Whether a gather reads neighbouring elements is unknown, unless its indices are known to be consecutive.
    if op.view.is_gather and memory.vector == 1:
        text, slow = f"{text}; a gather, so coalescing depends on the indices", False
    else:
        sector_bytes = context.target.cache.sector_bytes
        sectors, distinct = touched(layout, memory, sector_bytes, size)
        least = -(-distinct * width // sector_bytes)
        slow, figures = sectors > least, figures | {"sectors": sectors, "least_sectors": least}
        if not slow:
            text += ", coalesced"
        elif memory.axis is None:
            text += "; not coalesced, as the view does not run along the tensor's contiguous dimension"
        else:
            text += f"; not coalesced: a warp touches {sectors} sectors of {sector_bytes} bytes where {least} would do"
    if width < min(CHUNK_BYTES, layout.size * size) and memory.axis is not None and not op.view.is_gather:
        text += f"; {_why_narrow(op, len(vector), layout, context)}"
    if (edge := edge_vector(op.view, layout, memory, context.analyses)) is not None and len(edge) < len(vector):
        text += f"; {plural(size << len(edge), 'byte')} where the tensor's edge cuts a vector"
        figures["edge_vector_bytes"] = size << len(edge)
    if isinstance(op, ops.CopyAsync) and width < LEAST_ASYNC_BYTES:
        text, slow = f"{text}; too narrow to be asynchronous", True
    return Note(NoteKind.GLOBAL, op.span, text, (catalogue.of(layout),), figures, slow)


def _why_narrow(op: Transfer, bits: int, layout: RegisterLayout, context: OpContext) -> str:
    memory = op.contiguity(context)
    if isinstance(op, ops.Atomic) and op.widest_vector(context.target) == 1 << bits:
        return f"{context.target.name} has no wider atomic of this kind"
    if bits < len(vector_bases(layout, memory)):
        return "the buffer has no more consecutive elements"
    if 1 << bits < memory.vector:
        return "the layout gives a thread no more consecutive elements"
    if memory.vector < context.contiguity(op.view).vector:
        return "the mask may change within a wider vector"
    return "a wider vector is not known to be aligned"


def _shared(op: Transfer, view: View, layout: RegisterLayout, context: OpContext, catalogue: Catalogue) -> Note:
    subject, shown = _subject(op, view, context), (catalogue.of(layout), catalogue.of_value(view.memory))
    if view.is_gather or isinstance(op, ops.Atomic):
        text = f"{subject}: {plural(layout.size, 'element')} a thread, one by one"
        text += "; bank conflicts depend on the indices" * view.is_gather
        return Note(NoteKind.SHARED, op.span, text, shown, {"op": op.name, "instructions": layout.size})
    plan = shared_plan(op, view, layout, context)
    width, count = plan.width_bytes(view.dtype.bytes), layout.size >> len(plan.group)
    how = moved(plan, width, count, isinstance(op, ops.Load))
    figures = {"op": op.name, "vector_bytes": width, "instructions": count, "bank_conflicts": plan.conflicts}
    if isinstance(op, ops.CopyAsync):  # Its width is on the note of the tensor's side.
        return Note(NoteKind.SHARED, op.span, f"{subject}: {banks(plan)}", shown, figures, plan.conflicts > 0)
    note = Note(NoteKind.SHARED, op.span, f"{subject}: {how}, {banks(plan)}", shown, figures, plan.conflicts > 0)
    if plan.conflicts and plan.instruction is Instruction.VECTOR and (window := context.window(view)):
        rules = context.target.banks
        note.view = _conflict(window, layout, plan, rules if isinstance(op, ops.Load) else rules.for_writes)
    return note


def _conflict(window: Window, layout: RegisterLayout, plan: SharedAccess, banks: Banks) -> Picture | None:
    """Draws a bank conflict, but only for a view of whole trailing axes, perhaps transposed: that has a layout."""
    slab: SharedLayout | None = window.layout.trailing(len(window.shape))
    axes = window.axes[-len(window.shape) :]
    if slab is None or None in axes:
        return None
    tile = layout.permuted([axis or 0 for axis in axes])
    if tile.shape != slab.shape or bank_conflicts(tile, slab, window.element_bytes, banks) != plan.conflicts:
        return None
    return picture("The conflict", slab, window.element_bytes, banks, access=tile)


def moved(plan: SharedAccess, width_bytes: int, count: int, reading: bool) -> str:
    if plan.instruction is Instruction.VECTOR:
        return f"{count} x {plural(width_bytes, 'byte')} a thread"
    if plan.instruction is Instruction.BROADCAST:
        return f"{count} x {width_bytes} bytes a thread, of which it keeps one in four"
    transposed = ".trans" * (plan.instruction is Instruction.TRANSPOSED_MATRIX)
    return f"{count} x {'ld' if reading else 'st'}matrix.x{width_bytes // 4}{transposed}"


def banks(*plans: SharedAccess) -> str:
    worst = max(plan.conflicts for plan in plans)
    return f"{worst + 1}-way bank conflicts" if worst else "no bank conflicts"


def of_bulk_copy(op: BulkTransfer, context: OpContext, catalogue: Catalogue) -> Note:
    window = context.window(op.buffer)
    assert window is not None
    plan, size = op.plan(window, context), op.view.tile.bytes
    boxes, swizzle = len(plan.corners), plan.memory.width_bytes * (plan.memory.width_bytes > CHUNK_BYTES)
    text = f"{_subject(op, op.view, context)}: {size:,} bytes in {boxes} box{'es' * (boxes > 1)} of {show(plan.box)}"
    text += f", {swizzle}-byte swizzle" if swizzle else ", no swizzle"
    figures = {"op": op.name, "bytes": size, "boxes": boxes, "box": list(plan.box), "swizzle_bytes": swizzle}
    return Note(NoteKind.GLOBAL, op.span, text, (catalogue.of_value(op.buffer.memory),), figures)


def of_tmem_transfer(op: TmemTransfer, context: OpContext, catalogue: Catalogue) -> Note:
    layout = op.ports[0].layout
    assert layout is not None
    plan, verb = op.plan(layout, context), "ld" if op.results else "st"
    text = f"{_subject(op, op.view, context)}: {len(plan.steps)} x tcgen05.{verb}.{plan.shape}.x{plan.steps[0][1]}"
    figures = {"op": op.name, "shape": plan.shape, "instructions": len(plan.steps)}
    return Note(NoteKind.TMEM, op.span, text, (catalogue.of(layout), catalogue.of_value(op.view.memory)), figures)
