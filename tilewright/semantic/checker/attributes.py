"""Attribute access, `value.name`, on every kind of value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import reduce
from math import prod

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import did_you_mean
from tilewright.layouts.specs import Spec
from tilewright.semantic.checker.arithmetic import on_indices
from tilewright.semantic.checker.builtins import BUILTINS, METHODS
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.tiles import permute
from tilewright.semantic.checker.values import (
    Function,
    Integer,
    Method,
    Namespace,
    Numeric,
    Struct,
    StructValue,
    TileType,
    ViewRef,
    describe,
    dtype_of,
    is_numeric,
    is_tile,
    shape_of,
)
from tilewright.semantic.checker.views import permute_view
from tilewright.semantic.ir.dtypes import DType, Kind
from tilewright.semantic.ir.formulas import Formula

_Attributes = dict[str, Callable[[], object]]
_ELSEWHERE = {"astype": "write `.to(dtype)`", "layout": "a layout is inferred after checking: name it with a `const`"}


def attribute(cx: Context, base: object, name: str) -> object:
    if isinstance(base, Namespace) and name in base.declarations:
        return cx.declared(base, name)
    known = _attributes(cx, base)
    if name in known:
        return known[name]()
    methods = methods_of(base)
    if name in methods:
        return Method(BUILTINS[name], base)
    names = base.declarations if isinstance(base, Namespace) else [*known, *methods]
    help = (methods and _ELSEWHERE.get(name)) or did_you_mean(name, names)
    raise cx.error(Code.UNKNOWN_NAME, f"{describe(base)} has no `{name}`", help=help)


def methods_of(value: object) -> set[str]:
    return METHODS if is_numeric(value) or isinstance(value, ViewRef) else set()


def _attributes(cx: Context, base: object) -> _Attributes:
    match base:
        case StructValue():
            methods = {name: Method(method, base) for name, method in _methods(base.struct).items()}
            return _given({**dict(base.struct.statics), **methods, **base.fields})
        case Struct():
            return _given({**dict(base.statics), **_methods(base)})
        case DType():
            return _of_dtype(base)
        case TileType():
            return _given({**_of_shape(base.dtype, base.shape), "layout": base.layout})
        case ViewRef():
            return _of_view(cx, base)
        case Spec():
            return _given({field.name: getattr(base, field.name) for field in fields(base)})
    return _of_number(cx, base) if is_numeric(base) else {}


def _given(values: dict[str, object]) -> _Attributes:
    return {name: lambda value=value: value for name, value in values.items()}  # type: ignore[misc]


def _methods(struct: Struct) -> dict[str, Function]:
    return {node.name: Function(node, struct.namespace, struct.statics) for node in struct.node.methods}


def _of_shape(dtype: DType, shape: tuple[int, ...]) -> dict[str, object]:
    size = prod(shape)
    return {"dtype": dtype, "shape": shape, "rank": len(shape), "size": size, "bytes": size * dtype.bytes}


def _of_dtype(dtype: DType) -> _Attributes:
    low, high = (-dtype.largest, dtype.largest) if dtype.is_float else dtype.limits
    kinds = {"is_float": dtype.is_float, "is_integer": dtype.is_integer, "is_unsigned": dtype.kind is Kind.UNSIGNED}
    sizes = {"bits": dtype.bits, "bytes": dtype.bytes, "min": low, "max": high}
    return _given({**kinds, "is_signed": dtype.is_signed, **sizes})


def _of_number(cx: Context, x: Numeric) -> _Attributes:
    dtype, shape = dtype_of(x), shape_of(x)

    def transposed() -> object:
        return permute(cx, x, tuple(reversed(range(len(shape))))) if is_tile(x) else x

    kind = TileType(dtype, shape) if shape else dtype
    return _given({**_of_shape(dtype, shape), "type": kind}) | {"T": transposed}


def _of_view(cx: Context, ref: ViewRef) -> _Attributes:
    def times(factor: Integer) -> Integer:
        return reduce(lambda a, b: on_indices(cx, Formula.MUL, a, b), ref.shape, factor)

    return _given({"dtype": ref.dtype, "shape": ref.shape, "rank": len(ref.shape)}) | {
        "size": lambda: times(1),
        "bytes": lambda: times(ref.dtype.bytes),
        "T": lambda: permute_view(ref, range(len(ref.shape))[::-1]),
    }
