"""Works out the kernel's parameters, tensor maps and log sites."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.lang.errors import error
from tilewright.layouts.instructions.nvidia.descriptors import BulkCopy
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.lowering.abi import Interface, Printed, Site, SiteKind, Slot, SlotKind, TensorMap
from tilewright.lowering.sync.dependent_launch import overlaps
from tilewright.semantic.analysis.analyses import Analyses, OpContext
from tilewright.semantic.ir import ops, tma
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dataflow import used_values
from tilewright.semantic.ir.effects import Access, Effect, effects_of
from tilewright.semantic.ir.ops.asynchronous import BulkTransfer
from tilewright.semantic.ir.program import Program


@dataclass
class OpResources:
    """Which tensor map and which log site each op uses, and what the barriers need."""

    copies: dict[Op, tuple[int, BulkCopy]] = field(default_factory=dict)
    sites: dict[Op, int] = field(default_factory=dict)
    barriers: list[ops.MBarriers] = field(default_factory=list)
    cluster_scope: set[Value] = field(default_factory=set)
    """The mbarriers through which a block may publish its threads' accesses to a peer. They take a slow fence."""
    accesses_peers: bool = False
    """Whether anything but an arrival names another block's memory. A proxy fence must then reach that far."""
    pairs: bool = False
    """Whether each `tcgen05_mma` works on two blocks."""


def check_bulk_copies(analyses: Analyses) -> None:
    """Rejects the TMA copies whose view of a tensor breaks a rule of TMA, whatever the buffer."""
    for op, _ in analyses.op_contexts():
        if not isinstance(op, BulkTransfer):
            continue
        view, name, unit = op.view, analyses.names[op.view.memory], analyses.tensors[op.view.memory].unit
        if obstacle := tma.window_obstacle(view, analyses.program.target, unit, lambda x: analyses.ranges[x].alignment):
            raise error(Code.TMA, f"TMA cannot copy `{name}` here: {obstacle.reason}", op.span, help=obstacle.help)
        if isinstance(op, ops.TmaStore) and any(analyses.ranges[index.origin].high < 0 for index in view.indices):
            message = f"a TMA store cannot start at a negative index of `{name}`"
            raise error(Code.TMA, message, op.span, help="use `store`")


def plan_interface(analyses: Analyses, warps: int, shared_bytes: int, debug: bool) -> tuple[Interface, OpResources]:
    program, resources = analyses.program, OpResources()
    maps: dict[TensorMap, int] = {}
    sites: list[Site] = []
    quantities = set()
    for op, op_context in analyses.op_contexts():
        if isinstance(op, BulkTransfer):
            window = op_context.window(op.buffer)
            assert window is not None
            plan = op.plan(window, op_context)
            resources.copies[op] = maps.setdefault(_tensor_map(op, plan, analyses), len(maps)), plan
        elif isinstance(op, ops.MBarriers):
            resources.barriers.append(op)
        elif isinstance(op, ops.Position):
            quantities.add(op.quantity)
        elif site := _site(op, op_context, debug):
            resources.sites[op] = len(sites)
            sites.append(site)
    resources.pairs = _works_in_pairs(program)
    if resources.pairs or _threads_share_across_blocks(analyses):
        resources.cluster_scope = {
            op.barrier.memory for op in program.body.walk() if isinstance(op, ops.Arrive) and op.barrier.peer
        }
    resources.accesses_peers = resources.pairs or any(
        effect.view.peer for op in program.body.walk() if not isinstance(op, ops.Arrive) for effect in effects_of(op)
    )
    used = used_values(program.body)
    slots = [Slot(SlotKind.TENSOR_MAP, index=i) for i in range(len(maps))]
    for parameter in program.parameters:
        name, value = parameter.name, parameter.value
        if value in used and value.is_scalar:
            slots.append(Slot(SlotKind.SCALAR, name))
        elif value in used:
            strided = [d for d in range(len(value.shape)) if d != analyses.tensors[value].unit]
            slots += [Slot(SlotKind.POINTER, name), *(Slot(SlotKind.STRIDE, name, d) for d in strided)]
    slots += [Slot(SlotKind.DIMENSION, name) for name, value in program.dimensions.items() if value in used]
    slots += [Slot(SlotKind.NUM_SMS)] * (ops.Quantity.NUM_SMS in quantities)
    slots += [Slot(SlotKind.GRID, index=axis) for axis in range(3) if analyses.specialization.folded]
    slots += [Slot(SlotKind.LOG)] * bool(sites)
    symbol = "tile_" + "".join(c if c.isascii() else f"u{ord(c):x}" for c in program.name)
    described = tuple(slots), tuple(maps), tuple(sites)
    launch = program.blocks_per_sm * program.oversubscription, overlaps(program)
    return Interface(symbol, program.target.lanes * warps, shared_bytes, *described, *launch), resources


def _works_in_pairs(program: Program) -> bool:
    """Every `tcgen05` instruction of a kernel must name the same `.cta_group`."""
    work = [op for op in program.body.walk() if isinstance(op, (ops.Tcgen05Mma, ops.Tcgen05Copy))]
    pairs = [op for op in work if isinstance(op, ops.Tcgen05Mma) and op.pair]
    if pairs and (alone := next((op for op in work if op not in pairs), None)):
        message = f"this `{alone.name}` works in one block, and the hardware cannot mix that with pairs in one kernel"
        advice = "give every `tcgen05_mma` `pair=True`, and fill tensor memory with `store`"
        raise error(Code.INSTRUCTION, message, alone.span, related=[Label(pairs[0].span, "for a pair")], help=advice)
    return bool(pairs)


def _threads_share_across_blocks(analyses: Analyses) -> bool:
    """Whether threads access a peer's buffer, or a tensor that is also written elsewhere in the kernel."""
    effects = [effect for op in analyses.program.body.walk() for effect in effects_of(op)]
    return needs_tensor_order(effects, analyses) or any(x.view.peer and not x.async_proxy for x in effects)


def needs_tensor_order(effects: Iterable[Effect], analyses: Analyses) -> bool:
    """Whether threads access a tensor that is written, beside another access. Each remote arrival is then a fence."""
    uses: dict[str, list[Effect]] = {}
    for effect in effects:
        if effect.view.is_global:
            uses.setdefault(analyses.storage(effect.view.memory), []).append(effect)
    return any(
        len(each) > 1 and any(x.access is not Access.READ for x in each) and not all(x.async_proxy for x in each)
        for each in uses.values()
    )


def _tensor_map(op: BulkTransfer, plan: BulkCopy, analyses: Analyses) -> TensorMap:
    axes = op.view.axes
    windows = [axes.index(axis) for axis in plan.order]
    others = [d for d in reversed(range(len(axes))) if d not in windows]
    box = (*(plan.box[axis] for axis in plan.order), *[1] * len(others))
    swizzle_bytes = plan.memory.width_bytes if plan.memory.width_bytes > CHUNK_BYTES else 0
    return TensorMap(analyses.names[op.view.memory], op.view.dtype.name, (*windows, *others), box, swizzle_bytes)


def _site(op: Op, op_context: OpContext, debug: bool) -> Site | None:
    items: tuple[str | Printed, ...]
    match op:
        case ops.Print():
            kind = SiteKind.PRINT
            items = tuple(x if isinstance(x, str) else Printed(x.dtype.name, x.shape) for x in op.items)
        case ops.Assert():
            kind, items = SiteKind.ASSERT, (op.message,)
        case ops.Wait() if debug:
            kind, items = SiteKind.HANG, (op.barrier.memory.name or "mbarriers",)
        case _:
            return None
    span = op.span.in_user_code()
    text = span.source.quote(span.line).strip()
    file = f"{span.source.call}: {span.source.file}" if span.source.call else span.source.file
    return Site(kind, file, span.line, text, op_context.role.name if op_context.role else None, items)
