"""Turns stages into the programs that are printed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.polynomials import product
from tilewright.semantic.gradients.stages import Stage, is_mutable
from tilewright.semantic.gradients.workspace import digits_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, captured, needed_by, slice_within
from tilewright.semantic.ir.dataflow import LOADS_AND_CONTROL, remove_dead
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.program import Parameter, Program
from tilewright.semantic.ir.size_expressions import NUM_SMS, free_names
from tilewright.semantic.ir.verifier import verify


def program_of(cx: Context, stage: Stage, anchor: Value, is_forward: bool = False) -> Program:
    """The `anchor` is passed to a kernel that would have no tensor, and so no device."""
    forward, b, counts = cx.program, cx.builder(), list(stage.axes.values())
    sides = [*counts[:2], *[product(counts[2:])] * bool(counts[2:])]
    places = [b.emit(ops.Position(ops.Quantity.PROGRAM_ID, at, span=b.span))[0] for at in range(len(sides))]
    places[2:] = digits_of(cx, b, places[2], counts[2:]) if counts[2:] else []
    for axis, place in zip(stage.axes, places):
        place.name = axis.name
    b.replay(stage.body, dict(zip(stage.axes, places)))
    ops.drop_marks(body := b.body)
    remove_dead(body, also=LOADS_AND_CONTROL)
    _load_first(body)
    for op in body.walk():
        if isinstance(op, ops.Load) and not op.result.name:
            op.result.name = f"{op.view.memory.name}_{'tile' if op.result.is_tile else 'item'}"

    own, used = {x.value: x for x in forward.parameters}, set(captured(body))
    written = {x.view.memory for x in stage.writes}
    tensors = [x for x in cx.extents if x in used or (is_forward and x in own)]
    tensors = tensors if set(tensors) - written else [anchor, *tensors]
    parameters = [_parameter(cx, x, written, own.get(x) if is_forward else None) for x in tensors]
    x, y, z = grid = (*map(cx.expression, sides), 1, 1, 1)[:3]
    in_types = {name for each in parameters for extent in each.extents for name in free_names(extent)}
    names = in_types | {name for side in grid for name in free_names(side)} | {x.name for x in used}
    names |= {NUM_SMS, *(name for x, name in cx.host_names.items() if is_forward and x is not cx.num_sms)}
    # A dimension that would be inferred from a padded extent is passed instead.
    given = [x for x in parameters if not (x.is_result or x.is_scratch)]
    padded = {name for x in given if x.value not in own for extent in x.extents for name in free_names(extent)}
    padded -= {extent for x in given for extent in x.extents}
    dimensions = {name: value for name, value in forward.dimensions.items() if name in in_types - padded}
    numbers = [
        Parameter(name, value, forward.span)
        for value, name in cx.host_names.items()
        if name in names and name not in dimensions
    ]
    parameters = sorted([*parameters, *numbers], key=lambda each: (each.is_scratch, each.is_result))
    body.arguments = [*(each.value for each in parameters), *dimensions.values()]
    program = replace(
        forward,
        name=cx.fresh(f"{forward.name}_{stage.name}"),
        parameters=parameters,
        dimensions=dimensions,
        body=body,
        grid=(x, y, z),
        warps=stage.warps,
        resident=False,
        requirements=[each for each in cx.requirements if names >= set(free_names(each.condition))],
    )
    verify(program)
    _leave_broadcasts_implicit(body)
    return program


def _parameter(cx: Context, tensor: Value, written: Collection[Value], own: Parameter | None) -> Parameter:
    if own:
        return own
    is_written, is_scratch = tensor in written, tensor in written and getattr(tensor.type, "mutable", False)
    if not is_written:
        tensor.type = replace(tensor.type, mutable=False)  # type: ignore[call-arg]
    extents, fill = tuple(map(cx.expression, cx.extents[tensor])), 0 if is_written and tensor in cx.zeroed else None
    is_result = is_written and not is_scratch
    return Parameter(tensor.name or "", tensor, cx.program.span, extents, is_result, fill, None, is_scratch)


def _load_first(body: Region) -> None:
    """ptxas moves no load above the barrier of a reduction, so each would wait for memory in its turn."""
    for region in body.regions():
        if any(isinstance(op, ops.Dot | ops.Loop | ops.If) for op in region.ops):
            continue
        early, late = list[Op](), set[Value]()
        for op in region.ops:
            is_index = op.pure and not op.regions and not any(x.dtype.is_float and x.is_tile for x in op.results)
            if late.isdisjoint(needed_by(op)) and (is_index or (isinstance(op, ops.Load) and not is_mutable(op.view))):
                early.append(op)
            else:
                late.update(op.results)
        wanted = slice_within(early, (op.result for op in early if isinstance(op, ops.Load)))
        first = dict.fromkeys(op for op in early if not wanted.isdisjoint(op.results))
        region.ops = [*first, *(op for op in region.ops if op not in first)]


def _leave_broadcasts_implicit(body: Region) -> None:
    """The program is then fit only to be printed, which is when the checker puts them back."""
    for op in body.walk():
        if isinstance(op, ops.Elementwise) and op.formula is not Formula.DIV:
            op.inputs = tuple(x.producer.x if isinstance(x.producer, ops.Broadcast) else x for x in op.inputs)
    remove_dead(body)
