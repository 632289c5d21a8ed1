"""The budget of registers: how many a thread may have, and which tiles fill them."""

from __future__ import annotations

from tilewright.layouts.shapes import linear_part
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.costs import Costs
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value, needed_by
from tilewright.semantic.ir.program import Program
from tilewright.targets import Feature, Target

OTHER_REGISTERS, STAGING_REGISTERS = 24, 12
"""What a thread needs beside its tiles: addresses, counters and temporaries. And more for each buffer that it fills."""
_SLACK_REGISTERS = 12


def producer_registers(program: Program) -> int:
    """For a producer of one thread. Four consumer warpgroups gain from its last few, and two do not."""
    return 40 if program.warps <= 2 * program.target.warpgroup_warps else 32


def registers_at_launch(target: Target, warps: int, blocks_per_sm: int) -> int:
    """Each of a multiprocessor's schedulers has its own quarter of the registers, and whole warps."""
    rounded = -(-warps * blocks_per_sm // target.warpgroup_warps) * target.warpgroup_warps
    most = target.registers_per_block // (target.lanes * rounded)
    return min(most - most % target.role_registers.step, target.registers_per_thread)


def register_limit(program: Program, role: ops.Role | None) -> int:
    """The registers for each thread of a role, or of the code outside any."""
    target = program.target
    roles = next((op.roles for op in program.body.walk() if isinstance(op, ops.Specialize) and role in op.roles), ())
    if role and role.registers:
        return role.registers
    warps = program.warps + sum(each.warps * each.copies for each in roles if each.warps)
    at_launch = registers_at_launch(target, warps, program.blocks_per_sm or 1)
    given = max((each.registers or 0 for each in roles), default=0)
    return _with_spare(program, at_launch, given) if given else at_launch


def _with_spare(program: Program, at_launch: int, helper_registers: int) -> int:
    """The kernel's own warpgroups share what a warpgroup of helpers gives up."""
    target = program.target
    spare = (at_launch - helper_registers) // max(1, program.warps // target.warpgroup_warps)
    return min(at_launch + spare - spare % target.role_registers.step, target.registers_per_thread)


def peak_registers(program: Program) -> int:
    """An estimate for a kernel as it is written: the tiles that are live at its fullest `dot`, and the rest."""
    costs, held = Costs(program.body, program.target, program.warps), held_tiles(program.body)

    def at(dot: ops.Dot) -> int:
        computed = [x for x in (*held[dot], dot.a) if not _is_loaded_operand(x, operands)]
        return sum(map(costs.registers, {*computed, dot.result}))

    dots = [op for op in held if isinstance(op, ops.Dot)]
    operands = {untransposed(x) for dot in dots for x in (dot.a, dot.b)}
    return OTHER_REGISTERS + max(map(at, dots), default=0)


def resident_operands(program: Program, caution: Caution) -> set[ops.Dot]:
    """The `dot`s of loops whose left operand does not change, and for which registers are left after all else.

    `wgmma` reads such an operand from registers, and so leaves the bandwidth of shared memory to the other.
    """
    target, found, group = program.target, set[ops.Dot](), program.target.warpgroup_warps
    loops = {op: op.body.local_values() for op in program.body.walk() if isinstance(op, ops.Loop)}
    if caution or not target.has(Feature.WGMMA):
        return found
    if all(op.a in inside for x, inside in loops.items() for op in x.body.ops if isinstance(op, ops.Dot)):
        return found
    costs, held = Costs(program.body, target, program.warps), held_tiles(program.body)
    limit = registers_at_launch(target, program.warps + 1, 2 if program.warps == group else 1)
    limit = limit if program.warps == group else _with_spare(program, limit, producer_registers(program))
    for loop, inside in loops.items():
        dots = [op for op in loop.body.ops if isinstance(op, ops.Dot)]
        operands = {untransposed(x) for dot in dots for x in (dot.a, dot.b)}
        tiles = {*held[loop], *(dot.a for dot in dots if dot.a in inside)}
        tiles.update(op.result for op in loop.body.ops if isinstance(op, ops.Load))
        tiles = {x for x in tiles if not _is_loaded_operand(x, operands) and (x in inside or x not in operands)}
        tiles |= {dot.result for dot in dots if not isinstance(dot.acc.producer, ops.Dot)}
        room = limit - OTHER_REGISTERS - _SLACK_REGISTERS - sum(map(costs.registers, tiles))
        invariant = [dot for dot in dots if dot.a not in inside and dot.a.dtype.bytes == 2]
        is_whole = all(linear_part(dot.a.shape[0]) >= target.warp_mma.rows * program.warps for dot in invariant)
        if is_whole and sum(map(costs.registers, {dot.a for dot in invariant})) <= room:
            found.update(invariant)
    return found


def untransposed(value: Value) -> Value:
    while isinstance(value.producer, ops.Permute):
        value = value.producer.x
    return value


def _is_loaded_operand(value: Value, operands: set[Value]) -> bool:
    """Such a tile stays in shared memory."""
    return (source := untransposed(value)) in operands and isinstance(source.producer, ops.Load)


def held_tiles(body: Region) -> dict[Op, set[Value]]:
    """For each loop, branch and `dot`, the tiles that stay in registers from before it until after it.

    A broadcast counts as its source, and what can be recomputed from scalars does not count.
    """
    stored = _stored_tiles(body)
    found: dict[Op, set[Value]] = {}

    def visit(region: Region, around: set[Value]) -> None:
        live = {root for value in region.results for root in stored.get(value, ())}
        for op in reversed(region.ops):
            live.difference_update(op.results)
            needs = {root for value in needed_by(op) for root in stored.get(value, ())}
            if isinstance(op, (traits.ControlFlow, ops.Dot)):
                found[op] = around | live | (needs.difference(op.initial) if isinstance(op, ops.Loop) else set())
                for inner in op.regions:
                    visit(inner, found[op])
            live |= needs

    visit(body, set())
    return found


def _stored_tiles(body: Region) -> dict[Value, set[Value]]:
    """For each tile, those whose registers it needs: itself, unless it only rearranges others or is rematerialized."""
    found: dict[Value, set[Value]] = {}
    for op in body.walk():
        found.update((x, {x}) for region in op.regions for x in region.arguments if x.is_tile)
        roots = {root for value in op.operands for root in found.get(value, ())}
        is_free = op.rematerializable and not (roots and isinstance(op, ops.Elementwise))
        found.update((x, roots if is_free else {x}) for x in op.results if x.is_tile)
    return found
