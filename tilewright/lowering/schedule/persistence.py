"""Makes a grid persistent: each block loops over the kernel's own blocks, here called tiles.

So the producer loads the next tile's operands while the consumer is still writing the last one's result.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.epilogue import Output
from tilewright.lowering.schedule.pairing import pair_tiles
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.analysis.specialization import SMALL
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import BOOL, I64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.size_expressions import NUM_SMS, Apply, Atom, Expression, fold
from tilewright.semantic.ir.types import Tile
from tilewright.targets import Feature

_GROUP_ROWS = 16
"""The height of a tile group (Triton's `GROUP_M`). Tiles that are in flight together then share operands in L2."""
_OVERSUBSCRIPTION = 8
"""Blocks for each place on the GPU, where tiles differ unpredictably. Each costs a start that no earlier tile hides."""


def make_persistent(
    analyses: Analyses,
    pipeline: PipelineAnalysis,
    outputs: list[Output],
    blocks_per_sm: int,
    head: Builder,
    remarks: list[Remark],
    jammed: int = 1,
) -> Region:
    """Hoists the ops that are the same for every tile into `head`. Returns a region that holds the loop over tiles.

    Each tile stands for `jammed` of the user's blocks. The launcher counts those, so some blocks may get no tile.
    """
    paired = pair_tiles(analyses, pipeline, outputs, remarks) if pipeline.paired is None else pipeline.paired
    program, invariant, varying = analyses.program, set(analyses.program.body.arguments), list[Op]()
    for op in program.body.ops:
        if _is_invariant(op, invariant):
            invariant.update(head.add(op).results)
        else:
            varying.append(op)
    sides = [head.apply(Formula.MAXIMUM, _on_device(side, I64, program, head), 0) for side in program.grid]
    total = head.apply(Formula.MUL, head.apply(Formula.MUL, sides[0], sides[1]), sides[2])
    head.assume(head.apply(Formula.GE, total, 0))
    head.assume(head.apply(Formula.LE, total, SMALL * program.target.grid_limits[1]))  # The launcher checks this.
    body, tile = Builder(head.span), Value(Tile(I64), "tile")
    remarks.append(Remark(pipeline.span, "a producer role loads ahead, in persistent blocks", Rewrite.PRODUCER))
    first, stride = (
        head.add(ops.Position(x, span=head.span)).result for x in (ops.Quantity.PROGRAM_ID, ops.Quantity.NUM_PROGRAMS)
    )
    uneven = _uneven_axis(pipeline, remarks) if paired is None else None
    program.oversubscription = _oversubscription(pipeline, paired is not None or jammed > 1, remarks)
    if grouped := _grouped_axes(pipeline) if uneven is None else None:
        text = f"blocks walk axis {grouped[0]} of the grid in groups of {_GROUP_ROWS} tiles, to share operands in L2"
        remarks.append(Remark(pipeline.span, text, Rewrite.TILE_GROUPS))
    if uneven is not None:
        ids = _balanced_ids(_two_in_a_row(tile, first, stride, total, body), sides, uneven, body)
    elif paired is None:
        ids = _program_ids(tile, sides, grouped, _GROUP_ROWS, body)
    else:  # The blocks of a cluster take an even tile and the next.
        program.require_even(paired)
        pair = body.apply(Formula.FLOOR_DIV, tile, 2)
        halved = [head.apply(Formula.FLOOR_DIV, side, 1 + (axis == paired)) for axis, side in enumerate(sides)]
        rows = _GROUP_ROWS // 2 if grouped and grouped[0] == paired else _GROUP_ROWS
        ids = _program_ids(pair, halved, grouped, rows, body)
        even = body.apply(Formula.MUL, ids[paired], 2)
        ids[paired] = body.apply(Formula.ADD, even, body.apply(Formula.MOD, tile, 2))
    _assume_in_grid(ids, analyses, body)
    region = Region([tile], [*body.ops, *varying], [])
    for group in pipeline.groups:
        group.region = region if group.region is program.body else group.region

    def renumber(op: Op, build: Builder) -> list[Value] | None:
        if isinstance(op, ops.Position) and op.quantity is ops.Quantity.CLUSTER_RANK:
            return [build.constant(0)]
        if isinstance(op, ops.Position) and op.quantity in (ops.Quantity.PROGRAM_ID, ops.Quantity.NUM_PROGRAMS):
            return [(ids if op.quantity is ops.Quantity.PROGRAM_ID else sides)[op.axis]]
        return None

    replace_ops(region, renumber)
    region.results = [head.constant(False, BOOL)]
    _relaunch(program, blocks_per_sm, jammed, cluster=1 if paired is None else 2)
    return Region([], [ops.Loop(first, total, stride, (), region, span=head.span)], [])


def _assume_in_grid(ids: list[Value], analyses: Analyses, build: Builder) -> None:
    """Adds `assume`s that give the computed program ids the ranges that `program_id` had."""
    for axis, value in enumerate(ids):
        build.assume(build.apply(Formula.GE, value, 0))
        build.assume(build.apply(Formula.LT, value, analyses.ranges.grid[axis]))


def _is_invariant(op: Op, invariant: set[Value]) -> bool:
    if isinstance(op, ops.Position):
        return op.quantity is ops.Quantity.NUM_SMS
    is_arithmetic = isinstance(op, (ops.Constant, ops.Elementwise)) and op.result.is_scalar
    return (is_arithmetic or isinstance(op, ops.Assume)) and invariant.issuperset(op.operands)


def _on_device(expression: Expression, dtype: DType, program: Program, build: Builder) -> Value:
    """Emits the ops that compute a size expression. If it is a literal, it takes `dtype`."""
    names = {each.name: each.value for each in program.parameters} | program.dimensions

    def leaf(x: Atom) -> Value | Number:
        if x == NUM_SMS:
            return build.add(ops.Position(ops.Quantity.NUM_SMS, span=build.span)).result
        return names[x] if isinstance(x, str) else x

    def typed(x: Value | Number, dtype: DType) -> Value:
        return x if isinstance(x, Value) else build.constant(x, dtype)

    def apply(node: Apply[Atom], folded: Iterator[Value | Number]) -> Value:
        operands = list(folded)
        values = operands[1:] if node.formula is Formula.WHERE else operands
        common = next((x.dtype for x in values if isinstance(x, Value)), node.dtype)
        inputs = tuple(typed(x, common) for x in operands)
        return build.add(ops.Elementwise(node.formula, inputs, node.dtype, span=build.span)).result

    return typed(fold(expression, leaf, apply), dtype)


def _relaunch(program: Program, blocks_per_sm: int, jammed: int, cluster: int) -> None:
    tiles: Expression = program.grid[0]
    for side in (*program.grid[1:], jammed):
        tiles = tiles if side == 1 else Apply(Formula.MUL, I64, (tiles, side))
    launched = blocks_per_sm * program.oversubscription
    most: Expression = NUM_SMS if launched == 1 else Apply(Formula.MUL, I64, (NUM_SMS, launched))
    most = most if cluster == 1 else Apply(Formula.AND, I64, (most, -cluster))
    program.grid = Apply(Formula.MINIMUM, I64, (tiles, most)), 1, 1
    program.blocks_per_sm, program.cluster = blocks_per_sm, (cluster, 1, 1)


def _depends_on_a_tensor(loop: ops.Loop, pipeline: PipelineAnalysis) -> bool:
    return any(isinstance(value.producer, ops.Load) for value in pipeline.backward_slice(loop.controls))


def _oversubscription(pipeline: PipelineAnalysis, in_twos: bool, remarks: list[Remark]) -> int:
    """No order fixed in advance evens out lengths from a tensor. The GPU does, if it has blocks waiting to start."""
    around = (op for group in pipeline.groups for x in group.operands for op in pipeline.ancestors[x.load])
    uneven = [op for op in dict.fromkeys(around) if isinstance(op, ops.Loop) and pipeline.grid_axes_of(op.controls)]
    if not (loops := [loop for loop in uneven if _depends_on_a_tensor(loop, pipeline)]):
        return 1
    if reason := "blocks pair up, or take two tiles" if in_twos else _why_no_spare_blocks(pipeline):
        remarks.append(Remark(loops[0].span, f"tiles are dealt out evenly by number, whatever their lengths: {reason}"))
        return 1
    text = f"its length depends on a tensor, so {_OVERSUBSCRIPTION} times as many blocks as fit share out the tiles"
    remarks.append(Remark(loops[0].span, text, Rewrite.OVERSUBSCRIPTION))
    return _OVERSUBSCRIPTION


def _why_no_spare_blocks(pipeline: PipelineAnalysis) -> str | None:
    """A tile that waited for another would hang, if that one's block could not start."""
    if pipeline.target.has(Feature.TCGEN05):
        return "a spare block could start with no tensor memory free for it"
    if not all(pipeline.can_run_ahead(op.controls) for op in pipeline.ancestors if isinstance(op, ops.Loop)):
        return "a loop ends on an atomic, a `dot` or memory that the kernel writes"
    if any(isinstance(x, ops.InlinePtx) or (isinstance(x, ops.Load) and x.cache == "cv") for x in pipeline.ancestors):
        return "with `inline_ptx` or a volatile load, one may wait for another"
    return None


def _uneven_axis(pipeline: PipelineAnalysis, remarks: list[Remark]) -> int | None:
    """The grid axis along which a loop grows or shrinks, as a causal one does.

    If both its ends move, its length may be the same throughout, and then tile groups are worth more.
    """
    for loop in dict.fromkeys(group.loop for group in pipeline.groups if group.loop and group.operands):
        if not loop.stop or _depends_on_a_tensor(loop, pipeline):
            continue
        axes = pipeline.grid_axes_of(loop.controls)
        has_fixed_end = pipeline.grid_axes_of([loop.start]) != pipeline.grid_axes_of([loop.stop])
        if len(axes) == 1 and (has_fixed_end or not _grouped_axes(pipeline)):
            text = f"each block takes tiles from both ends of axis {min(axes)} of the grid, to even out their lengths"
            remarks.append(Remark(loop.span, text, Rewrite.BALANCE))
            return min(axes)
    return None


def _two_in_a_row(tile: Value, block: Value, blocks: Value, total: Value, build: Builder) -> Value:
    """Renumbers the tiles, so that those which a block takes in rounds 2n and 2n + 1 are neighbours.

    If the tiles run out in these two rounds, only the first blocks get two.
    """
    turn = build.apply(Formula.MOD, build.apply(Formula.FLOOR_DIV, tile, blocks), 2)
    base = build.apply(Formula.SUB, build.apply(Formula.SUB, tile, block), build.apply(Formula.MUL, turn, blocks))
    doubles = build.apply(Formula.MAXIMUM, build.apply(Formula.SUB, build.apply(Formula.SUB, total, base), blocks), 0)
    before = build.apply(Formula.ADD, block, build.apply(Formula.MINIMUM, block, doubles))
    return build.apply(Formula.MAXIMUM, build.apply(Formula.ADD, build.apply(Formula.ADD, base, before), turn), 0)


def _balanced_ids(tile: Value, sides: list[Value], axis: int, build: Builder) -> list[Value]:
    """Walks the axis first, as n - 1, 0, n - 2, 1, ..., so that any two neighbours have about the same work in all."""
    order = [axis, *(other for other in range(3) if other != axis)]
    step, *others = _program_ids(tile, [sides[each] for each in order], None, 1, build)
    half, is_odd = (
        build.apply(Formula.FLOOR_DIV, step, 2),
        build.apply(Formula.EQ, build.apply(Formula.MOD, step, 2), 1),
    )
    from_end = build.apply(Formula.SUB, build.apply(Formula.SUB, sides[axis], 1), half)
    return [*others[:axis], build.apply(Formula.WHERE, is_odd, half, from_end), *others[axis:]]


def _grouped_axes(pipeline: PipelineAnalysis) -> tuple[int, int] | None:
    """Two axes of the grid such that each has an operand that does not change along the other."""
    followed = [pipeline.grid_axes(stream) for group in pipeline.groups if group.loop for stream in group.operands]
    for pair in combinations(range(3), 2):
        if all(any(axes & set(pair) == {axis} for axes in followed) for axis in pair):
            return pair
    return None


def _program_ids(
    tile: Value, sides: list[Value], grouped: tuple[int, int] | None, group_rows: int, build: Builder
) -> list[Value]:
    sides, ids = [build.apply(Formula.MAXIMUM, side, 1) for side in sides], dict[int, Value]()

    def split(number: Value, size: Value) -> tuple[Value, Value]:
        return build.apply(Formula.FLOOR_DIV, number, size), build.apply(Formula.MOD, number, size)

    if grouped:
        rows, columns = (sides[axis] for axis in grouped)
        ids[3 - sum(grouped)], tile = split(tile, build.apply(Formula.MUL, rows, columns))
        tile_group, within = split(tile, build.apply(Formula.MUL, columns, group_rows))
        top = build.apply(Formula.MUL, tile_group, group_rows)
        height = build.apply(Formula.MINIMUM, build.apply(Formula.SUB, rows, top), group_rows)
        ids[grouped[1]], row = split(within, build.apply(Formula.MAXIMUM, height, 1))
        ids[grouped[0]] = build.apply(Formula.ADD, top, row)
    else:
        tile, ids[0] = split(tile, sides[0])
        ids[2], ids[1] = split(tile, sides[1])
    return [ids[axis] for axis in range(3)]
