"""Builtins that combine the elements along an axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod

from tilewright.lang.codes import Code
from tilewright.layouts.shapes import show
from tilewright.semantic.checker import tiles
from tilewright.semantic.checker.arguments import (
    axes_argument,
    axis_argument,
    expected,
    static_bool,
    tile_argument,
    tiles_argument,
)
from tilewright.semantic.checker.arithmetic import apply, negated, select
from tilewright.semantic.checker.builtins.gradients import with_gradient_of
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.builtins.scalar_functions import build_region, scalar_region
from tilewright.semantic.checker.builtins.shapes import shift
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import cast, convert, materialize, numeric
from tilewright.semantic.checker.values import Numeric, is_int, is_numeric, is_tile
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import BOOL, F32, I32
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import Arange, Reduce, Scan

builtin = Section("Reductions and scans")
_Combiner = Callable[[], Region]


def _reduce(cx: Context, inputs: Sequence[Value], combiner: _Combiner, axis: object, keepdims: object) -> list[Value]:
    shape, values = inputs[0].shape, list(inputs)
    axes = axes_argument(cx, axis, len(shape))
    for at in axes:
        values = list(cx.emit(Reduce(tuple(values), at, combiner(), span=cx.span)).results)
    if not static_bool(cx, keepdims, "keepdims"):
        return values
    return [tiles.reshape(cx, x, tuple(1 if i in axes else n for i, n in enumerate(shape))) for x in values]


def _scan(
    cx: Context, inputs: Sequence[Value], combiner: _Combiner, axis: object, reverse: object, firsts: Sequence[Numeric]
) -> list[Value]:
    """With `firsts`, one for each input, the scan is exclusive and starts with them."""
    if axis is None:
        inputs, axis = [tiles.reshape(cx, x, (prod(x.shape),)) for x in inputs], 0
    at, backwards = axis_argument(cx, axis, len(inputs[0].shape)), static_bool(cx, reverse, "reverse")
    results = cx.emit(Scan(tuple(inputs), at, backwards, combiner(), span=cx.span)).results
    if not firsts:
        return results
    return [shift(cx, x, -1 if backwards else 1, at, fill=first) for x, first in zip(results, firsts)]


def _combiner_of(cx: Context, formula: Formula, x: Value) -> _Combiner:
    return lambda: build_region(cx, [x.dtype] * 2, lambda a, b: [materialize(cx, apply(cx, formula, a, b))])


def _widened(cx: Context, x: object) -> Value:
    """Converts a tile to the dtype in which it is accumulated, of at least 32 bits."""
    tile = tile_argument(cx, x)
    return tile if tile.dtype.bits >= 32 else materialize(cx, cast(cx, tile, F32 if tile.dtype.is_float else I32))


def _folded(cx: Context, formula: Formula, items: Sequence[object]) -> Numeric:
    if not items:
        raise cx.error(Code.ARGUMENTS, "an empty tuple has no greatest or least", "x")
    return functools.reduce(lambda a, b: apply(cx, formula, a, b), (numeric(cx, item) for item in items))


@builtin(method=True)
def sum_(cx: Context, x: object, axis: object = None, *, keepdims: object = False) -> Numeric:
    """The sum along an axis, a tuple of axes, or by default all. For a tuple, the sum of its items.

    Floats narrower than `f32` accumulate in and return `f32`; `bool` and integers narrower than 32 bits, `i32`.
    """
    if isinstance(x, tuple):
        return _folded(cx, Formula.ADD, x or (0,))
    wide = _widened(cx, x)
    return _reduce(cx, [wide], _combiner_of(cx, Formula.ADD, wide), axis, keepdims)[0]


@builtin("prod", method=True)
def product(cx: Context, x: object, axis: object = None, *, keepdims: object = False) -> Numeric:
    """The product, with the dtypes of `sum`."""
    if isinstance(x, tuple):
        return _folded(cx, Formula.MUL, x or (1,))
    wide = _widened(cx, x)
    return _reduce(cx, [wide], _combiner_of(cx, Formula.MUL, wide), axis, keepdims)[0]


@builtin(method=True)
def mean(cx: Context, x: object, axis: object = None, *, keepdims: object = False) -> Numeric:
    """The sum over the number of elements summed. It is computed and returned in `f32`, or for `f64` in that."""
    tile = tile_argument(cx, x)
    count = cx.elements_in([tile.shape[at] for at in axes_argument(cx, axis, len(tile.shape))])
    total = sum_(cx, tile if tile.dtype.is_float else cast(cx, tile, F32), axis, keepdims=keepdims)
    return apply(cx, Formula.DIV, total, count)


def _extreme(
    cx: Context, formula: Formula, x: object, rest: tuple[object, ...], axis: object, keepdims: object
) -> Numeric:
    if isinstance(x, tuple) and not rest:
        return _folded(cx, formula, x)
    if rest and axis is None and is_tile(x) and len(rest) == 1 and (is_int(rest[0]) or not is_numeric(rest[0])):
        axis, rest = rest[0], ()
    if rest and any(map(is_tile, (x, *rest))):
        help = f"to compare element by element, write `{formula.spelling}(a, b)`"
        raise cx.error(Code.ARGUMENTS, f"`{formula.spelling[:3]}` reduces one tile along an axis", help=help)
    if rest:
        return _folded(cx, formula, (x, *rest))
    tile = tile_argument(cx, x)
    (result,) = _reduce(cx, [tile], _combiner_of(cx, formula, tile), axis, keepdims)
    if not tile.dtype.is_float or len(axes := axes_argument(cx, axis, len(tile.shape))) < 2:
        return result
    # Axis by axis, the gradient would go evenly to the rows that tie, and not to the elements.
    extreme = tiles.reshape(cx, result, tuple(1 if i in axes else n for i, n in enumerate(tile.shape)))
    wins = negated(cx, apply(cx, Formula.LT if formula is Formula.MAXIMUM else Formula.GT, tile, extreme))
    total = sum_(cx, select(cx, wins, _widened(cx, tile), 0), axis, keepdims=keepdims)
    return with_gradient_of(cx, result, apply(cx, Formula.DIV, total, sum_(cx, wins, axis, keepdims=keepdims)))


@builtin(method=True)
def max_(cx: Context, x: object, *rest: object, axis: object = None, keepdims: object = False) -> Numeric:
    """The greatest along an axis, or by default all. NaN propagates. On scalars or a tuple, it is Python's `max`."""
    return _extreme(cx, Formula.MAXIMUM, x, rest, axis, keepdims)


@builtin(method=True)
def min_(cx: Context, x: object, *rest: object, axis: object = None, keepdims: object = False) -> Numeric:
    """The least, as `max` gives the greatest."""
    return _extreme(cx, Formula.MINIMUM, x, rest, axis, keepdims)


def positions(cx: Context, shape: tuple[int, ...], axis: int) -> Value:
    """The `i32` position along an axis, with extent 1 along the others."""
    counted = cx.emit(Arange(shape[axis], span=cx.span)).result
    return tiles.reshape(cx, counted, tuple(n if i == axis else 1 for i, n in enumerate(shape)))


def _arg_reduce(cx: Context, beats: Formula, x: object, axis: object, keepdims: object) -> Value:
    tile = tile_argument(cx, x)
    index: Numeric | None = None
    for at in reversed(axes_argument(cx, axis, len(tile.shape))):
        here = positions(cx, tile.shape, at)
        index = here if index is None else apply(cx, Formula.ADD, apply(cx, Formula.MUL, index, tile.shape[at]), here)

    def combine(a: Value, i: Value, b: Value, j: Value) -> list[Value]:
        wins, ties = apply(cx, beats, a, b), apply(cx, Formula.EQ, a, b)
        earlier = apply(cx, Formula.LT, i, j)
        first = apply(cx, Formula.OR, wins, apply(cx, Formula.AND, ties, earlier))
        if tile.dtype.is_float:
            among_nans = apply(cx, Formula.OR, apply(cx, Formula.EQ, b, b), earlier)
            first = apply(cx, Formula.OR, first, apply(cx, Formula.AND, apply(cx, Formula.NE, a, a), among_nans))
        return [materialize(cx, select(cx, first, *pair)) for pair in ((a, b), (i, j))]

    inputs = [tile, tiles.broadcast(cx, cast(cx, 0, I32) if index is None else index, tile.shape)]
    return _reduce(cx, inputs, lambda: build_region(cx, [tile.dtype, I32] * 2, combine), axis, keepdims)[1]


@builtin(method=True)
def argmax(cx: Context, x: object, axis: object = None, *, keepdims: object = False) -> Value:
    """The `i32` position of the first NaN, or else of the first greatest. Over all axes, it is row-major."""
    return _arg_reduce(cx, Formula.GT, x, axis, keepdims)


@builtin(method=True)
def argmin(cx: Context, x: object, axis: object = None, *, keepdims: object = False) -> Value:
    """The position of the first NaN, or else of the first least."""
    return _arg_reduce(cx, Formula.LT, x, axis, keepdims)


def _logical(cx: Context, formula: Formula, x: object, axis: object, keepdims: object) -> Numeric:
    if isinstance(x, tuple):
        return _folded(cx, formula, [formula is Formula.AND, *(cast(cx, numeric(cx, item), BOOL) for item in x)])
    mask = materialize(cx, cast(cx, tile_argument(cx, x), BOOL))
    return _reduce(cx, [mask], _combiner_of(cx, formula, mask), axis, keepdims)[0]


@builtin(method=True)
def any_(cx: Context, x: object, axis: object = None, *, keepdims: object = False) -> Numeric:
    """Whether any element is nonzero."""
    return _logical(cx, Formula.OR, x, axis, keepdims)


@builtin(method=True)
def all_(cx: Context, x: object, axis: object = None, *, keepdims: object = False) -> Numeric:
    """Whether every element is nonzero."""
    return _logical(cx, Formula.AND, x, axis, keepdims)


@builtin(method=True)
def cumsum(cx: Context, x: object, axis: object = None, *, reverse: object = False, exclusive: object = False) -> Value:
    """The running sum, with the dtypes of `sum`. With no axis, it flattens the tile.

    Each result includes its own element. With `exclusive` it sums only those before, so the first result is 0.
    """
    wide, firsts = _widened(cx, x), [0] * static_bool(cx, exclusive, "exclusive")
    return _scan(cx, [wide], _combiner_of(cx, Formula.ADD, wide), axis, reverse, firsts)[0]


@builtin(method=True)
def cumprod(
    cx: Context, x: object, axis: object = None, *, reverse: object = False, exclusive: object = False
) -> Value:
    """The running product, as `cumsum` gives the running sum. With `exclusive`, the first result is 1."""
    wide, firsts = _widened(cx, x), [1] * static_bool(cx, exclusive, "exclusive")
    return _scan(cx, [wide], _combiner_of(cx, Formula.MUL, wide), axis, reverse, firsts)[0]


def _with_function(cx: Context, x: object, f: object) -> tuple[list[Value], _Combiner]:
    given = tiles_argument(cx, x, "x")
    for tile in given:
        if len(tile.shape) != len(given[0].shape):
            message = f"the tiles must have one shape, and have {show(given[0].shape)} and {show(tile.shape)}"
            raise cx.error(Code.SHAPE, message, "x")
    shape, dtypes = tiles.broadcast_shape(cx, given), [tile.dtype for tile in given]
    return [tiles.broadcast(cx, x, shape) for x in given], lambda: scalar_region(cx, f, "f", [dtypes, dtypes], dtypes)


@builtin(method=True)
def reduce(cx: Context, x: object, f: object, axis: object = None, *, keepdims: object = False) -> object:
    """Combines along an axis, or all, with a function of two scalars that is associative and commutative.

    `x` may be a tuple of tiles. Then `f` takes two tuples, or their items in a row, and returns a tuple.
    """
    results = _reduce(cx, *_with_function(cx, x, f), axis, keepdims)
    return tuple(results) if isinstance(x, tuple) else results[0]


@builtin(method=True)
def scan(
    cx: Context,
    x: object,
    f: object,
    axis: object = None,
    *,
    reverse: object = False,
    exclusive: object = False,
    identity: object = None,
) -> object:
    """The running form of `reduce`. `f` need only be associative: its first argument comes earlier in the scan.

    With `exclusive`, each result combines only the elements before its own. The first has none, and is `identity`: a
    scalar, or a tuple of them if `x` is a tuple. It is not combined into the other results.
    """
    inputs, combiner = _with_function(cx, x, f)
    if static_bool(cx, exclusive, "exclusive") == (identity is None):
        message = "an exclusive scan needs `identity`" if exclusive else "only an exclusive scan takes `identity`"
        help = "it is the first result, such as 0 for a sum" if exclusive else "add `exclusive=True`"
        raise cx.error(Code.ARGUMENTS, message, "identity", help=help)
    results = _scan(cx, inputs, combiner, axis, reverse, _identities(cx, identity, inputs) if exclusive else ())
    return tuple(results) if isinstance(x, tuple) else results[0]


def _identities(cx: Context, identity: object, inputs: Sequence[Value]) -> list[Numeric]:
    items = identity if isinstance(identity, tuple) else (identity,)
    if len(items) != len(inputs) or any(map(is_tile, items)):
        raise expected(cx, f"a tuple of {len(inputs)} scalars" if inputs[1:] else "a scalar", identity, "identity")
    return [convert(cx, item, x.dtype, "identity") for item, x in zip(items, inputs)]
