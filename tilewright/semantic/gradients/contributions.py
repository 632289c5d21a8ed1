"""Inverts the addresses of a gradient: given one of its tiles, finds the blocks and iterations that add to it.

The block that sums a tile is its *owner*. For each dimension, one variable is solved for. The others stay *free*.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.layouts.shapes import Shape
from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.polynomials import Poly, call, polynomial
from tilewright.semantic.gradients.stages import Nest, Write, value_of
from tilewright.semantic.gradients.windows import Unmovable, Window
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import I32, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import View


@dataclass(eq=False)
class Contribution:
    """What one write adds to the owner's tile."""

    write: Write
    windows: list[Window]
    """For each axis of the write's tile."""
    solved: dict[Value, Poly] = field(default_factory=dict)
    zeros: list[Poly] = field(default_factory=list)
    """It adds nothing unless these are all 0."""


@dataclass(eq=False)
class Owner:
    gradient: Value
    shape: Shape
    origins: list[Poly]
    axes: dict[Value, Poly]
    """Of the grid, as in a `Stage`."""
    contributions: list[Contribution]


Places = dict[tuple[Poly, int], Value]
"""The grid's axes by their counts, so that gradients which are tiled alike have the same owners."""


def owner_of(cx: Context, nest: Nest, gradient: Value, writes: Sequence[Write], shape: Shape, places: Places) -> Owner:
    """Raises `Unmovable`."""
    first = writes[0].view
    if any(x.view.is_gather for x in writes):
        raise Unmovable("it is read through a tile of indices")
    if any((x.view.axes, x.view.shape) != (first.axes, first.shape) for x in writes):
        raise Unmovable("it is read in tiles of several shapes")
    owner = Owner(gradient, shape, [], {}, [])
    for axis, extent in zip(first.axes, cx.extents[gradient]):
        size = 1 if axis is None else shape[axis]
        if (count := call(Formula.CEIL_DIV, extent, size)) == 1:
            owner.origins.append(Poly())
        else:
            place = places.setdefault((count, [*owner.axes.values()].count(count)), Value(Tile(I64)))
            owner.axes = {place: count, **owner.axes}
            owner.origins.append(Poly.of(place) * size)
    owner.contributions = [_solve(nest, owner, x) for x in writes]
    for variable, at in owner.contributions[0].solved.items():
        for place in (x for x in owner.axes if at == Poly.of(x) and owner.axes[x] in cx.extents[gradient]):
            place.name = place.name or variable.name
    return owner


def tiled_alike(cx: Context, nest: Nest, writes: Sequence[Write]) -> list[Write]:
    """Widens each write to one element along an axis, as of a row's target, to the tiles of the largest."""
    tiled = max((x.view for x in writes), key=lambda view: len(view.shape))
    return [_widened(cx, nest, x, tiled) if len(x.view.shape) < len(tiled.shape) else x for x in writes]


def _widened(cx: Context, nest: Nest, write: Write, tiled: View) -> Write:
    view, b = write.view, cx.builder()
    kept = [axis for axis, own in zip(tiled.axes, view.axes) if own is not None and axis is not None]
    if view.is_gather or kept != sorted(kept) or [x for x in view.axes if x is not None] != [*range(len(kept))]:
        return write
    if view.shape != tuple(tiled.shape[axis] for axis in kept):
        return write
    b.span, shape = write.span, tuple(n if axis in kept else 1 for axis, n in enumerate(tiled.shape))
    value = b.where(write.mask, value_of(write), 0) if write.mask else value_of(write)
    value, indices = b.reshape(b.broadcast(value, view.shape), shape), []
    for index, axis in zip(view.indices, tiled.axes):
        origin = index.origin
        if axis is not None and index.axis is None:
            origin = b.mul(b.apply(Formula.FLOOR_DIV, origin, tiled.shape[axis]), tiled.shape[axis])
            place = b.cast(b.apply(Formula.MOD, index.origin, tiled.shape[axis]), I32)
            value = b.where(b.apply(Formula.EQ, b.positions(tiled.shape, axis), place), value, 0)
        indices.append(replace(index, origin=origin, axis=axis))
    wide = replace(view, indices=tuple(indices), shape=tiled.shape)
    b.emit(found := ops.Atomic(ops.AtomicKind.ADD, wide, (b.broadcast(value, tiled.shape),), span=write.span))
    nest.adopt(b.body.ops, nest.paths[write])
    return found


def _solve(nest: Nest, owner: Owner, write: Write) -> Contribution:
    view, order = write.view, nest.variables(nest.paths[write])
    found, moved = Contribution(write, [Window(n) for n in view.shape]), set[Value]()
    used = set[Value]()
    for index, target in zip(view.indices, owner.origins):
        origin, axis = polynomial(index.origin), index.axis
        step, size = (1, 1) if axis is None else (view.shape[axis], owner.shape[axis])
        variable = _stepping(nest, origin, step, [x for x in order if x not in found.solved])
        rest = origin - Poly.of(variable or 0) * step
        depends = nest.depends(rest)
        if not moved.isdisjoint(depends):
            raise Unmovable("two of its indices move together")
        start = target - rest.substitute(found.solved)
        exact = start.divided(step) if size == step else None
        if variable and exact and depends <= set(order[: order.index(variable)]):
            found.solved = {x: at.substitute({variable: exact}) for x, at in found.solved.items()} | {variable: exact}
            window = Window(size, variable=variable)
        elif variable and axis is not None and step > 1 and variable not in used:
            found.solved[variable], window = Poly(), Window(size, start, variable, step)
            moved.add(variable)
        elif size == step and (target - origin).divided(step):
            found.zeros.append(target - origin)
            window = Window(size)
        else:
            raise Unmovable("its windows do not step by their own size")
        used |= nest.depends(origin)
        if axis is not None:
            found.windows[axis] = window
    return found


def _stepping(nest: Nest, origin: Poly, step: int, variables: Sequence[Value]) -> Value | None:
    """The innermost variable that moves the origin by just that step."""
    for variable in reversed(variables):
        times, rest = origin.split(variable)
        if times == step and variable not in nest.depends(rest):
            return variable
    return None
