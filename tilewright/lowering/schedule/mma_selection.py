"""Chooses the instructions for each `dot`: `wgmma` or `tcgen05_mma`, else `mma`, else one fused multiply-add at a time.

Operands are staged in shared memory, from where each warp reads just its part. A left operand that was computed, rather
than just loaded, stays in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from tilewright.lang.records import record
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.layouts.shapes import linear_part, repeat_of, with_item
from tilewright.layouts.tensor_memory import FULL_ROWS
from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.registers import resident_operands
from tilewright.lowering.schedule.tcgen05_selection import (
    OPERAND,
    fits_tcgen05,
    may_use_tensor_memory,
    multiply_in_tensor_memory,
)
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dataflow import remove_dead
from tilewright.semantic.ir.dtypes import BOOL, F16, F32, I64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.mma import fits_tensor_cores
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import View
from tilewright.targets import Feature, Target

_LARGEST_BATCH = 16
_RESIDENT_BYTES = 128
"""For each thread."""
_FMA_PER_ITERATION, _MOST_UNROLLED = 2048, 32
StagedOperands = dict[tuple[ops.Dot, int], View]
"""Where pipelining has put operand 0 or 1 of a `dot` in shared memory."""


def operand_dtype(op: ops.Dot, operand: Value, target: Target) -> DType:
    """fp8 is widened to `f16`, which is exact, unless the `dot` allows for the fewer bits in which fp8 MMAs add."""
    is_native = (
        op.fast and operand.dtype.name in target.mma_dtypes and op.a.shape[-1] % target.warp_mma.depth_bytes == 0
    )
    return F16 if operand.dtype.is_fp8 and not (is_native or op.is_scaled) else operand.dtype


def _acc_dtype(dtype: DType) -> DType:
    return F32 if dtype.is_float and dtype.bytes < F32.bytes else dtype


def suits_tensor_cores(op: ops.Dot, target: Target, by_warp: bool = False) -> bool:
    (a, b), (rows, columns) = (operand_dtype(op, x, target) for x in (op.a, op.b)), op.acc.shape[-2:]
    suits = fits_tensor_cores(a, b, _acc_dtype(op.acc.dtype), by_warp) and (a is not F32 or op.tf32)
    suits = suits and {a.name, b.name} <= target.mma_dtypes
    return suits and target.warp_mma.divides(rows, columns, op.a.shape[-1] * a.bytes)


def _fills_warpgroups(shape: Sequence[int], warps: int, target: Target) -> bool:
    least = target.warpgroup_mma
    parts = linear_part(shape[0]) // least.rows * (linear_part(shape[1]) // least.columns)
    return parts >= warps // target.warpgroup_warps > 0


def suits_wgmma(op: ops.Dot, warps: int, target: Target) -> bool:
    return len(op.acc.shape) == 2 and suits_tensor_cores(op, target) and _fills_warpgroups(op.acc.shape, warps, target)


def suits_tcgen05(op: ops.Dot, target: Target) -> bool:
    """A `dot` that still has its block scales is one that `takes_scales` has let through."""
    return op.is_scaled or (suits_tensor_cores(op, target) and fits_tcgen05(op.acc.shape, op.a.dtype, target))


def runs_asynchronously(op: ops.Dot, program: Program) -> bool:
    """Whether the target has an MMA for this `dot` that reads its operands straight from shared memory."""
    if program.target.has(Feature.TCGEN05):
        return program.warps >= program.target.warpgroup_warps and suits_tcgen05(op, program.target)
    return program.target.has(Feature.WGMMA) and suits_wgmma(op, program.warps, program.target)


def select_mmas(
    analyses: Analyses,
    staged: StagedOperands,
    staging_bytes: int,
    caution: Caution,
    remarks: list[Remark],
    f64_mmas: bool,
) -> bool:
    """Replaces each `dot`. One whose operands take more than `staging_bytes` is split along K."""
    program, target, op_contexts = analyses.program, analyses.program.target, dict(analyses.op_contexts())
    # The user's `wgmma_wait`s count the groups in flight, so a kernel with its own `wgmma` gets none from the compiler.
    warpgroups = target.has(Feature.WGMMA) and not any(isinstance(op, ops.Wgmma) for op in op_contexts)
    computed, early = _computed_tiles(program.body), dict[Op, list[Op]]()
    hoisted: dict[tuple[Value, DType], View] = {}
    resident = resident_operands(program, caution) if program.blocks_per_sm and warpgroups else set()
    resident |= _held_in_registers(program, caution)
    has_tensor_memory = may_use_tensor_memory(program)

    def operand(op: ops.Dot, index: int, builder: Builder) -> Value | View:
        value, op_context = (op.a, op.b)[index], op_contexts[op]
        if view := staged.get((op, index)):
            return view
        made, dtype = value.producer, operand_dtype(op, value, target)
        outside = made and op_contexts[made].loops < op_context.loops and op_contexts[made].role is op_context.role
        stays = index == 0 and op in resident and (value in computed or target.is_amd)
        if stays:
            remarks.append(Remark(op.span, "its left operand stays in registers throughout the loop", Rewrite.RESIDENT))
        if made and outside and not stays and len(value.shape) == 2 and 2 * value.type.bytes <= staging_bytes:
            if (value, dtype) not in hoisted:  # It is loop-invariant, so it is staged once.
                before = Builder(op.span)
                hoisted[value, dtype] = before.view(before.staged(before.cast(value, dtype), OPERAND))
                early.setdefault(made, []).extend(before.ops)
                text = "an operand that the loop does not change is staged in shared memory once, before it"
                remarks.append(Remark(op.span, text, Rewrite.STAGED_ONCE))
            return hoisted[value, dtype]
        return builder.cast(value, dtype)

    def expand(op: Op, builder: Builder) -> Sequence[Value] | None:
        if not isinstance(op, ops.Dot):
            return None
        tensor_cores, warps = suits_tensor_cores(op, target, by_warp=f64_mmas), op_contexts[op].warps
        in_registers = op.a in computed or (op in resident and target.is_amd)
        by_warpgroups = warpgroups and suits_tensor_cores(op, target)
        expansion = _DotExpansion(builder, target, warps, by_warpgroups, staging_bytes, tensor_cores, in_registers)
        a, b, acc = operand(op, 0, builder), operand(op, 1, builder), builder.cast(op.acc, _acc_dtype(op.acc.dtype))
        if op.a_scale and op.b_scale:
            left, right = expansion.in_shared(a), expansion.in_shared(b)
            return [multiply_in_tensor_memory(left, right, acc, (op.a_scale, op.b_scale), builder)]
        by_tcgen05 = has_tensor_memory and op_contexts[op].loops and suits_tcgen05(op, target)
        if by_tcgen05 and (result := expansion.by_tcgen05(a, b, acc, is_frugal=caution >= Caution.SERIAL)):
            return [builder.cast(result, op.acc.dtype)]
        if isinstance(a, Value) and isinstance(b, Value):
            return [builder.cast(expansion.multiply(a, b, acc), op.acc.dtype)]
        return [builder.cast(expansion.in_one_piece(a, b, acc), op.acc.dtype)]

    changed = replace_ops(program.body, expand, early)
    if staged:
        remove_dead(program.body, also=(ops.Load,))
    return changed


def _held_in_registers(program: Program, caution: Caution) -> set[ops.Dot]:
    """The `dot`s of loops whose left operand does not change, and is small, on a chip with more registers than LDS."""
    target, found = program.target, set[ops.Dot]()
    if caution or not (cores := target.matrix_cores):
        return found
    threads = program.warps * target.lanes // (1 + cores.repeats_operands)
    for loop in (op for op in program.body.walk() if isinstance(op, ops.Loop)):
        inside = loop.body.local_values()
        dots = [op for op in loop.body.ops if isinstance(op, ops.Dot) and op.a not in inside and len(op.a.shape) == 2]
        dots = [op for op in dots if suits_tensor_cores(op, target) and operand_dtype(op, op.a, target) is op.a.dtype]
        dots = [op for op in dots if linear_part(op.a.shape[0]) >= target.warp_mma.rows * program.warps]
        if sum(x.type.bytes for x in {op.a for op in dots}) <= threads * _RESIDENT_BYTES:
            found.update(dots)
    return found


def _computed_tiles(body: Region) -> set[Value]:
    """The tiles best used from registers: MMA results, whose layout suits the next MMA, and loads of shared memory.

    A load can be made in the layout of its transpose, but an MMA's result cannot.
    """
    made, multiplied = set[Value](), set[Value]()
    for op in _inner_first(body):
        if isinstance(op, traits.ControlFlow):
            for *passed, result in op.ties():
                for found in (made, multiplied):
                    found.update([result] if found.intersection(passed) else ())
            continue
        in_place = (ops.Elementwise, ops.FixLayout, ops.Reshape, ops.Concat, ops.Unpack)
        passes_on = isinstance(op, in_place) and not made.isdisjoint(op.operands)
        passes_on = passes_on or (isinstance(op, ops.Permute) and op.x in made and op.x not in multiplied)
        if isinstance(op, traits.MultipliesInRegisters) or multiplied.intersection(op.operands):
            multiplied.update(op.results)
        loads_shared = isinstance(op, ops.Load) and not op.view.is_global
        if passes_on or loads_shared or isinstance(op, traits.MultipliesInRegisters):
            made.add(op.result)
    return made


def _inner_first(region: Region) -> Iterator[Op]:
    for op in region.ops:
        for inner in op.regions:
            yield from _inner_first(inner)
        yield op


@record
class _DotExpansion:
    build: Builder
    target: Target
    warps: int
    warpgroups: bool
    staging_bytes: int
    tensor_cores: bool
    a_in_registers: bool

    def multiply(self, a: Value, b: Value, acc: Value) -> Value:
        build, batch, depth = self.build, acc.shape[:-2], a.shape[-1]
        if self.tensor_cores and batch and prod(batch) <= _LARGEST_BATCH:
            slabs = []
            for i in range(batch[0]):
                parts = [build.reshape(build.slice(x, 0, i, 1), x.shape[1:]) for x in (a, b, acc)]
                slabs.append(build.reshape(self.multiply(*parts), with_item(acc.shape, 0, 1)))
            return build.add(ops.Concat(tuple(slabs), 0, span=build.span)).result
        tensor_cores = self.tensor_cores and not batch
        least = self.target.warp_mma.depth_bytes // a.dtype.bytes if tensor_cores else 1
        staged_bytes = b.type.bytes + a.type.bytes * (not tensor_cores or self._stages_left(acc))
        if staged_bytes > self.staging_bytes and depth > least:
            part = depth // (2 if linear_part(depth) > least else repeat_of(depth))
            for start in range(0, depth, part):
                left, right = build.slice(a, len(batch) + 1, start, part), build.slice(b, len(batch), start, part)
                acc = self.multiply(left, right, acc)
            return acc
        return self.in_one_piece(a, b, acc)

    def in_one_piece(self, a: Value | View, b: Value | View, acc: Value) -> Value:
        if not self.tensor_cores or len(acc.shape) > 2:
            return self._by_fma(self.in_shared(a), self.in_shared(b), acc)
        left, right = self.in_shared(a) if self._stages_left(acc) else a, self.in_shared(b)
        return self._by_wgmma(left, right, acc) if self._suits_warpgroups(acc) else self._by_mma(left, right, acc)

    def _suits_warpgroups(self, acc: Value) -> bool:
        return self.warpgroups and _fills_warpgroups(acc.shape, self.warps, self.target)

    def _stages_left(self, acc: Value) -> bool:
        """Warpgroups that split the columns each need all of `a`, so they pass it through shared memory anyway."""
        is_split = self._suits_warpgroups(acc) and linear_part(acc.shape[0]) < self.target.warp_mma.rows * self.warps
        return is_split or not self.a_in_registers

    def by_tcgen05(self, a: Value | View, b: Value | View, acc: Value, is_frugal: bool) -> Value | None:
        """None if the operands are too large to stage. If frugal, only the accumulator takes tensor memory."""
        is_stored = isinstance(a, Value) and self.a_in_registers and a.shape[0] % FULL_ROWS == 0 and not is_frugal
        if sum(x.type.bytes for x in (a, b)[is_stored:] if isinstance(x, Value)) > self.staging_bytes:
            return None
        return multiply_in_tensor_memory(a if is_stored else self.in_shared(a), self.in_shared(b), acc, (), self.build)

    def in_shared(self, x: Value | View) -> View:
        return x if isinstance(x, View) else self.build.view(self.build.staged(x, OPERAND))

    def _by_wgmma(self, left: Value | View, right: View, acc: Value) -> Value:
        build = self.build
        result = build.add(ops.Wgmma(left, right, acc, explicit=False, span=build.span)).result
        build.add(ops.WgmmaWait(0, span=build.span))
        return result

    def _by_mma(self, a: Value | View, b: View, acc: Value) -> Value:
        build, step_bytes, cores = self.build, self.target.warp_mma.depth_bytes, self.target.matrix_cores
        if cores and a.shape[1] * a.dtype.bytes % cores.vector_depth_bytes == 0:
            step_bytes = max(step_bytes, cores.vector_depth_bytes)
        step = step_bytes // a.dtype.bytes
        for k in range(0, a.shape[1], step):
            x = build.load(build.part(a, 1, k, step)) if isinstance(a, View) else build.slice(a, 1, k, step)
            y = build.load(build.part(b, 0, k, step))
            acc = build.add(ops.Mma(x, y, acc, explicit=False, span=build.span)).result
        return acc

    def _by_fma(self, a: View, b: View, acc: Value) -> Value:
        """Each step takes as much of K as one vector holds."""
        build, depth, rank = self.build, a.shape[-1], len(acc.shape)
        step = min(linear_part(depth), CHUNK_BYTES // acc.dtype.bytes)
        each = max(1, prod(acc.shape) // (self.target.lanes * self.warps))
        counts = (n for n in range(step, _MOST_UNROLLED + 1, step) if depth % n == 0)
        unrolled = max(n for n in counts if n == step or n * each <= _FMA_PER_ITERATION)

        def multiply(start: Value, total: Value, into: Builder) -> Value:
            for i in range(0, unrolled, step):
                k = into.apply(Formula.ADD, start, i)
                parts = (into.load(into.part(view, axis, k, step)) for view, axis in ((a, rank - 1), (b, rank - 2)))
                left, right = (into.cast(x, acc.dtype) for x in parts)
                total = into.add(ops.OuterProducts(left, right, total, span=into.span)).result
            return total

        if unrolled == depth:
            return multiply(build.constant(0), acc, build)
        body, counter, carried = Builder(build.span), Value(Tile(I64)), Value(acc.type, acc.name)
        region = Region([counter, carried], body.ops, [body.constant(False, BOOL), multiply(counter, carried, body)])
        start, stop, stride = (build.constant(n) for n in (0, depth, unrolled))
        return build.add(ops.Loop(start, stop, stride, (acc,), region, span=build.span)).result
