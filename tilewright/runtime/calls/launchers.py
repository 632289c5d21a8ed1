"""What makes a kernel callable, whether it is compiled on demand or comes from a bundle.

A call on a GPU is fingerprinted by all that its checks depend on: dtypes, shapes, strides, alignment, which addresses
are equal, and compile-time parameters. The first call with a fingerprint is checked in full and leaves a prepared
launch. Later ones only hand it their addresses and scalars. The launches that were last repeated also have a
shortcut, which knows its calls without a fingerprint.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tilewright.runtime.calls.arguments import Call, Header
from tilewright.runtime.calls.shortcuts import MISS, Shortcut, make_shortcut, value_key
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.cuda.launch import CudaLaunch
from tilewright.runtime.frameworks.libraries import FINGERPRINTS, is_foreign, with_borrowed
from tilewright.runtime.recent import Recent

_LAUNCHES = 1024
_SHORTCUTS = 4
"""Each one that misses delays the call."""


@dataclass
class _Prepared:
    launch: CudaLaunch
    shortcut: Shortcut | None = None


class Launcher(ABC):
    module: object
    """The one that it belongs to, and is pickled with."""

    def __init__(self, header: Header) -> None:
        self.name, self.header = header.name, header
        self._launches: Recent[Hashable, _Prepared] = Recent(_LAUNCHES)
        self._shortcuts: tuple[Shortcut, ...] = ()
        self._positional = self.header.positional
        self._unplanned = set(self.header.scalars - self.header.shaping)
        """The scalars that no grid, extent or requirement has been seen to use. Fingerprints leave them out."""

    @abstractmethod
    def _run_here(self, call: Call) -> Any:
        """For tensors on the host."""

    @abstractmethod
    def _prepare(self, device: driver.Device, call: Call) -> CudaLaunch: ...

    def _forget_launches(self) -> None:
        self._launches, self._shortcuts = Recent(_LAUNCHES), ()

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (self.module, self.name)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<kernel {self.header}>"

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        for shortcut in self._shortcuts:
            if (results := shortcut(arguments, named)) is not MISS:
                return results
        return self._call(arguments, named)

    def _call(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        values, count = [*arguments, *named.values()], len(arguments)
        try:
            key, addresses = self._fingerprint(values, count, named)
            known = self._launches.get(key)
        except (TypeError, IndexError, RuntimeError):
            # An unhashable value, one too many, or a tensor with no address: the full checks say which.
            known = None
        if known is None:
            if (results := self._borrowing(self, arguments, named)) is not MISS:
                return results
            call = self.header.sort(arguments, named)
            if call.device is None:
                return self._run_here(call)
            known = _Prepared(self._prepare(driver.device(call.device), call))
            key, addresses = self._fingerprint(values, count, named)
            self._launches.add(key, known)
        else:
            self._promote(known, values, count)
        return known.launch.run(*values, *addresses)

    def _promote(self, known: _Prepared, values: list[Any], count: int) -> None:
        """Puts the launch's shortcut first. If that has just refused a call of its own, a broader one replaces it."""
        shortcut, others = known.shortcut, self._shortcuts
        if shortcut is None or shortcut in others:
            others = tuple(other for other in others if other is not shortcut)
            shortcut = known.shortcut = make_shortcut(known.launch, values, count, self._unplanned, shortcut is None)
        self._shortcuts = (shortcut, *others[: _SHORTCUTS - 1])

    def _borrowing(self, run: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Runs the call again with the arrays of other libraries borrowed. It gives `MISS` if there are none."""
        if not any(map(is_foreign, (*arguments, *named.values()))):
            return MISS
        header = self.header
        values = header.by_name(arguments, named)
        names = [name for name in (*header.positional, *header.results) if name in header.tensors and name in values]
        if not any(is_foreign(values[name]) for name in names):
            return MISS
        return with_borrowed(lambda lent: run(**(values | lent)), {x: values[x] for x in names}, header.written)

    def _fingerprint(self, values: list[Any], count: int, named: Mapping[str, Any]) -> tuple[Hashable, list[int]]:
        key: list[object] = []
        addresses: list[int] = []
        for value in values:
            kind = type(value)
            if kind in FINGERPRINTS:
                key.append(FINGERPRINTS[kind](value, addresses))
            elif self._unplanned and (*self._positional[:count], *named)[len(key)] in self._unplanned:
                key.append(None)
            elif kind is int or kind is str:
                key.append(value)
            else:
                key.append(value_key(value))
        return (count, *named, *key), addresses
