"""HIP's runtime library, through ctypes."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_int
from functools import cache
from typing import Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.runtime.builds import coexistence
from tilewright.runtime.builds.cache import Binary
from tilewright.runtime.devices.gpu.device import KEPT_SCRATCH_BYTES, Device
from tilewright.runtime.devices.hip import api, inventory
from tilewright.runtime.frameworks import dlpack
from tilewright.targets import Target, Version, amd, dotted


@cache
def library() -> Any:
    """Raises `LaunchError` unless a supported release loads. Even asking for its version starts the driver."""
    if (path := inventory.library_path()) is None:
        raise LaunchError("libamdhip64.so was not found; install PyTorch for ROCm, or install ROCm and set ROCM_PATH")
    coexistence.check_before_hip(path)
    try:
        native = _open(path)
    except OSError as error:
        raise LaunchError(f"HIP's library did not load: {error}") from None
    if (version := version_of(native))[0] not in api.MAJOR_VERSIONS:
        supported = " and ".join(map(str, api.MAJOR_VERSIONS))
        raise LaunchError(f"{path} is HIP {dotted(version)}, and this release of Tilewright supports HIP {supported}")
    for name, parameters in api.FUNCTIONS.items():
        function = getattr(native, name)
        function.argtypes, function.restype = parameters, api.result_type(name)
    return native


def _open(path: str) -> Any:
    return ctypes.CDLL(path)


def version_of(native: Any) -> Version:
    native.hipRuntimeGetVersion(byref(number := c_int()))
    return number.value // 10**7, number.value // 10**5 % 100


@cache
def device_count() -> int:
    native, count = library(), c_int()
    if (status := native.hipInit(0) or native.hipGetDeviceCount(byref(count))) not in (0, api.hipErrorNoDevice):
        raise LaunchError(f"HIP did not start: {_explained(native, status)}")
    return count.value


def has_gpu() -> bool:
    try:
        return device_count() > 0
    except LaunchError:
        return False


def is_started() -> bool:
    """Whether this module has started HIP, and found a GPU."""
    return bool(device_count.cache_info().currsize and device_count())


@cache
def device(number: int) -> HipDevice:
    if not 0 <= number < (count := device_count()):
        raise LaunchError(f"there is no GPU {number} to run on: HIP sees {count or 'none'}")
    return HipDevice(library(), number)


def _explained(native: Any, status: int) -> str:
    native.hipGetLastError()  # This clears it. PyTorch would report it as the failure of its own next kernel.
    return f"{native.hipGetErrorName(status).decode()}: {native.hipGetErrorString(status).decode()}"


def _counts_compute_units() -> bool:
    """On RDNA, HIP counts work-group processors as multiprocessors, unless it is told not to."""
    setting = os.environ.get("GPU_ENABLE_WGP_MODE", "true")
    return setting != "true" and not (setting.isdecimal() and int(setting))


class HipDevice(Device):
    """HIP has a current device where CUDA has a current context."""

    dlpack_type = dlpack.ROCM

    def __init__(self, native: Any, number: int) -> None:
        super().__init__(number)
        self.native, self.is_only_gpu = native, device_count() == 1
        self.call("hipGetDevicePropertiesR0600", byref(found := api.hipDeviceProp_tR0600()), number)
        self.name = found.name.decode(errors="replace") or "AMD GPU"
        # A code object that names neither `sramecc` nor `xnack` runs with any setting of them.
        self.chip = found.gcnArchName.decode().partition(":")[0]
        self.target = next((target for target in amd.CHIPS if target.name == self.chip), None)
        is_doubled = self.target is not None and self.target.lanes == 32 and _counts_compute_units()
        self.num_sms = found.multiProcessorCount // (2 if is_doubled else 1)
        self.shared_bytes, self._can_cooperate = found.sharedMemPerBlock, bool(found.cooperativeLaunch)
        self._pool: int | None = None

    def __str__(self) -> str:
        return f"hip:{self.number} ({self.name}, {self.chip})"

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.native, name)(*arguments):
            raise self.failure(name, status)

    def get(self, name: str, *arguments: object) -> Any:
        """Calls a function whose first parameter is the place for its result."""
        self.call(name, byref(result := api.FUNCTIONS[name][0]._type_()), *arguments)
        return result.value

    def failure(self, name: str, status: int) -> LaunchError:
        return LaunchError(f"{name} failed on hip:{self.number} with {_explained(self.native, status)}")

    def runs(self, target: Target) -> bool:
        return target.name == self.chip

    @property
    def context(self) -> int:
        return self.number

    @contextmanager
    def current(self) -> Iterator[None]:
        if self.is_only_gpu or (before := self.get("hipGetDevice")) == self.number:
            yield
            return
        self.call("hipSetDevice", self.number)
        try:
            yield
        finally:
            self.native.hipSetDevice(before)

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        self.call("hipThreadExchangeStreamCaptureMode", byref(mode := c_int(api.hipStreamCaptureModeRelaxed)))
        try:
            yield
        finally:
            self.native.hipThreadExchangeStreamCaptureMode(byref(mode))

    @property
    def scratch_pool(self) -> int:
        """A pool of our own, since the default one gives all its memory back at each synchronization."""
        with self._lock:
            if self._pool is None:
                location = api.hipMemLocation(api.hipMemLocationTypeDevice, self.number)
                properties = api.hipMemPoolProps(allocType=api.hipMemAllocationTypePinned, location=location)
                with self.current(), self._outside_capture():
                    pool, kept = self.get("hipMemPoolCreate", byref(properties)), ctypes.c_uint64(KEPT_SCRATCH_BYTES)
                    self.call("hipMemPoolSetAttribute", pool, api.hipMemPoolAttrReleaseThreshold, byref(kept))
                self._pool = pool
            return self._pool

    def _load(self, binary: Binary) -> int:
        """HIP may go on reading the image, which lasts as the key of `_functions`."""
        module = self.get("hipModuleLoadData", binary.code)
        return self.get("hipModuleGetFunction", module, binary.interface.symbol.encode())

    def resident_blocks(self, function: Any, threads: int, shared_bytes: int, cluster: tuple[int, int, int]) -> int:
        """The code object states its own shared memory."""
        if not self._can_cooperate:
            raise LaunchError(f"`resident=True` needs a cooperative launch, and HIP has none for {self}")
        return self.get("hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, 0) * self.num_sms

    def is_capturing(self, stream: int) -> bool:
        self.call("hipStreamIsCapturing", stream, byref(status := c_int()))
        return bool(status.value)

    def order(self, earlier: int, later: int) -> None:
        with self.current(), self._event(api.hipEventDisableTiming) as event:
            self.record(event, earlier)
            self.call("hipStreamWaitEvent", later, event, 0)

    def synchronize(self, stream: int) -> None:
        self.call("hipStreamSynchronize", stream)

    def synchronize_all(self) -> None:
        self.call("hipDeviceSynchronize")

    def allocate(self, size_bytes: int) -> int:
        with self.current(), self._outside_capture():
            return self.get("hipMalloc", size_bytes)

    def free(self, address: int) -> None:
        """HIP waits for the work in flight by itself."""
        with self.current(), self._outside_capture():
            self.call("hipFree", address)

    def read(self, address: int, size_bytes: int) -> np.ndarray:
        data = np.empty(size_bytes, np.uint8)
        if size_bytes:
            self.call("hipMemcpyDtoH", data.ctypes.data, address, size_bytes)
        return data

    def write(self, address: int, host_address: int, size_bytes: int) -> None:
        self.call("hipMemcpyHtoD", address, host_address, size_bytes)

    def copy(self, address: int, source: int, size_bytes: int, stream: int) -> None:
        self.call("hipMemcpyDtoDAsync", address, source, size_bytes, stream)

    def memset(self, address: int, byte: int, size_bytes: int, stream: int) -> None:
        self.call("hipMemsetD8Async", address, byte, size_bytes, stream)

    @contextmanager
    def _event(self, flags: int) -> Iterator[int]:
        event = self.get("hipEventCreateWithFlags", flags)
        try:
            yield event
        finally:
            self.native.hipEventDestroy(event)

    def timing_event(self) -> AbstractContextManager[int]:
        return self._event(0)

    def record(self, event: Any, stream: int) -> None:
        self.call("hipEventRecord", event, stream)

    def seconds_between(self, start: Any, end: Any) -> float:
        return self.get("hipEventElapsedTime", start, end) / 1e3
