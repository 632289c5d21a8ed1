"""Warns where a kernel will be much slower than its source suggests."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.layouts.registers import REGISTER_BYTES
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.mma_selection import suits_tensor_cores
from tilewright.lowering.schedule.registers import register_limit
from tilewright.lowering.schedule.streams import asks_for_stages
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import F32
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import formula_of
from tilewright.semantic.ir.program import Program

_PIPELINED = (Rewrite.TMA_LOAD, Rewrite.ASYNC_COPY, Rewrite.PREFETCH, Rewrite.REGISTER_PREFETCH)


def find_slow_paths(written: Program, lowered: Analyses, remarks: list[Remark]) -> list[Diagnostic]:
    found = (*_ignored_stages(written, remarks), *_promoted_dots(written), *_oversized_tiles(lowered))
    return list({(each.code, each.primary.span): each for each in found}.values())


def _ignored_stages(program: Program, remarks: list[Remark]) -> Iterator[Diagnostic]:
    for loop in filter(asks_for_stages, program.body.walk()):
        nested = {x for op in loop.body.walk() if isinstance(op, ops.Loop) for x in op.body.walk()}
        loads = {op.span for op in loop.body.walk() if isinstance(op, ops.Load) and op not in nested}
        about = [remark for remark in remarks if remark.span in loads or remark.span == loop.span]
        if not any(remark.applied in _PIPELINED for remark in about):
            reasons = dict.fromkeys(x.text for x in about if not x.applied and not x.steps)
            notes = tuple(reasons) or ("the loop loads no tile of a tensor that a ring buffer could hold",)
            message = f"`stages={loop.stages}` is ignored, since no load of this loop goes through a ring buffer"
            yield Diagnostic(Code.IGNORED_STAGES, message, Label(loop.span), notes=notes)


def _promoted_dots(program: Program) -> Iterator[Diagnostic]:
    for dot in program.body.walk():
        if not isinstance(dot, ops.Dot) or dot.a.dtype is not F32 or dot.tf32:
            continue
        casts = [op for x in (dot.a, dot.b) if (op := x.producer) and formula_of(op) is Formula.CAST]
        narrow = [op.operands[0].dtype for op in casts if op.span == dot.span and op.operands[0].dtype.is_float]
        if narrow and suits_tensor_cores(replace(dot, tf32=True), program.target):
            message = f"this `dot` leaves the tensor cores, since one operand is `f32` and the other `{narrow[0]}`"
            advice = f"convert the `f32` one with `.to({narrow[0]})`, or say that you mean it with `.to(f32)`"
            yield Diagnostic(Code.PROMOTED_DOT, message, Label(dot.span), help=advice)


def _oversized_tiles(analyses: Analyses) -> Iterator[Diagnostic]:
    """Counts only what surely stays in registers around an MMA, so a kernel that this passes may still spill."""
    program = analyses.program
    around = {op: loop for loop in program.body.walk() if isinstance(loop, ops.Loop) for op in loop.body.ops}
    for op, context in analyses.op_contexts():
        if isinstance(op, (ops.Wgmma, ops.Mma)) and not op.explicit:
            loop = around.get(op)
            carried = [x for x in loop.body.arguments if x.is_tile] if loop else []
            tiles = max([op.result], carried, key=lambda tiles: sum(map(_registers, tiles)))
            if (total := sum(map(_registers, tiles))) >= (limit := register_limit(program, context.role)):
                large = [x for x in tiles if 8 * _registers(x) >= limit]
                names = ", ".join(f"{f'`{x.name}`' if x.name else 'a tile'} ({x.type}: {_registers(x)})" for x in large)
                message = (
                    f"these tiles take {total} registers, and a thread has {limit} for everything, so they will spill"
                )
                advice = "use smaller tiles" + ", or more warps" * (context.warps < 2 * program.target.warpgroup_warps)
                yield Diagnostic(Code.SPILL, message, Label(op.span), help=advice, notes=(names,) * bool(names))
                return


def _registers(value: Value) -> int:
    return value.layout.size * value.dtype.bytes // REGISTER_BYTES if value.layout else 0
