"""Launches of the library's kernels, worked out once for all the calls that differ only in addresses and scalars.

A function's `prepare` looks at its operands, picks kernels and views, and returns a closure that only allocates and
launches. `Prepared` keeps those closures by the arrays' fingerprints.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.lang.parser import decode
from tilewright.lang.source import Source
from tilewright.library import standard_source
from tilewright.library.common.operands import Array, Operand
from tilewright.lowering.pipeline import Options
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.cuda.launch import CudaLaunch
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.runtime.frameworks.libraries import FINGERPRINTS
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import Settings
from tilewright.semantic.checker.modules import load_module

Run = Callable[..., Any]
SCALAR = object()
"""Stands for an argument that is a run-time scalar."""


@cache
def _source(name: str) -> Source:
    family, file_name = name.split(".")
    file = files(f"tilewright.library.{family}").joinpath(f"{file_name}.tile")
    return decode(file.read_bytes(), f"<library.{name}>")


@cache
def kernels(name: str) -> Module:
    """The kernels of the file `FAMILY.NAME`, which may import the standard library and the files of its family."""
    family = name.partition(".")[0]
    checked = load_module(_source(name), lambda dotted, _: standard_source(dotted) or _source(f"{family}.{dotted}"))
    return Module(_source(name).name, checked, Settings.of(None, Options()))


class PreparedLaunch:
    """A kernel, with a view of each of its tensors. Call it with one value for each of `arguments`, in their order.

    An argument is `SCALAR`, None for an absent tensor, or the shape and strides under which the kernel is to see an
    array. Such views cost nothing, where one of PyTorch's costs as much as the launch. Calls must agree in dtypes,
    alignment and which addresses are equal, as those with one fingerprint do. A view with no address, as `dense` gives,
    is of an array that the library allocates itself.

    If `simulated`, on the CPU it runs in the simulator, with its checks, even if it could run natively.
    """

    def __init__(
        self, kernel: str, statics: Mapping[str, object], simulated: bool = False, /, **arguments: object
    ) -> None:
        file, name = kernel.rsplit(".", 1)
        self.kernel, self.statics, self._arguments = kernels(file)[name], dict(statics), arguments
        self._simulated = simulated
        self._views = {name: view for name, view in arguments.items() if isinstance(view, ArrayInfo)}
        self._private = {name for name, view in self._views.items() if not view.address}
        self._launch: CudaLaunch | None = None
        self._address_getters: list[tuple[int, Callable[[Array], int]]]

    def __call__(self, *values: Any) -> None:
        if self._launch is None:
            call, named = self.call(values), dict(zip(self._arguments, values))
            if call.device is None:
                # The call holds NumPy's views, whose writes the arrays' own libraries would not hear of.
                written = (self.kernel.header.written & self._views.keys()) - self._private
                self.kernel.header.classify((), {x: named[x] for x in written}, complete=False).mark_written(written)
                self.kernel.run_on_host(call, checks=self._simulated)
                return
            device = driver.device(call.device)
            plan = self.kernel.plan(call, self.kernel.settings.target_on(device), device.num_sms)
            launch = CudaLaunch(plan, device, replace(call, values=named), self._private)
            self._address_getters = [
                (at, launch.libraries[name].address_getter()) for at, name in enumerate(named) if name in self._views
            ]
            self._launch = launch
        self._launch.run(*values, *[address_of(values[at]) for at, address_of in self._address_getters])

    def call(self, values: Sequence[Any]) -> Call:
        named = dict(zip(self._arguments, values, strict=True))
        for name, view in self._views.items():
            found = Operand.of(name, named[name])
            if found.info.device is None:
                strides = [stride * view.dtype.bytes for stride in view.strides]
                named[name] = _strided(found.library.to_numpy(named[name]), view.shape, strides)
        call = self.kernel.header.classify((), named | self.statics)
        for name, view in self._views.items():
            call.tensors[name] = call.tensors[name]._replace(shape=view.shape, strides=view.strides)
        return call


def _strided(array: np.ndarray, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """`as_strided` by way of integers, since NumPy's array interface cannot name the narrow floats."""
    return np.lib.stride_tricks.as_strided(array.view(f"u{array.itemsize}"), shape, strides).view(array.dtype)


class Prepared:
    """Caches the results of `prepare`, which takes an `Operand` or None for each of `names`, and then the options."""

    def __init__(self, prepare: Callable[..., Run], *names: str) -> None:
        self._prepare, self._names = prepare, names
        self._known: BoundedCache[Hashable, Run] = BoundedCache(1024)

    def __call__(self, arrays: Sequence[Array | None], *options: Hashable) -> Run:
        try:
            return self._known[_key(arrays, options)]
        except (KeyError, TypeError, RuntimeError):  # new, on the host, or invalid: the checks below say how
            pass
        first = Operand.of(self._names[0], arrays[0])
        others = [None if x is None else Operand.of(name, x) for name, x in zip(self._names[1:], arrays[1:])]
        for other in others:
            if other and other.info.device != first.info.device:
                raise LaunchError(
                    f"`{other.name}` is on {other.info.place}, and `{first.name}` is on {first.info.place}"
                )
        run = self._prepare(first, *others, *options)
        return run if first.info.device is None else self._known.add(_key(arrays, options), run)


def _key(arrays: Sequence[Array | None], options: Hashable) -> Hashable:
    addresses: list[int] = []
    return options, *[None if x is None else FINGERPRINTS[type(x)](x, addresses) for x in arrays]


def given(operand: Operand | None, name: str) -> Operand:
    """Raises if a required operand is None. `Prepared` checks only the first."""
    return operand or Operand.of(name, None)


def info_of(operand: Operand | None) -> ArrayInfo | None:
    return operand.info if operand else None
