"""Computes a value of the reversed kernel in another kernel: for other variables, and in a window of its tile.

What cannot be computed there, or only at a loss, is *cut*: the reversed kernel stores it for the other to load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tilewright.lang.records import record
from tilewright.layouts.shapes import inverse_order
from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.polynomials import Atom, Axis, Poly, polynomial, tile_polynomial
from tilewright.semantic.gradients.stages import Nest, is_repeatable
from tilewright.semantic.gradients.workspace import Table
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import Algebra
from tilewright.semantic.ir.core import Op, Value, needed_by
from tilewright.semantic.ir.views import Index


class Unmovable(Exception):
    """Its text says why a gradient can have no kernel of its own."""


@record
class Window:
    size: int
    start: Poly = field(default_factory=Poly)
    variable: Value | None = None
    """It steps from one tile to the next along this axis."""
    period: int | None = None
    """Set to the tile's extent if the window leaves it, and runs on through the tiles of the variable's next values."""


Windows = Sequence[Window]
_Item = TypeVar("_Item")


def whole(value: Value) -> list[Window]:
    return [Window(n) for n in value.shape]


@dataclass(eq=False)
class Cut:
    value: Value
    table: Table
    leading: list[Value]
    along: dict[int, Value]
    """By axis, the variable whose tiles lie end to end."""

    def store(self, b: Algebra, new: Callable[[Value], Value]) -> list[Value]:
        origins = [
            b.mul(new(self.along[x]), n) if x in self.along else b.constant(0) for x, n in enumerate(self.value.shape)
        ]
        self.table.store(b, [*map(new, self.leading)], new(self.value), origins)
        return []


class Cuts:
    """Only those that a kernel loads in the end are stored."""

    def __init__(self, cx: Context, nest: Nest) -> None:
        self._cx, self._nest, self.made = cx, nest, list[Cut]()
        self.stored: set[Value] = set()
        """The values that are sure to be cut, and so cost nothing more to load."""

    def of(self, value: Value, windows: Windows, moved: Iterable[Value]) -> Cut:
        nest, path = self._nest, self._nest.paths[value]
        if value in nest.adopted:
            raise Unmovable("its windows do not step by their own size")
        running = {axis: x.variable for axis, x in enumerate(windows) if x.variable and x.period}
        needed = {*nest.depends(value), *running.values()}
        variables = [x for x in nest.variables(path) if path or x in needed]
        if {x for x in moved if x in variables} != {*running.values()}:
            raise Unmovable("what its windows overlap differs from block to block")
        for cut in self.made:
            if (
                cut.value is value
                and running.items() <= cut.along.items()
                and {*cut.leading, *cut.along.values()} == {*variables}
            ):
                return cut
        counts = {x: most for x in variables if (most := nest.most(x))}
        if len(counts) < len(variables):
            raise Unmovable("a loop's length has no known bound")
        axes = {x.variable: axis for axis, x in enumerate(windows) if x.variable in counts}
        axes |= {x: axis for axis, x in running.items()}
        along, leading = {axis: x for x, axis in axes.items() if x}, [x for x in variables if x not in axes]
        stem, stretched = f"{_name_of(value)}_kept", {axis: counts[x] for axis, x in along.items()}
        table = Table(self._cx, stem, value.type, [counts[x] for x in leading], stretched)
        is_always_run = all(isinstance(x, ops.Loop) for x in path) and counts.keys() >= nest.stage.axes.keys()
        if is_always_run and all(counts[x] == nest.counts[x] for x in counts):
            self._cx.covered.add(table.tensor)
        self.made.append(Cut(value, table, leading, along))
        return self.made[-1]


def _name_of(value: Value) -> str:
    op = value.producer
    return value.name or (_name_of(op.operands[0]) if op and op.pure and op.operands else "value")


class Mover:
    """`solved` has variables in terms of the owner and the free ones. `running` gains those as their loops begin."""

    def __init__(
        self,
        nest: Nest,
        b: Algebra,
        cuts: Cuts,
        solved: Mapping[Value, Poly],
        moved: Mapping[Value, int],
        is_cut: Callable[[Value], bool],
        transposes: bool,
    ) -> None:
        """`moved` has the period of each variable that a window runs along."""
        self._nest, self._b, self._cuts, self._solved, self._moved = nest, b, cuts, solved, moved
        self._is_cut, self._transposes = is_cut, transposes
        self.running: dict[Value, Poly] = {}
        self._known: dict[object, Value | Unmovable] = {}

    def written(self, poly: Poly, shape: Sequence[int] = ()) -> Value:
        """An `Axis` stands for the position in a tile of that shape."""
        b, poly = self._b, poly.substitute(self._solved).substitute(self.running)

        def leaf(x: Value | Axis) -> Value:
            return b.positions(tuple(shape), x.number) if isinstance(x, Axis) else self.value(x)

        varying = Poly(x for x in poly.terms.items() if any(isinstance(y, Axis) for y in Poly([x]).leaves))
        return b.add((poly - varying).written(b, leaf), varying.written(b, leaf))

    def value(self, value: Value, windows: Windows | None = None, flipped: bool = False) -> Value:
        """If it is `flipped`, its last two axes are exchanged after the windows are taken."""
        if value not in self._nest.paths and value not in self._nest.counts:
            return value
        windows = tuple(windows if windows and value.shape else whole(value))
        if (key := (value, windows, flipped := flipped and value.is_tile)) not in self._known:
            try:
                self._known[key] = found = self._made(value, windows, flipped)
                found.name = found.name or value.name
            except Unmovable as reason:
                self._known[key] = reason
        if isinstance(known := self._known[key], Unmovable):
            raise known
        return known

    def _made(self, value: Value, windows: Windows, flipped: bool) -> Value:
        b, op = self._b, value.producer
        if value in self._moved:
            raise Unmovable("what its windows overlap differs from block to block")
        if value in self._nest.counts:
            return self.written(Poly.of(value))
        if op and is_repeatable(op) and not self._is_cut(value):
            try:
                if found := self._pushed(op, value, windows, flipped):
                    return found
                found = self._computed(op, value, windows)
            except Unmovable:
                found = self._loaded(value, windows)
        else:
            found = self._loaded(value, windows)
        found.name = found.name or value.name
        return b.transpose(found) if flipped else found

    def _pushed(self, op: Op, value: Value, windows: Windows, flipped: bool) -> Value | None:
        """For the ops that hand a transposition on to their operands, so that a product is made as it is used."""
        b, shape = self._b, tuple(x.size for x in (_swapped(windows) if flipped else windows))
        is_index = value.is_tile and value.dtype.is_integer and not isinstance(op, ops.Constant)
        if is_index and (poly := tile_polynomial(value)):
            axes = _swapped(range(len(shape))) if flipped else range(len(shape))
            poly = self._slid(poly, value.shape, windows, axes)
            return b.broadcast(b.cast(self.written(poly, shape), value.dtype), shape)
        match op:
            case ops.Constant():
                return b.constant(op.value, value.dtype, shape)
            case ops.Elementwise():
                return b.copy(op, {x: self.value(x, windows, flipped) for x in op.inputs})[0]
            case ops.Broadcast():
                inner = [x if n > 1 else Window(1) for x, n in zip(windows, op.x.shape)]
                return b.broadcast(self.value(op.x, inner, flipped), shape)
            case ops.Reshape() if op.moves_only_unit_axes:
                if len(long := [x for x, n in zip(windows, op.shape) if n > 1]) <= 1 or not flipped:
                    return b.reshape(self.value(op.x, [long.pop(0) if n > 1 else Window(1) for n in op.x.shape]), shape)
            case ops.Permute() if self._transposes and list(op.order) == _swapped(range(len(shape))):
                return self.value(op.x, _swapped(windows), not flipped)
            case ops.Dot() if not op.is_scaled:
                left, right = self.factors(op, windows, Window(op.a.shape[-1]), flipped)
                return b.emit(replace(op, a=left, b=right, acc=self.value(op.acc, windows, flipped)))[0]
        return None

    def factors(self, op: ops.Dot, windows: Windows, inner: Window, flipped: bool = False) -> tuple[Value, Value]:
        *batch, rows, columns = windows
        a, b = self.value(op.a, [*batch, rows, inner], flipped), self.value(op.b, [*batch, inner, columns], flipped)
        return (b, a) if flipped else (a, b)

    def _computed(self, op: Op, value: Value, windows: Windows) -> Value:
        b = self._b
        if isinstance(op, ops.Permute):
            return b.permute(self.value(op.x, [windows[at] for at in inverse_order(op.order)]), op.order)
        if isinstance(op, ops.Load):
            indices = tuple(self._index(x, op.view.shape, windows) for x in op.view.indices)
            extents, shape = tuple(map(self.value, op.view.extents)), tuple(x.size for x in windows)
            view = replace(op.view, indices=indices, shape=shape, extents=extents)
            other, mask = self.value(op.other, windows), op.mask and self.value(op.mask, windows)
            return b.emit(replace(op, view=view, other=other, mask=mask))[0]
        if any(x.period or (x.size, x.start) != (n, 0) for x, n in zip(windows, value.shape)):
            raise Unmovable(f"`{op.name}` needs its whole tile")
        return b.copy(op, {x: self.value(x) for x in needed_by(op)})[op.results.index(value)]

    def _index(self, index: Index, shape: Sequence[int], windows: Windows) -> Index:
        low, high = (x and self.value(x) for x in (index.low, index.high))
        axis, position = index.axis, Poly.of(0 if index.axis is None else Axis(index.axis, shape[index.axis]))
        if index.origin.is_tile:
            if axis is not None and windows[axis].period:
                raise Unmovable("it is read through a tile of indices")
            origin = self._b.add(
                self.value(index.origin, windows), self.written(Poly() if axis is None else windows[axis].start)
            )
            return Index(origin, axis, low, high)
        slid = self._slid(polynomial(index.origin) + position, shape, windows, range(len(shape)))
        origin = self.written(slid - Poly.of(0 if axis is None else Axis(axis, windows[axis].size)))
        origin.name = origin.name or index.origin.name
        return Index(origin, axis, low, high)

    def _slid(self, poly: Poly, shape: Sequence[int], windows: Windows, axes: Sequence[int]) -> Poly:
        """An index in the windows. Where one leaves its tile, the index must go on as it does in the next tile."""
        old: list[Atom] = [Axis(*x) for x in enumerate(shape)]
        for variable, period in self._moved.items():
            onward = {
                x: Poly.of(x) + period
                for x, window in zip(old, windows)
                if window.period and window.variable is variable
            }
            if poly.substitute({variable: Poly.of(variable) + 1}) != poly.substitute(onward):
                raise Unmovable("what its windows overlap differs from block to block")
        return poly.substitute({x: Poly.of(Axis(at, w.size)) + w.start for x, w, at in zip(old, windows, axes)})

    def _loaded(self, value: Value, windows: Windows) -> Value:
        cut = self._cuts.of(value, windows, self._moved)
        starts = (x.start + Poly.of(cut.along.get(at, 0)) * n for at, (x, n) in enumerate(zip(windows, value.shape)))
        at = [self.written(Poly.of(x)) for x in cut.leading]
        return cut.table.load(self._b, at, [*map(self.written, starts)], tuple(x.size for x in windows))


def _swapped(items: Sequence[_Item]) -> list[_Item]:
    return [*items[:-2], items[-1], items[-2]]
