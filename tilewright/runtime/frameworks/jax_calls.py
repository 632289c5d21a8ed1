"""A launch plan as a custom call of XLA, which runs it in its own stream and gives it all its memory.

This module is imported only once JAX is.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.builds.cache import digest_of
from tilewright.runtime.calls.execution import Execute, executable
from tilewright.runtime.calls.fast_paths import value_key
from tilewright.runtime.calls.planned_calls import PlannedCall
from tilewright.runtime.calls.scalars import kind_of, python_number
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.gpu.counters import cleared_counters, shared_counters
from tilewright.runtime.frameworks import xla_ffi
from tilewright.runtime.frameworks.arrays import ArrayInfo, host_view, immutable, made_up_address, unsupported_dtype
from tilewright.runtime.tracing import is_ref
from tilewright.semantic.analysis.specialization import ALIGNED_BYTES
from tilewright.semantic.ir.dtypes import FROM_NUMPY, DType

jax: Any = import_whole("jax")
_TARGET = "tilewright_launch"
_EAGER_VARIANTS = 4
"""For how many values of its scalars an eager call is compiled. With more, it borrows its arrays."""
_WIDE = frozenset(map(np.dtype, ("i8", "u8", "f8")))

jitted = partial(jax.jit, inline=True)

for _platform, _handler in xla_ffi.HANDLERS.items():
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform=_platform)


@atexit.register
def _finish() -> None:
    """A handler needs the GIL, which Python holds while it waits for XLA at exit. A device runs its work in order."""
    for backend in ("cpu", "gpu") if xla_ffi.CALLS else ():
        with suppress(RuntimeError):  # There is no such device, or it has failed.
            for device in jax.local_devices(backend=backend):
                jax.jit(jax.numpy.negative)(jax.device_put(np.float32(0), device)).block_until_ready()


class Programs:
    """Keeps a jitted function for each form of call, and for each set of the numbers that are built into it."""

    def __init__(self) -> None:
        self._known: BoundedCache[Hashable, BoundedCache[Hashable, Any]] = BoundedCache(1024)

    def get(self, form: Hashable, scalars: Sequence[Any], is_required: bool, make: Callable[[], Any]) -> Any:
        """None if the call is not `is_required`, and its scalars keep changing."""
        key = tuple(form_of(x) if isinstance(x, jax.Array) else value_key(x) for x in scalars)
        try:
            if (variants := self._known.get(form)) is None:
                variants = self._known.add(form, BoundedCache(256))
            found = variants.get(key)
        except TypeError:  # An unhashable value: the full checks report it.
            return make()
        if found is None and (is_required or len(variants) < _EAGER_VARIANTS):
            return variants.add(key, make())
        return found


def is_required(values: Sequence[Any]) -> bool:
    """Whether only XLA can run a call with these arguments."""
    return any(
        isinstance(x, jax.core.Tracer) or is_ref(x) or (isinstance(x, jax.Array) and len(x.devices()) > 1)
        for x in values
    )


def would_narrow(values: Iterable[Any]) -> bool:
    """Whether one was made with 64 bits, which `jax_enable_x64` now forbids. An eager call then borrows its arrays."""
    return not jax.config.jax_enable_x64 and any(isinstance(x, jax.Array) and x.dtype in _WIDE for x in values)


def on_host(scalar: Any) -> Any:
    """For a call that borrows its arrays, and takes its scalars from Python."""
    return np.asarray(scalar) if isinstance(scalar, jax.Array) else scalar


def device_for(values: Sequence[Any], is_required: bool) -> int | None:
    """The GPU to plan for: that of the arrays, or in a trace the first. A plan for the CPU is made if it is needed."""
    devices = jax.local_devices() if is_required else next(x for x in values if isinstance(x, jax.Array)).devices()
    device = next(iter(devices))
    return device.local_hardware_id if device.platform == "gpu" else None


def form_of(array: Any) -> Hashable:
    """NumPy's 64 bits become 32 or stay, as `jax_enable_x64` is now."""
    return array.shape, array.dtype, jax.config.jax_enable_x64


def infos_of(arrays: Mapping[str, Any], device: int | None) -> dict[str, ArrayInfo]:
    """XLA's buffers are row-major, aligned and apart."""
    return {
        name: ArrayInfo.row_major(dtype_in_jax(name, x), tuple(x.shape), device, made_up_address(at))
        for at, (name, x) in enumerate(arrays.items())
    }


def dtype_in_jax(name: str, array: Any) -> DType:
    if not isinstance(array.dtype, np.dtype) or array.dtype not in FROM_NUMPY:
        raise unsupported_dtype(name, array.dtype)
    if would_narrow([array]):
        raise LaunchError(f"`{name}` has 64 bits, which a trace would drop; set `jax_enable_x64`, or convert it")
    return FROM_NUMPY[jax.dtypes.canonicalize_dtype(array.dtype)]


def checked_dtype(dtype: DType) -> np.dtype:
    if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
        raise LaunchError(f"JAX has no `{dtype}` for the result; set `jax_enable_x64`")
    return dtype.numpy


def values_of(arrays: Mapping[str, Any], written: Sequence[str]) -> dict[str, Any]:
    """What each array holds now. Only a `jax.Ref` can be written."""
    for name in written:
        if not is_ref(arrays[name]):
            raise immutable(name)
        if twin := next((other for other in written if other != name and arrays[other] is arrays[name]), None):
            raise LaunchError(f"`{name}` and `{twin}` are one reference, and XLA would keep the writes to only one")
    return {name: x[...] if is_ref(x) else x for name, x in arrays.items()}


def varying_like(values: Any, others: Any) -> Any:
    """Under `shard_map`, marks the values as differing between shards wherever one of the others does.

    JAX's own ops do that, and a `psum` or a gradient is wrong without it. `ffi_call` and `custom_vjp` do not.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return values

    def axes_of(x: Any) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(others)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - axes_of(x)), to="varying"), values)


class CustomCall:
    """Call it in a trace, with the arrays that are present and the scalars that are JAX's own.

    It returns the plan's new results, and then the new value of each array that is written.
    """

    def __init__(
        self,
        identity: object,
        plan_for: Callable[[int | None], PlannedCall],
        device: int | None,
        scalars: Mapping[str, Any],
    ) -> None:
        """`identity` tells the call from all others by its `repr`. The `scalars` that are numbers are built in."""
        if device is not None and vendors.current() is vendors.HIP:
            raise LaunchError("a kernel cannot be a custom call of JAX on an AMD GPU; pass PyTorch's or CuPy's arrays")
        self._plan_for, self.planned = plan_for, plan_for(device)
        self._scalars = [None if isinstance(x, jax.Array) else x for x in scalars.values()]
        self._operand_scalars = [
            (at, _scalar(*x)) for at, x in enumerate(scalars.items()) if isinstance(x[1], jax.Array)
        ]
        names = [name for name, view in self.planned.arrays.items() if view]
        self._written = [at for at, name in enumerate(names) if name in self.planned.written]
        self._space_bytes = 0 if device is None else self.planned.plan.space_bytes
        self._ready = {device: (self.planned, executable(self.planned.plan, device))}
        numbers = [*map(value_key, self._scalars)]  # The `repr` of an array drops digits.
        parts = identity, self.planned.arrays, numbers, self._operand_scalars, self._space_bytes
        self._number = int(digest_of(parts)[:15], 16)
        xla_ffi.CALLS[self._number] = self._execute

    def __call__(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        views = [view for view in self.planned.arrays.values() if view]
        assert [x.dtype for x in arrays] == [view.dtype.numpy for view in views], "the kernels would misread these"
        new = [jax.ShapeDtypeStruct(x.shape, checked_dtype(x.dtype)) for x in _new_results(self.planned)]
        written = [jax.ShapeDtypeStruct(arrays[at].shape, arrays[at].dtype) for at in self._written]
        call = jax.ffi.ffi_call(
            _TARGET,
            [*new, *written, jax.ShapeDtypeStruct((self._space_bytes,), np.uint8)],
            has_side_effect=not (new or written),
            vmap_method="sequential",
            input_output_aliases={at: len(new) + number for number, at in enumerate(self._written)},
        )
        operands = varying_like([*arrays, *scalars], [*arrays, *scalars])
        return varying_like(list(call(*operands, number=np.int64(self._number)))[:-1], operands)

    def _execute(self, number: int | None, stream: int, operands: Sequence[int], results: Sequence[int]) -> None:
        planned, execute = self._ready.get(number) or self._prepare(number)
        plan, count = planned.plan, len(operands) - len(self._operand_scalars)
        addresses, scalars = [*operands[:count], *results[: -1 - len(self._written)]], list(self._scalars)
        for (at, dtype), address in zip(self._operand_scalars, operands[count:]):
            scalars[at] = _read(number, stream, address, dtype)
        if number is None:
            base = (space := np.zeros(plan.space_bytes, np.uint8)).ctypes.data
            execute(space, base, base + plan.workspace_bytes, *addresses, *scalars)
            return
        if any(address % ALIGNED_BYTES for address in addresses):
            raise LaunchError(f"XLA gave an array that is not aligned to {ALIGNED_BYTES} bytes")
        base, counters, device = results[-1], 0, driver.device(number)
        if plan.uses_counters:
            counters = shared_counters(device, stream) or cleared_counters(device, base + plan.workspace_bytes, stream)
        execute(stream, base, counters, *addresses, *scalars)

    def _prepare(self, device: int | None) -> tuple[PlannedCall, Execute]:
        planned = self._plan_for(device)
        is_same = [x[:2] for x in _new_results(planned)] == [x[:2] for x in _new_results(self.planned)]
        if not is_same or (device is not None and planned.plan.space_bytes > self._space_bytes):
            raise LaunchError("the call needs other memory on this device than on JAX's first, for which it was traced")
        return self._ready.setdefault(device, (planned, executable(planned.plan, device)))


def _new_results(planned: PlannedCall) -> list[ArrayInfo]:
    return [x for x in planned.results if isinstance(x, ArrayInfo)]


def _scalar(name: str, value: Any) -> DType:
    if value.shape:
        raise LaunchError(f"`{name}` is a scalar, and takes a number, not {kind_of(value)} with axes")
    return dtype_in_jax(name, value)


def _read(number: int | None, stream: int, address: int, dtype: DType) -> Any:
    """A kernel takes a scalar by value, so one that XLA computes on a GPU is waited for."""
    if number is None:
        return python_number(host_view(ArrayInfo.row_major(dtype, (), None, address), None))
    device, value = driver.device(number), np.empty((), dtype.numpy)
    with device.current():
        device.call("cuMemcpyDtoHAsync", value.ctypes.data, address, dtype.bytes, stream)
        device.call("cuStreamSynchronize", stream)
    return python_number(value)
