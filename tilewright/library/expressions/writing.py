"""Writes what a block does for a group of results. A term is written once, outside every loop that it does not need."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count

from tilewright.layouts.shapes import show
from tilewright.library.expressions import spelling
from tilewright.library.expressions.blocks import Blocks
from tilewright.library.expressions.checking import Argument
from tilewright.library.expressions.frames import AxisSet, Frames
from tilewright.library.expressions.graph import Graph, Result
from tilewright.library.expressions.terms import (
    Counter,
    Extract,
    Input,
    Mapped,
    Place,
    Product,
    Reduced,
    Splat,
    Stopped,
    Term,
)
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.printer.text import call, group


class Body:
    """A kernel's lines, and the functions that they call."""

    def __init__(self) -> None:
        self.functions: list[str] = []
        self.lines: list[str] = []
        self._depth, self._numbers = 1, count()

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def name(self, text: str, results: int = 1) -> list[str]:
        names = [self.fresh() for _ in range(results)]
        self.add(f"{', '.join(names)} = {text}")
        return names

    def combiner(self, term: Reduced) -> str:
        self.functions.append(spelling.function(name := f"combine{len(self.functions)}", term.combiner))
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        yield
        self._depth -= 1


def _neutral(term: Reduced) -> list[str]:
    return [spelling.number(value, x.dtype) for value, x in zip(term.neutral, term.inputs)]


def _pipelined(graph: Graph) -> set[int]:
    """The axes of the outermost products. They get a loop even for one step, as only a loop's loads go by TMA."""
    summed = {term.axis for term in graph.terms if isinstance(term, Reduced)}
    outermost = {product.axis for product in graph.products if product.free <= graph.shared}
    return outermost - summed - {axis for result in graph.results for axis in result.axes}


class GroupWriter:
    def __init__(
        self,
        body: Body,
        graph: Graph,
        blocks: Blocks,
        arguments: Sequence[Argument],
        dimensions: spelling.Dimensions,
        outputs: Sequence[str],
    ) -> None:
        self._body, self._name, self._arguments, self._dimensions = body, body.name, arguments, dimensions
        self._results = dict(zip(outputs, graph.results))
        self._sizes, self._extents, self._grid = blocks.sizes, graph.extents, blocks.grid
        self._frames = Frames(blocks.sizes, is_uniform=not graph.products)
        self._depths = {product.axis for product in graph.products}
        self._looped = {axis for axis in graph.reduced if self._sizes[axis] < self._extents[axis]}
        self._looped |= _pipelined(graph)
        self._origins = dict.fromkeys(graph.reduced - self._looped, "0")
        """The block's start along each axis. A looped axis has an entry only inside its loop."""
        self._known: ChainMap[object, list[str]] = ChainMap()
        self._shifted_sums = graph.shifted_sums if blocks.online_softmax else {}
        self.warps = blocks.warps
        self.counts = [f"cdiv({self._length(axis)}, {self._sizes[axis]})" for axis in blocks.grid]
        """How many blocks there are along each axis that they share out."""

    def write(self, places: Sequence[str]) -> None:
        """`places` says which of those blocks this is."""
        for axis, place in zip(self._grid, places):
            (self._origins[axis],) = self._name(f"{place} * {self._sizes[axis]}")
        nests: dict[tuple[int, ...], dict[str, Result]] = {}
        for name, result in self._results.items():
            looped = tuple(axis for axis in self._sizes if axis in self._looped and axis in result.axes)
            nests.setdefault(looped, {})[name] = result
        for looped, results in nests.items():
            terms = [result.term for result in results.values()]
            with ExitStack() as loops:
                for axis in looped:
                    loops.enter_context(self._loop(axis, terms))
                self._multiply_for(terms)
                for name, (term, axes) in results.items():
                    value = self._frames.unframed(self._value(term, axes), self._frames.tiled_of(axes))
                    self._body.add(f"store({self._view(name, [Place(axis) for axis in axes])}, {value})")

    def _length(self, axis: int) -> str:
        return self._dimensions.size(self._extents[axis])

    def _is_ragged(self, axis: int) -> bool:
        return bool(self._extents[axis] % self._sizes[axis]) or not self._extents[axis]

    @contextmanager
    def _loop(self, axis: int, needed: Sequence[Term]) -> Iterator[None]:
        self._hoist(needed, axis, set())
        outer, counter = (self._origins, self._known), self._body.fresh()
        with self._body.block(f"for {counter} in range(0, {self._length(axis)}, {self._sizes[axis]}):"):
            self._origins, self._known = self._origins | {axis: counter}, self._known.new_child()
            yield
        self._origins, self._known = outer

    def _hoist(self, terms: Sequence[Term], axis: int, seen: set[Term]) -> None:
        for term in terms:
            if axis not in term.free and term.free <= self._origins.keys():
                self._values(term)
            elif term not in seen:
                seen.add(term)
                self._hoist(term.inputs, axis, seen)

    def _gathered(self, places: Sequence[Place]) -> list[int]:
        return self._frames.tiled_of(place.axis for place in places if place.step != 1)

    def _view(self, tensor: str, places: Sequence[Place]) -> str:
        gathered = self._gathered(places)

        def index(place: Place) -> str:
            axis, start = place.axis, self._dimensions.position(place.start)
            if axis is None:
                return start
            at = self._origins[axis]
            if axis in gathered:
                at = f"({at} + arange({self._sizes[axis]}).to(i64))"
                at += show(":" if each == axis else None for each in gathered) if gathered[1:] else ""
            at = at if place.step == 1 else f"{at} * {place.step}"
            at = f"{at} + {start}" if place.start else at
            return f"{at} +: {self._sizes[axis]}" if axis in self._frames.tiled and axis not in gathered else at

        return tensor + show(map(index, places)) if places else tensor

    def _load(self, term: Input) -> str:
        """A slice that is summed along in a product is cut off at its end, so that what lies beyond reads as 0."""
        tensor, ends = f"a{term.number}", []
        for place, extent in zip(term.places, self._arguments[term.number].shape or ()):
            is_cut = place.axis in self._depths and place.step == 1 and self._is_ragged(place.axis)
            end = place.start + self._extents[place.axis] if place.axis is not None and is_cut else extent
            ends.append(f":{self._dimensions.size(end)}" if end < extent else ":")
        text = f"load({self._view(tensor + (show(ends) if set(ends) - {':'} else ''), term.places)})"
        axes, gathered = self._frames.tiled_of(place.axis for place in term.places), self._gathered(term.places)
        first = axes.index(gathered[0]) if gathered else 0  # A view's gathered axes take the place of the first.
        return self._frames.framed(text, list(dict.fromkeys([*axes[:first], *gathered, *axes])))

    def _steps(self, axis: int) -> str:
        return self._frames.framed(f"arange({self._sizes[axis]})", [axis]) if axis in self._frames.tiled else "0"

    def _inside(self, axis: int, within: AxisSet) -> str:
        (inside,) = self._name(f"{self._steps(axis)} < {self._length(axis)} - {self._origins[axis]}")
        return self._frames.lifted(inside, [axis], within)

    def _value(self, term: Term, within: AxisSet) -> str:
        return self._frames.lifted(self._values(term)[0], term.free, within)

    def _key(self, term: Term) -> object:
        return term, *(self._origins[axis] for axis in sorted(term.free))

    def _values(self, term: Term) -> list[str]:
        if term in self._shifted_sums.values():  # Its maximum comes first, and may compute the sum too.
            self._values(next(top for top, total in self._shifted_sums.items() if total is term))
        if (key := self._key(term)) not in self._known:
            self._multiply_for([term])
        if key not in self._known:
            self._known[key] = self._reduce(term) if isinstance(term, Reduced) else self._name(self._spell(term))
        return self._known[key]

    def _spell(self, term: Term) -> str:
        match term:
            case Input():
                return f"a{term.number}" if self._arguments[term.number].shape is None else self._load(term)
            case Splat():
                return spelling.number(term.value, term.dtype)
            case Counter():
                return f"({self._origins[(axis := min(term.free))]}).to(i32) + {self._steps(axis)}"
            case Stopped():
                value, *through = (self._value(x, term.free) for x in term.inputs)
                return str(call("stop_gradient", value, through=next(iter(through), None)))
            case Mapped():
                return spelling.applied(term.formula, [self._value(x, term.free) for x in term.inputs], term.dtype)
            case Extract():
                return self._values(term.inputs[0])[term.number]
        raise AssertionError(term)

    def _multiply_for(self, terms: Sequence[Term]) -> None:
        """Writes the products that the terms need next. Those along one axis share a loop, and so their operands."""
        needed = dict.fromkeys(product for term in terms for product in term.nearest_products)
        for axis in dict.fromkeys(product.axis for product in needed):
            if products := [x for x in needed if x.axis == axis and self._key(x) not in self._known]:
                self._multiply(axis, products)

    def _multiply(self, axis: int, products: Sequence[Product]) -> None:
        operands = [x for product in products for x in product.inputs]
        self._hoist(operands, axis, set())
        batches = [self._frames.ordered(x.free - {x.rows, x.columns}) for x in products]
        totals = [
            self._name(f"zeros({x.dtype}{show(self._sizes[each] for each in (*batch, x.rows, x.columns))})")[0]
            for x, batch in zip(products, batches)
        ]
        with self._loop(axis, operands) if axis in self._looped else nullcontext():
            for product, batch, total in zip(products, batches, totals):
                a = self._operand(product.inputs[0], axis, [*batch, product.rows, axis])
                b = self._operand(product.inputs[1], axis, [*batch, axis, product.columns])
                precision = f', precision="{product.precision}"' if product.precision else ""
                self._body.add(f"{total} = dot({a}, {b}, {total}{precision})")
        for product, batch, total in zip(products, batches, totals):
            self._known[self._key(product)] = [self._frames.framed(total, [*batch, product.rows, product.columns])]

    def _operand(self, term: Term, axis: int, axes: Sequence[int]) -> str:
        """Past the end of the axis both operands must be 0, since 0 times an infinity is not."""
        text, source = self._value(term, axes), term
        while isinstance(source, Mapped) and source.formula is Formula.CAST:
            source = source.inputs[0]
        is_padded = isinstance(source, Input) and any(at.axis == axis and at.step == 1 for at in source.places)
        if self._is_ragged(axis) and not is_padded:
            text = f"where({self._inside(axis, axes)}, {text}, {spelling.number(0, term.dtype)})"
        return self._name(self._frames.unframed(text, axes))[0]

    def _whole(self, axes: AxisSet, text: str) -> str:
        shape = self._frames.shape(axes)
        return self._name(f"broadcast_to({text}, {show(shape)})" if shape else text)[0]

    def _piece(self, term: Reduced) -> list[str]:
        """The block's share of the inputs, with the neutral values past the end of the axis."""
        axes = term.free | {term.axis}
        found = [self._value(x, axes) for x in term.inputs]
        if self._is_ragged(term.axis):
            inside = self._inside(term.axis, axes)
            found = [f"where({inside}, {x}, {padding})" for x, padding in zip(found, _neutral(term))]
        return [self._whole(axes, x) for x in found]

    def _reduce(self, term: Reduced) -> list[str]:
        """A loop keeps a total for each element of a piece, unless a product needs those registers."""
        combine = self._body.combiner(term)
        if term.axis not in self._looped:
            return self._collapse(term, self._piece(term), combine)
        totals = [self._whole(self._kept(term), x) for x in _neutral(term)]
        if term in self._shifted_sums:
            return self._reduce_online(term, totals[0], combine)
        with self._loop(term.axis, term.inputs):
            piece = self._collapse(term, self._piece(term), combine) if term.has_product else self._piece(term)
            self._body.add(f"{', '.join(totals)} = {call(combine, *totals, *piece)}")
        return totals if term.has_product else self._collapse(term, totals, combine)

    def _kept(self, term: Reduced) -> frozenset[int]:
        return term.free if term.has_product else term.free | {term.axis}

    def _reduce_online(self, term: Reduced, top: str, combine: str) -> list[str]:
        """Finds `sum(exp(t - max(t)))` in the maximum's own pass, by rescaling it whenever the maximum grows."""
        kept, axes, shifted = self._kept(term), term.free | {term.axis}, self._shifted_sums[term]
        total, add = self._whole(kept, spelling.number(0, term.dtype)), self._body.combiner(shifted)

        def collapsed(text: str, combiner: str, is_due: bool) -> str:
            return self._collapse(term, [text], combiner)[0] if is_due else text

        with self._loop(term.axis, term.inputs):
            (x,) = self._piece(term)
            (higher,) = self._name(f"maximum({top}, {collapsed(x, combine, term.has_product)})")
            (base,) = self._name(f"where({higher} == -inf, 0, {higher})")
            more = collapsed(f"exp({x} - {self._frames.lifted(base, kept, axes)})", add, term.has_product)
            self._body.add(f"{top}, {total} = {higher}, {total} * exp({top} - {base}) + {more}")
        highest = collapsed(top, combine, not term.has_product)
        (rescaled,) = self._name(f"{total} * exp({top} - {self._frames.lifted(highest, term.free, kept)})")
        self._known[self._key(shifted)] = [collapsed(rescaled, add, not term.has_product)]
        return [highest]

    def _collapse(self, term: Reduced, tiles: list[str], combine: str) -> list[str]:
        frames = self._frames
        if term.axis not in frames.tiled:
            return tiles
        at = frames.frame(term.free | {term.axis}).index(term.axis)
        along = {"axis": at, "keepdims": frames.is_uniform} if frames.shape(term.free) else {}
        return self._name(str(call("reduce", group(tiles) if tiles[1:] else tiles[0], combine, **along)), len(tiles))
