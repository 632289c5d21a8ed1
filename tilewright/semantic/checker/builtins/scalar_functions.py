"""Turns a function of scalars into a region: the combiner of a reduction, or the model of inline PTX."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label, plural
from tilewright.lang.errors import error
from tilewright.semantic.checker import trees
from tilewright.semantic.checker.arguments import expected
from tilewright.semantic.checker.context import Context, scoped
from tilewright.semantic.checker.values import Builtin, Function, Method, describe, is_numeric
from tilewright.semantic.ir.core import Region, Value, captured
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.types import Tile


def build_region(cx: Context, inputs: Sequence[DType], body: Callable[..., Sequence[Value]]) -> Region:
    with scoped(cx, in_combiner=True), cx.inside(Region([Value(Tile(dtype)) for dtype in inputs])) as region:
        region.results = list(body(*region.arguments))
    return region


def scalar_region(
    cx: Context, function: object, parameter: str, groups: Sequence[Sequence[DType]], results: Sequence[DType]
) -> Region:
    """The function takes the scalars of all the groups in a row, or one tuple for each group."""
    if not isinstance(function, (Function, Builtin, Method)):
        raise expected(cx, "a function", function, parameter)
    size = len(groups[0])
    grouped = size > 1 and isinstance(function, Function) and len(function.node.parameters) == len(groups)

    def body(*scalars: Value) -> list[Value]:
        arguments = [scalars[i : i + size] for i in range(0, len(scalars), size)] if grouped else scalars
        found = cx.call(function, arguments)
        items = found if isinstance(found, tuple) else (found,)
        if len(items) != len(results):
            message = f"`{parameter}` must return {plural(len(results), 'scalar')}, and returns {describe(found)}"
            raise cx.error(Code.TYPE, message, parameter)
        for item, dtype in zip(items, results):
            if not trees.can_coerce(cx, item, Tile(dtype)):
                message = f"`{parameter}` must return `{dtype}`, and returns {describe(item)}"
                raise cx.error(Code.DTYPE, message, parameter, help="convert the tile first, or the function's result")
        return [trees.coerce(cx, item, Tile(dtype)) for item, dtype in zip(items, results) if is_numeric(item)]

    region = build_region(cx, [dtype for group in groups for dtype in group], body)
    for op in region.ops:
        if not op.is_pure_scalar:
            message = f"a function passed as `{parameter}` may only compute with scalars"
            help = "it cannot touch memory or tiles, and its loops must be `static_range`"
            raise error(Code.MISPLACED, message, op.span, related=[Label(cx.span, "passed here")], help=help)
    if captured(region):
        message = f"a function passed as `{parameter}` can use only its arguments and constants"
        raise cx.error(Code.MISPLACED, message, parameter, help="pass the value as one more tile")
    return region
