"""Builtins that change a gradient, and no value."""

from __future__ import annotations

from typing import TypeVar

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import plural
from tilewright.lang.errors import error
from tilewright.semantic.checker import tiles, trees
from tilewright.semantic.checker.arguments import expected
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import cast, materialize, numeric
from tilewright.semantic.checker.values import Builtin, Function, Method, Numeric, Typed, ViewRef, describe, is_numeric
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.effects import Access, effects_of
from tilewright.semantic.ir.ops import CustomGradient, StopGradient

builtin = Section("Gradients")
_Leaf = TypeVar("_Leaf")


def with_gradient_of(cx: Context, value: Value, through: Numeric) -> Value:
    shape = tiles.broadcast_shape(cx, [value, through])
    value, other = (tiles.broadcast(cx, cast(cx, x, value.dtype), shape) for x in (value, through))
    return cx.emit(StopGradient((value,), other, span=cx.span)).result


def stopped(cx: Context, x: _Leaf) -> _Leaf | Value:
    if isinstance(x, Value) and x.dtype.is_float and x not in cx.carry.weak:
        return cx.emit(StopGradient((x,), span=cx.span)).result
    return x


def _all_stopped(cx: Context, x: object) -> object:
    return trees.with_leaves(x, (stopped(cx, leaf) for leaf in trees.leaves(cx, x)))


@builtin(method=True)
def stop_gradient(cx: Context, x: object, *, through: object = None) -> object:
    """`x`, as a constant: no [gradient](gradients.md) passes through it. `x` may be a tuple or a struct.

    With `through`, the result has the value of `x` and the gradient of `through`, as in
    `stop_gradient(round(x), through=x)`.
    """
    if any(isinstance(node, ViewRef) for node in trees.nodes(cx, x)):
        raise cx.error(Code.TYPE, "a view has no gradient to stop", "x", help="write `stop_gradient(load(view))`")
    if through is None:
        return _all_stopped(cx, x)
    value, other = numeric(cx, x, "x"), numeric(cx, through, "through")
    if not (isinstance(other, Value) and other.dtype.is_float):
        return stopped(cx, value)
    if not (whole := materialize(cx, value)).dtype.is_float:
        raise expected(cx, "a float", x, "x")
    return with_gradient_of(cx, whole, other)


@builtin()
def custom_gradient(cx: Context, f: object, backward: object, *arguments: object) -> object:
    """`f(*arguments)`, with a [derivative of your own](gradients.md#your-own-derivatives).

    `backward(grad, result, *arguments)` returns a gradient or `None` for each argument. If `f` returns a tuple, `grad`
    and `result` are tuples too. `backward` may load, but not write.
    """
    for name, function in (("f", f), ("backward", backward)):
        if not isinstance(function, Function | Builtin | Method):
            raise expected(cx, "a function", function, name)
    found = cx.call(f, [_all_stopped(cx, x) for x in arguments])
    items = found if isinstance(found, tuple) else (found,)
    if not all(map(is_numeric, items)):
        raise cx.error(Code.TYPE, f"`f` must return numbers or tiles, and returns {describe(found)}", "f")
    if not any(isinstance(x, Value) for argument in arguments for x in trees.leaves(cx, argument)):
        return found
    values = tuple(materialize(cx, numeric(cx, x)) for x in items)
    with cx.inside(Region([Value(x.type) for x in values])) as rule:
        pair = (tuple(rule.arguments), values) if isinstance(found, tuple) else (rule.arguments[0], values[0])
        gradients = _paired(cx, arguments, cx.call(backward, [*pair, *arguments]))
        rule.results = [d for _, d in gradients]
    for op in rule.walk():
        if any(x.access is not Access.READ for x in effects_of(op)) or (cx.in_combiner and not op.is_pure_scalar):
            allowed = "with scalars, inside a combiner" if cx.in_combiner else "and load"
            raise error(Code.MISPLACED, f"a `backward` may only compute {allowed}", op.span)
    results = cx.emit(CustomGradient(values, tuple(x for x, _ in gradients), rule, span=cx.span)).results
    return tuple(results) if isinstance(found, tuple) else results[0]


def _paired(cx: Context, arguments: tuple[object, ...], returned: object) -> list[tuple[Value, Value]]:
    """Each run-time float among the arguments, with its gradient."""
    given = returned if isinstance(returned, tuple) else (returned,)
    if len(given) != len(arguments):
        message = f"`backward` must return {plural(len(arguments), 'gradient')}, and returns {describe(returned)}"
        raise cx.error(Code.TYPE, message, "backward", help="return `None` for an argument that has none")
    pairs = []
    for at, (argument, d) in enumerate(zip(arguments, given), start=1):
        if d is None or isinstance(argument, int | float | Typed):
            continue
        if not (isinstance(argument, Value) and argument.dtype.is_float and is_numeric(d)):
            message = f"argument {at} is {describe(argument)}, which cannot take {describe(d)} as its gradient"
            raise cx.error(Code.TYPE, message, "backward", help="only a float or a tile of floats takes a gradient")
        wide = d if isinstance(d, Value) and d.dtype.is_float else cast(cx, d, argument.dtype)
        pairs.append((argument, tiles.broadcast(cx, wide, argument.shape, "backward")))
    return pairs
