"""Keeps the buffers of a loop's `tcgen05_mma`s in tensor memory throughout it, so that MMAs can outlast an iteration.

    for ...:                                    store(sums, acc)
        store(sums, acc * decay)                for ...:
        tcgen05_mma(a, b, sums)                     store(sums, load(sums) * decay)
        acc = load(sums)                            tcgen05_mma(a, b, sums)
                                                acc = load(sums)

An accumulator that only passes from one MMA to the next is never loaded. An operand gets two slots, which the
iterations use in turn, so that one is filled while an MMA reads the other.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.lowering.builder import Builder
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.rings import slot_of
from tilewright.lowering.schedule.tcgen05_selection import ACCUMULATOR, OPERAND
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, field_names, map_items
from tilewright.semantic.ir.dataflow import remove_dead, users_in
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile, TmemBuffer
from tilewright.semantic.ir.views import View

_SLOTS = 2


def keep_in_tensor_memory(body: Region, remarks: list[Remark]) -> bool:
    regions = [region for region in body.regions() if _buffers(region, ACCUMULATOR)]
    for region in regions:
        _join_chains(region)
    loops = [(op, parent) for parent in body.regions() for op in parent.ops if isinstance(op, ops.Loop)]
    for loop, parent in loops:  # An outer loop comes first, so it does not take what an inner one hoists.
        if loop.body in regions:
            before, after = Builder(loop.span), Builder(loop.span)
            renamed = _hoist_accumulators(loop, before, after, remarks)
            _hoist_operands(loop, before)
            at = parent.ops.index(loop)
            parent.ops[at : at + 1] = [*before.ops, loop, *after.ops]
            parent.substitute(renamed)
    if regions:
        remove_dead(body, also=(ops.TmemLoad,))
    return bool(regions)


def _buffers(region: Region, reason: str) -> list[ops.Tmem]:
    return [op for op in region.ops if isinstance(op, ops.Tmem) and op.reason == reason]


def _join_chains(region: Region) -> None:
    """A `dot` that is the only use of another's result, and adds to it, takes over its buffer."""
    users = users_in(region)
    for store in [op for op in region.ops if isinstance(op, ops.TmemStore)]:
        load, is_sum = store.value.producer, store.view.memory.producer in _buffers(region, ACCUMULATOR)
        if is_sum and isinstance(load, ops.TmemLoad) and load in region.ops and users[store.value] == [store]:
            region.ops = [op for op in region.ops if op not in (store, load, store.view.memory.producer)]
            region.substitute({store.view.memory: load.view.memory})


def _hoist_accumulators(loop: ops.Loop, before: Builder, after: Builder, remarks: list[Remark]) -> dict[Value, Value]:
    """Returns the loads that replace the loop's results."""
    body, top, renamed = loop.body, Builder(loop.span), dict[Value, Value]()
    buffers, users, resident = _buffers(body, ACCUMULATOR), users_in(body), set[Value]()
    before.ops += buffers
    dropped: set[Op] = set(buffers)
    for first, carried, following, result in list(loop.ties()):
        if not (isinstance(load := following.producer, ops.TmemLoad) and load.view.memory.producer in buffers):
            continue
        if (sums := load.view.memory) in resident:
            continue
        resident.add(sums)
        sums.name, top.span = carried.name, load.span
        before.add(ops.TmemStore(before.view(sums), first, span=load.span))
        renamed[result] = after.add(ops.TmemLoad(after.view(sums), span=load.span)).result
        renamed[carried] = top.add(ops.TmemLoad(top.view(sums), span=load.span)).result
        renamed[result].name, renamed[carried].name = result.name, carried.name
        dropped.update(op for op in users[carried] if isinstance(op, ops.TmemStore) and op.view.memory is sums)
        text = "its accumulator stays in tensor memory from one iteration to the next"
        remarks.append(Remark(load.span, text, Rewrite.RESIDENT_ACCUMULATOR))
    body.ops = [*top.ops, *(op for op in body.ops if op not in dropped)]
    return renamed


def _hoist_operands(loop: ops.Loop, before: Builder) -> None:
    if not (buffers := _buffers(loop.body, OPERAND)):
        return
    top, slot, slots = Builder(loop.span), Value(Tile(I64), "slot"), dict[Value, View]()
    for op in buffers:
        doubled = before.add(replace(op, type=TmemBuffer(op.type.dtype, (_SLOTS, *op.type.shape))))
        slots[op.result] = slot_of(doubled.result, slot, top)
    loop.carry(before.constant(0), slot, top.apply(Formula.MOD, top.apply(Formula.ADD, slot, 1), _SLOTS))
    loop.body.ops = [*top.ops, *(op for op in loop.body.ops if op not in buffers)]
    for user in (op for op in loop.body.ops if not slots.keys().isdisjoint(op.operands)):
        for name in field_names(type(user)):
            setattr(user, name, map_items(getattr(user, name), View, lambda view: slots.get(view.memory, view)))
