"""Slices a program down to what decides its accesses, branches and assertions.

    for k in range(0, K, BK):
        acc = dot(load(a[...]), load(b[...]), acc)
    store(c[...], load(c[...]) + acc)          becomes          load(c[...]); store(c[...], 0)

The slice has the same races, and none of the arithmetic. A memory keeps its contents only if they decide something,
as those of a ticket counter do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

from tilewright.lowering.builder import Builder
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, reachable
from tilewright.semantic.ir.dataflow import dependencies, remove_dead, used_values
from tilewright.semantic.ir.effects import Access, effects_of
from tilewright.semantic.ir.ops.memory import root_buffer
from tilewright.semantic.ir.program import Program


def slice_accesses(original: Program, written: Mapping[str, Hashable]) -> Program:
    """`written` names the tensors that may be written, with equal keys for the names of one array."""
    program = original.clone()
    body, tensors = program.body, {x.value: written[x.name] for x in program.parameters if x.name in written}
    live = _live(body, tensors)
    for region in list(body.regions()):
        region.ops = [new for op in region.ops for new in _with_zeros(op, live)]
    remove_dead(body)
    used = used_values(body)
    for region in list(body.regions()):
        region.ops = [op for op in region.ops if not _loads_input(op, tensors) or op.result in used]
    remove_dead(body)
    return program


def _live(body: Region, tensors: Mapping[Value, Hashable]) -> set[Hashable]:
    """The values that decide something, directly or through the contents of a memory."""
    sources = defaultdict[Hashable, list[Hashable]](list)
    for value, operands in dependencies(body, with_controls=True).items():
        sources[value] += operands
    wanted: list[Hashable] = []
    for op in (op for op in body.walk() if not op.pure):
        data = _data(op)
        wanted += [value for value in op.controls if value not in data]
        accesses = [(effect.access, root_buffer(effect.view.memory)) for effect in effects_of(op)]
        for access, memory in accesses:
            contents = "contents", tensors.get(memory, memory)
            sources[op] += [contents]
            if access is not Access.READ:
                sources[contents] += [op]
            if isinstance(op, ops.Atomic) and op.kind is ops.AtomicKind.CAS:
                wanted.append(op)  # It releases only if it succeeds.
        sources[op] += data
        for result in op.results:
            sources[result] += [op]
    return reachable(wanted, sources)


def _data(op: Op) -> list[Value]:
    """The operands that only flow into the op's results or into memory."""
    match op:
        case ops.Store(value=value) | ops.TmemStore(value=value):
            data = [value]
        case ops.Atomic(values=values) | ops.WgmmaWait(values=values):
            data = list(values)
        case ops.Wgmma(a=a, acc=acc):
            data = [a, acc] if isinstance(a, Value) else [acc]
        case _:
            return []
    return [value for value in data if op.operands.count(value) == data.count(value)]


def _with_zeros(op: Op, live: set[Hashable]) -> list[Op]:
    build = Builder(op.span)
    if dead := [value for value in _data(op) if value not in live]:
        op.map_operands(lambda value: build.constant(0, value.dtype, value.shape) if value in dead else value)
    return [*build.ops, op]


def _loads_input(op: Op, tensors: Mapping[Value, Hashable]) -> bool:
    return isinstance(op, ops.Load) and op.view.is_global and op.view.memory not in tensors
