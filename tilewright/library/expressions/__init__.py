"""`tw.expr`: one expression over whole arrays, as one kernel.

A call with new shapes is checked and written out again, which is quick. The kernel's text has no size in it but those
of its blocks, so it is compiled far less often.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

import numpy as np

from tilewright.lang import limits, syntax
from tilewright.lang.errors import LaunchError
from tilewright.lang.parser import parse_expression
from tilewright.lang.source import Source
from tilewright.layouts.shapes import Shape
from tilewright.library import standard_source
from tilewright.library.expressions.blocks import choose_blocks
from tilewright.library.expressions.checking import check
from tilewright.library.expressions.terms import Terms
from tilewright.library.expressions.writing import KERNEL, KernelWriter
from tilewright.lowering.pipeline import Options
from tilewright.runtime.bounded_cache import BoundedCache, MemoCache
from tilewright.runtime.calls.scalars import checked_scalar, kind_of
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.runtime.frameworks.libraries import FINGERPRINTS, is_foreign, library_of, with_borrowed
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import Settings
from tilewright.semantic.checker.builtins import GLOBALS
from tilewright.semantic.checker.modules import load_module
from tilewright.semantic.checker.values import Namespace
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, F32, F64, FROM_NUMPY, I64, DType

_NAME = "<expression>"
_STANDARD = """
from std.activations import gelu, gelu_tanh, leaky_relu, relu, silu, softplus, swiglu
from std.softmax import log_softmax, softmax
kernel unused():
    pass
"""
_CALLS: BoundedCache[Hashable, tuple[Kernel, list[str]]] = BoundedCache(1024)


def evaluate(text: str, values: Mapping[str, Any]) -> Any:
    try:
        key: list[object] = [text, *values]
        for name, value in values.items():
            kind = type(value)
            key.append(FINGERPRINTS[kind](value, []) if kind in FINGERPRINTS else _fingerprint(name, value))
        found = _CALLS.get(whole := tuple(key))
    except (TypeError, RuntimeError):  # The full checks say what is wrong.
        found = whole = None
    if found is None:
        if any(map(is_foreign, values.values())):
            return with_borrowed(lambda lent: evaluate(text, {**values, **lent}), values, ())
        source, names = translate(text, values)
        found = _KERNELS[source], names
        if whole is not None:
            _CALLS.add(whole, found)
    kernel, names = found
    try:
        return kernel(*[values[name] for name in names])
    except LaunchError:
        translate(text, values)  # It raises the same error under the user's names, if it is about an argument.
        raise


def _fingerprint(name: str, value: Any) -> object:
    if type(value) is np.ndarray:
        return value.dtype, value.shape, value.strides
    if library := library_of(value):
        return (info := library.memory(name, value))[:3], info.device
    return type(value)


def translate(text: str, values: Mapping[str, Any], on_gpu: bool | None = None) -> tuple[str, list[str]]:
    """The kernel's source, and the names of its arguments. By default it is for where the arrays live."""
    if not isinstance(text, str):
        raise TypeError(f"`expr` takes source text, not {type(text).__name__}")
    source = Source.of(text.strip(), _NAME)
    node = parse_expression(source)
    mentioned = {inner.name for inner in node.walk() if isinstance(inner, syntax.Name)}
    if "out" in values and "out" not in mentioned:  # Like any unused name it would be ignored, and stay unwritten.
        raise LaunchError("`expr` returns a new array, and takes no `out` to write to")
    infos = _infos({name: value for name, value in values.items() if name in mentioned})
    is_double = F64.name in mentioned or any(info.dtype is F64 for info in infos.values())
    types: dict[str, tuple[DType, Shape]] = {
        name: infos[name][:2] if name in infos else (_scalar_dtype(name, value, is_double), ())
        for name, value in values.items()
        if name in mentioned
    }
    names = list(types)
    if on_gpu is None:
        on_gpu = any(info.device is not None for info in infos.values())

    def write(result: Value, arguments: list[Value]) -> str:
        terms = Terms(result, arguments)
        blocks = choose_blocks(terms, {names.index(name): info for name, info in infos.items()}, bool(on_gpu))
        parameters = [(dtype, shape if name in infos else None) for name, (dtype, shape) in types.items()]
        return KernelWriter(terms, blocks, parameters).source()

    namespace = _standard() if mentioned - values.keys() - GLOBALS.keys() else Namespace(source)
    return check(node, namespace, types, write, known=values), names


def _infos(values: Mapping[str, Any]) -> dict[str, ArrayInfo]:
    found = {name: library.memory(name, value) for name, value in values.items() if (library := library_of(value))}
    for name, info in found.items():
        if info.device != found[first := next(iter(found))].device:
            raise LaunchError(f"`{name}` is on {info.place}, and `{first}` is on {found[first].place}")
        if len(info.shape) > limits.TILE_RANK:
            raise LaunchError(f"`{name}` has {len(info.shape)} axes, and a tensor has at most {limits.TILE_RANK}")
        if info.address % info.dtype.bytes and not info.is_empty:
            raise LaunchError(f"the address of `{name}` is not aligned to its elements; pass a copy")
    return found


def _scalar_dtype(name: str, value: object, is_double: bool) -> DType:
    if isinstance(value, np.generic) and value.dtype in FROM_NUMPY:
        return FROM_NUMPY[value.dtype]
    for kind, dtype in ((bool, BOOL), (int, I64), (float, F64 if is_double else F32)):
        if isinstance(value, kind):
            checked_scalar(name, value, dtype)
            return dtype
    raise LaunchError(f"`{name}` must be an array or a number, not {kind_of(value)}")


@cache
def _standard() -> Namespace:
    module = load_module(Source.of(_STANDARD, _NAME, builtin=True), lambda dotted, _: standard_source(dotted))
    return module.kernels["unused"].namespace


def _compile(text: str) -> Kernel:
    checked = load_module(Source.of(text, _NAME), lambda dotted, _: None)
    return Module(_NAME, checked, Settings(None, Options()))[KERNEL]


_KERNELS: MemoCache[str, Kernel] = MemoCache(_compile, 256)
