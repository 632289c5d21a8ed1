"""Makes rematerialized index tiles cheap: lanes share their divisions, and no loop holds them in registers for nothing.

To store whole rows, every lane of a warp needs the same 16 values of `pixel // Q`. Each lane computes one instead, and
shuffles hand them out.
"""

from __future__ import annotations

from tilewright.layouts.registers import RegisterLayout
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.analysis.ranges import Range
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, needed_by, reachable
from tilewright.semantic.ir.dtypes import I32, I64, U32
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import formula_of

SHARED_DIVISION = "lanes that need the same quotients each compute a few"
_DIVISIONS = (Formula.FLOOR_DIV, Formula.CEIL_DIV, Formula.MOD)
_LEAST_SAVING = 4


def slow_divisions(analyses: Analyses) -> set[Op]:
    """The divisions by a run-time value. LLVM hoists those that an innermost loop repeats, and could not a shuffle."""
    body = analyses.program.body
    loops = (op for op in body.walk() if isinstance(op, ops.Loop) and op.is_innermost)
    hoisted = {op for loop in loops for op in loop.body.walk() if analyses.varying.isdisjoint(op.results)}
    divisions = (op for op in body.walk() if formula_of(op) in _DIVISIONS and op not in hoisted)
    return {op for op in divisions if op.result.dtype.is_integer and analyses.ranges[op.operands[1]].constant is None}


def spread_over_lanes(layout: RegisterLayout) -> RegisterLayout | None:
    """The layout with registers moved to the lanes that held replicas, or None if that saves little."""
    spare = list(reversed(layout.register))
    lanes = [basis if any(basis) or not spare else spare.pop() for basis in layout.lane]
    spread = RegisterLayout.from_threads(layout.shape, [*lanes, *layout.warp], layout.lanes)
    return spread if layout.is_permutation and spread.size * _LEAST_SAVING <= layout.size else None


def hand_out(value: Value, layout: RegisterLayout, known: Range) -> list[Op]:
    """The ops that convert a tile to that layout, in 32 bits if they are enough."""
    assert value.producer is not None
    span, made = value.producer.span, list[Op]()

    def add(op: Op, into: RegisterLayout | None) -> Value:
        made.append(op)
        op.result.layout, op.result.why = into, value.why
        return op.result

    word = next(filter(known.fits, (U32, I32)), None) if value.dtype is I64 else None
    source = add(ops.Elementwise(Formula.CAST, (value,), word, span=span), value.layout) if word else value
    moved = add(ops.ConvertLayout(source, reason=SHARED_DIVISION, span=span), layout)
    if word:
        add(ops.Elementwise(Formula.CAST, (moved,), I64, span=span), layout)
    return made


def sink_indices(body: Region, rematerialized: set[Op]) -> None:
    """Moves the rematerialized indices of gathers to just after the last loop that comes before their first use."""
    sources = {op.result: op.operands for op in rematerialized}
    origins = (index.origin for op in body.walk() for effect in effects_of(op) for index in effect.view.indices)
    indices = reachable(origins, sources).intersection(sources)
    for region in body.regions() if indices else ():
        placed = list[Op]()
        for op in region.ops:
            if isinstance(op, ops.Loop):
                needed, passed = set(needed_by(op)), list[Op]()
                for earlier in reversed(placed):
                    if indices.intersection(earlier.results) and earlier.result not in needed:
                        passed.append(earlier)
                    else:
                        needed.update(needed_by(earlier))
                moved = set(passed)
                placed = [*(x for x in placed if x not in moved), op, *reversed(passed)]
            else:
                placed.append(op)
        region.ops = placed
