"""Inverts the addresses of a gradient: given one of its tiles, finds the blocks and iterations that add to it.

The block that sums a tile is its *owner*. For each dimension, one variable is solved for. The others stay *free*.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.layouts.shapes import Shape
from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.polynomials import Poly, call, polynomial
from tilewright.semantic.gradients.stages import Nest, Write
from tilewright.semantic.gradients.windows import Unmovable, Window
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile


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
        for place in (x for x in owner.axes if at == Poly.of(x)):
            place.name = place.name or variable.name
    return owner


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
