"""`tw.expr`: an expression over whole arrays, as one kernel.

A call with new shapes is checked and written out again, which is quick. The kernel's text has few sizes in it but those
of its blocks, so it is compiled far less often.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.lang.codes import Code
from tilewright.lang.errors import LaunchError
from tilewright.lang.source import Source
from tilewright.library.expressions.arguments import arguments_of, separate
from tilewright.library.expressions.checking import Argument, Checked, Checker
from tilewright.library.expressions.extents import real
from tilewright.library.expressions.grouping import group_results
from tilewright.library.expressions.kernels import KERNEL, kernel_source
from tilewright.library.expressions.parsing import NAME, Script, parse
from tilewright.library.expressions.symbols import current_value, kind_of_symbol, symbolic_shapes
from tilewright.lowering.pipeline import Options
from tilewright.runtime import frameworks
from tilewright.runtime.bounded_cache import BoundedCache, MemoCache
from tilewright.runtime.builds.build import warn
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.runtime.frameworks.libraries import FINGERPRINTS, is_foreign, library_of, with_borrowed
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import Settings
from tilewright.runtime.tracing import is_for_jax, on_first_use
from tilewright.semantic.checker.modules import load_module
from tilewright.semantic.ir.dtypes import DType

__getattr__ = on_first_use(__name__, "with_torch")
_CALLS: BoundedCache[Hashable, tuple[Kernel | None, list[str]]] = BoundedCache(1024)
"""A kernel and its arguments' names. With no kernel, the names are of integers whose values extend the key."""
_UNSEEN: tuple[None, list[str]] = None, []


def evaluate(text: str, values: Mapping[str, Any], run: Callable[[Kernel, list[str]], Any] | None = None) -> Any:
    """`run` takes the place of the kernel's call. It is given the kernel, and the names of its arguments."""
    try:
        key: list[object] = [text, *values]
        for name, value in values.items():
            kind = type(value)
            key.append(FINGERPRINTS[kind](value, []) if kind in FINGERPRINTS else _fingerprint(name, value))
        kernel, names = _CALLS.get(whole := tuple(key), _UNSEEN)
        if kernel is None:
            kernel, names = _CALLS.get((whole, *[values[name] for name in names]), _UNSEEN)
    except (TypeError, RuntimeError):  # The full checks say what is wrong.
        kernel, whole = None, ()
    if kernel is None:
        if not _jax_arrays(parse(text), values) and any(map(is_foreign, values.values())):
            return with_borrowed(lambda lent: evaluate(text, {**values, **lent}), values, ())
        kernel, names = _remembered(whole, text, values)
    try:
        return run(kernel, names) if run else kernel(*[values[name] for name in names])
    except LaunchError as error:
        if _jax_arrays(parse(text), values):
            add_names(error, text, names)
        else:
            translate(text, values)  # It raises the same error under the user's names, if it is about an argument.
        raise


def add_names(error: LaunchError, text: str, names: Sequence[str]) -> None:
    """For an error that points into the kernel, which the user has never seen."""
    pairs = ", ".join(f"`a{at}` is `{name}`" for at, name in enumerate(names))
    error.add_note(f"`{KERNEL}` is the kernel that was written for {title_of(text)}, and in it {pairs}")


def title_of(text: str) -> str:
    return f"`tw.expr({text.strip()!r})`"


def _fingerprint(name: str, value: Any) -> object:
    if type(value) is np.ndarray:
        return value.dtype, value.shape, value.strides
    if library := library_of(value):
        return (info := library.memory(name, value))[:3], info.device
    if is_for_jax([value]):
        calls = frameworks.jax_calls
        is_required = calls.is_required([value])
        return calls.form_of(value), is_required, calls.device_for([value], is_required)
    return type(value)


def _jax_arrays(script: Script, values: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that the text uses, if the call is JAX's."""
    arrays = {
        name: x
        for name, x in values.items()
        if name in script.inputs and hasattr(x, "shape") and not isinstance(x, np.generic)
    }
    if not is_for_jax(found := [*arrays.values()]):
        return {}
    return {} if frameworks.jax_calls.would_narrow(found) and not frameworks.jax_calls.is_required(found) else arrays


def _remembered(key: tuple[object, ...], text: str, values: Mapping[str, Any]) -> tuple[Kernel, list[str]]:
    if arrays := _jax_arrays(script := parse(text), values):
        calls, given = frameworks.jax_calls, [*arrays.values()]
        infos = calls.infos_of(arrays, calls.device_for(given, calls.is_required(given)))
        numbers = {name: x for name, x in values.items() if name not in arrays}
    else:
        infos, numbers = separate(script, values)
    found = kernel_for(text, infos, numbers, _is_on_gpu(infos))
    bounds = [name for name in numbers if name in script.in_indices and isinstance(numbers[name], int | np.integer)]
    if key:
        _CALLS.add(key, (None, bounds) if bounds else found)
        if bounds:
            _CALLS.add((key, *(numbers[name] for name in bounds)), found)
    return found


def kernel_for(
    text: str, infos: Mapping[str, ArrayInfo], numbers: Mapping[str, Any], on_gpu: bool
) -> tuple[Kernel, list[str]]:
    """The kernel, and the names of its positional arguments. It returns one result bare, and several as a tuple.

    It is right only for arrays of these dtypes and shapes, and for these values of the integers that indices use.
    """
    source, names = _source_for(text, infos, numbers, on_gpu)
    return _KERNELS[source], names


def translate(text: str, values: Mapping[str, Any], on_gpu: bool | None = None) -> tuple[str, list[str]]:
    """The kernel's source, and the names of its arguments. By default it is for where the arrays live."""
    infos, numbers = separate(parse(text), values)
    return _source_for(text, infos, numbers, _is_on_gpu(infos) if on_gpu is None else on_gpu)


def _is_on_gpu(infos: Mapping[str, ArrayInfo]) -> bool:
    return any(info.device is not None for info in infos.values())


def _source_for(
    text: str, infos: Mapping[str, ArrayInfo], numbers: Mapping[str, Any], on_gpu: bool
) -> tuple[str, list[str]]:
    arguments = arguments_of(script := parse(text), {name: info[:2] for name, info in infos.items()}, numbers)
    numbered = {number: infos[name] for number, name in enumerate(arguments) if name in infos}

    def write(checked: Checked) -> str:
        return kernel_source(checked, list(arguments.values()), numbered, on_gpu)

    source = (checker := Checker(script, arguments)).check(write, [*infos, *numbers])
    for diagnostic in checker.diagnostics:
        if on_gpu and diagnostic.code is Code.PROMOTED_DOT:
            warn(str(diagnostic))
    return source, list(arguments)


def result_types(
    text: str, arrays: Mapping[str, tuple[DType, Sequence[Any]]], numbers: Mapping[str, Any]
) -> tuple[list[tuple[DType, tuple[Any, ...]]], bool]:
    """Each result's dtype and shape, and whether the call returns a tuple. Extents and numbers may be symbols."""
    arguments = arguments_of(script := parse(text), arrays, numbers)

    def with_sizes(size_of: Callable[[Any], int]) -> dict[str, Argument]:
        return {
            name: replace(
                x,
                shape=x.shape and tuple(map(size_of, x.shape)),
                integer=None if x.integer is None else size_of(x.integer),
            )
            for name, x in arguments.items()
        }

    def accepted(checked: Checked) -> Checked:
        group_results(checked.results, checked.arguments)  # It refuses what no kernel could be written for.
        return checked

    checked = Checker(script, with_sizes(current_value)).check(accepted, [*arrays, *numbers])
    shapes = [tuple(map(real, result.shape)) for result in checked.results]
    if any(kind_of_symbol(size) for x in arguments.values() for size in (*(x.shape or ()), x.integer)):
        symbolic = symbolic_shapes(script, arguments)
        if symbolic and [tuple(map(current_value, shape)) for shape in symbolic] == shapes:
            shapes = symbolic
        else:
            with_sizes(int)  # This specializes the trace.
    return [(result.dtype, shape) for result, shape in zip(checked.results, shapes)], checked.is_tuple


def _compile(text: str) -> Kernel:
    checked = load_module(Source.of(text, NAME), lambda dotted, _: None)
    return Module(NAME, checked, Settings(None, Options()))[KERNEL]


_KERNELS: MemoCache[str, Kernel] = MemoCache(_compile, 256)
