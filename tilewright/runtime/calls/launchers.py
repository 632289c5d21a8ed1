"""The base class of callable kernels, whether they are compiled on demand or come from a bundle.

A GPU call's fingerprint is everything that its checks depend on: dtypes, shapes, strides, alignment, which addresses
are equal, and compile-time parameters. The first call with a fingerprint is checked in full, and its prepared launch is
cached. Later calls supply only their addresses and scalars. The most recently repeated launches also get a fast
path, which recognizes their calls without building a fingerprint.
"""

from __future__ import annotations

import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Self
from weakref import WeakValueDictionary

from tilewright.lang.errors import LaunchError
from tilewright.runtime import frameworks
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.calls.arguments import Call, Header
from tilewright.runtime.calls.fast_paths import MISS, FastPath, make_fast_path, value_key
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.devices.gpu.launch import GpuLaunch
from tilewright.runtime.frameworks.libraries import FINGERPRINTS, is_foreign, needs_torch, with_borrowed
from tilewright.runtime.tracing import is_for_jax

LAUNCHERS: WeakValueDictionary[str, Launcher] = WeakValueDictionary()
"""By `key`, since `torch.compile` can hand a function only constants."""
_NUMBERS = count()
_MAX_LAUNCHES = 1024
_FAST_PATHS = 4
"""How many fast paths a call tries. Each one that misses adds to the launch overhead."""


@dataclass
class _Prepared:
    launch: GpuLaunch
    fast_path: FastPath | None = None


class Launcher(ABC):
    module: object
    """The module that the kernel belongs to, and is pickled with."""

    def __init__(self, header: Header, identity: object) -> None:
        """`identity` tells the kernel's code from any other by its `repr`, which is the same in every process."""
        self.name, self.header, self.identity = header.name, header, (header.name, identity)
        self.key = f"{header.name} {next(_NUMBERS)}"
        LAUNCHERS[self.key] = self
        self.tunings = 0
        """Counts them, for what others keep of its launches."""
        self._launches: BoundedCache[Hashable, _Prepared] = BoundedCache(_MAX_LAUNCHES)
        self._fast_paths: tuple[FastPath, ...] = ()
        self._positional = self.header.positional
        self._free_scalars = set(self.header.scalars - self.header.signature_scalars)
        """The scalars that no grid, extent or requirement has used so far. Fingerprints leave them out."""

    @abstractmethod
    def _prepare(self, device: Device, call: Call) -> GpuLaunch: ...

    def _run_on_cpu(self, call: Call) -> Any:
        raise self._only_on_gpu()

    def _plan_on_cpu(self, call: Call) -> Plan:
        raise self._only_on_gpu()

    def _launch_on_cpu(self, call: Call, simulated: bool) -> Callable[..., None]:
        raise self._only_on_gpu()

    def _only_on_gpu(self) -> LaunchError:
        return LaunchError(f"`{self.name}` is from a bundle, which runs only on a GPU, and its tensors are on the CPU")

    def plan_for(self, call: Call) -> Plan:
        """The plan with which the call would run, for tensors that have no memory yet."""
        if call.device is None:
            return self._plan_on_cpu(call)
        return self._prepare(vendors.device(call.device), call).plan

    def launch_at(self, call: Call, simulated: bool) -> Callable[..., None]:
        """Prepares one step of a launch plan: see `Launchable`."""
        if call.device is None:
            return self._launch_on_cpu(call, simulated)
        return self._prepare(vendors.device(call.device), call).at

    def _forget_launches(self) -> None:
        self._launches, self._fast_paths, self.tunings = BoundedCache(_MAX_LAUNCHES), (), self.tunings + 1

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (self.module, self.name)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<kernel {self.header}>"

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            return frameworks.torch_kernels.traced(self, arguments, named)
        for fast_path in self._fast_paths:
            if (results := fast_path(arguments, named)) is not MISS:
                return results
        if torch and needs_torch((*arguments, *named.values())):
            return frameworks.torch_kernels.call(self, arguments, named)
        if "jax" in sys.modules and (results := self._with_jax(arguments, named)) is not MISS:
            return results
        return self._call(arguments, named)

    def launch_directly(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """As a call, for a framework's op: the arguments are not handed to the framework again."""
        for fast_path in self._fast_paths:
            if (results := fast_path(arguments, named)) is not MISS:
                return results
        return self._call(arguments, named)

    def _with_jax(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        values = self.header.by_name(arguments, named)
        arrays = [x for name, x in values.items() if name in self.header.tensors and x is not None]
        if not is_for_jax(arrays, values.values()):
            return MISS
        return frameworks.jax_kernels.call(self, values)

    def _call(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        values, count = [*arguments, *named.values()], len(arguments)
        try:
            key, addresses = self._fingerprint(values, count, named)
            known = self._launches.get(key)
        except (TypeError, IndexError, RuntimeError):
            # An unhashable value, too many arguments, or a tensor with no address: the full checks report it.
            known = None
        if known is None:
            if (
                results := self._borrowing(lambda **lent: self.launch_directly((), lent), arguments, named)
            ) is not MISS:
                return results
            call = self.header.classify(arguments, named)
            if call.device is None:
                return self._run_on_cpu(call)
            known = _Prepared(self._prepare(vendors.device(call.device), call))
            key, addresses = self._fingerprint(values, count, named)
            self._launches.add(key, known)
        else:
            self._promote(known, values, count)
        return known.launch.run(*values, *addresses)

    def _promote(self, known: _Prepared, values: list[Any], count: int) -> None:
        """Moves the launch's fast path to the front. If it just missed a matching call, a broader one replaces it."""
        fast_path, others = known.fast_path, self._fast_paths
        if fast_path is None or fast_path in others:
            others = tuple(other for other in others if other is not fast_path)
            fast_path = known.fast_path = make_fast_path(
                known.launch, values, count, self._free_scalars, fast_path is None
            )
        self._fast_paths = (fast_path, *others[: _FAST_PATHS - 1])

    def _borrowing(self, run: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Repeats the call with arrays of other libraries borrowed through DLPack. Returns `MISS` if there are none."""
        if not any(map(is_foreign, (*arguments, *named.values()))):
            return MISS
        header = self.header
        values = header.by_name(arguments, named)
        names = [name for name in (*header.positional, *header.results) if name in header.tensors and name in values]
        if not any(is_foreign(values[name]) for name in names):
            return MISS
        return with_borrowed(lambda arrays: run(**(values | arrays)), {x: values[x] for x in names}, header.written)

    def _fingerprint(self, values: list[Any], count: int, named: Mapping[str, Any]) -> tuple[Hashable, list[int]]:
        key: list[object] = []
        addresses: list[int] = []
        for value in values:
            kind = type(value)
            if kind in FINGERPRINTS:
                key.append(FINGERPRINTS[kind](value, addresses))
            elif self._free_scalars and (*self._positional[:count], *named)[len(key)] in self._free_scalars:
                key.append(None)
            elif kind is int or kind is str:
                key.append(value)
            else:
                key.append(value_key(value))
        return (count, *named, *key), addresses
