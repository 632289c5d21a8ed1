"""The CUDA driver, through `cuda.bindings`, which is imported only where a driver is installed."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.lowering.abi import TensorMap
from tilewright.runtime.builds.cache import Binary
from tilewright.runtime.devices.cuda.tensor_maps import Geometry
from tilewright.runtime.devices.gpu.device import KEPT_SCRATCH_BYTES, Device
from tilewright.runtime.frameworks import dlpack
from tilewright.semantic.ir.dtypes import DTYPES
from tilewright.targets import Target, compatibility
from tilewright.targets.nvidia import TENSOR_MAP_BYTES

_MAP_DTYPES = {
    "i32": "INT32",
    "i64": "INT64",
    "f16": "FLOAT16",
    "bf16": "BFLOAT16",
    "f32": "FLOAT32",
    "f64": "FLOAT64",
}
"""Tensor maps describe any other dtype as an unsigned integer of the same width."""
OVERLAP_DRIVER_VERSION = 12030
"""CUDA 12.3, the first whose graphs have an edge for a programmatic dependency. Before it, no launch overlaps."""


def map_names(tensor_map: TensorMap) -> tuple[str, str]:
    """The driver's names for the tensor map's dtype and swizzle."""
    dtype = _MAP_DTYPES.get(tensor_map.dtype, f"UINT{8 * DTYPES[tensor_map.dtype].bytes}")
    swizzle = f"{tensor_map.swizzle_bytes}B" if tensor_map.swizzle_bytes else "NONE"
    return f"CU_TENSOR_MAP_DATA_TYPE_{dtype}", f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"


@cache
def library() -> Any:
    """`libcuda` through ctypes, for the calls that every launch makes. Nothing checks the types of their arguments."""
    return ctypes.CDLL("libcuda.so.1")


@cache
def bindings() -> Any:
    """The initialized `cuda.bindings.driver`, or None where there is no driver or no GPU."""
    try:
        library()
        cu = import_whole("cuda.bindings.driver")
        return None if cu.cuInit(0)[0] else cu
    except (OSError, ImportError, RuntimeError):
        return None


def has_gpu() -> bool:
    """Whether there is a usable GPU. This initializes CUDA, so host-only work asks `inventory` instead."""
    return bindings() is not None


def is_started() -> bool:
    """Whether anything in this process has run `cuInit`. Until then, every other call of the driver fails."""
    try:
        return not library().cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
    except OSError:
        return False


@cache
def device(number: int) -> CudaDevice:
    if (cu := bindings()) is None:
        raise LaunchError("there is no GPU to run on: the NVIDIA driver or the `cuda-bindings` package did not load")
    return CudaDevice(cu, number)


class CudaDevice(Device):
    dlpack_type = dlpack.CUDA

    def __init__(self, cu: Any, number: int) -> None:
        super().__init__(number)
        self.cu, self.native = cu, library()
        self._handle = self.call("cuDeviceGet", number)
        self.name = self.call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        self.capability = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.chip = self.capability
        self.is_only_gpu = self.call("cuDeviceGetCount") == 1
        self.num_sms = self.attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.can_overlap = self.call("cuDriverGetVersion") >= OVERLAP_DRIVER_VERSION
        self.target = compatibility.best_target(self.capability)
        self._context: Any = None
        self._pool: Any = None

    def __str__(self) -> str:
        return f"cuda:{self.number} ({self.name}, compute capability {self.capability[0]}.{self.capability[1]})"

    def call(self, name: str, *arguments: object) -> Any:
        status, *values = getattr(self.cu, name)(*arguments)
        if status:
            raise self.failure(name, status)
        return values[0] if values else None

    def failure(self, name: str, status: Any) -> LaunchError:
        reason = self.cu.cuGetErrorString(status)[1] or b"unknown error"
        return LaunchError(f"{name} failed on cuda:{self.number} with {status.name}: {reason.decode()}")

    def attribute(self, name: str) -> int:
        attribute = getattr(self.cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self.call("cuDeviceGetAttribute", attribute, self._handle)

    def runs(self, target: Target) -> bool:
        return compatibility.runs(self.capability, target)

    @property
    def context(self) -> Any:
        """The primary context, which PyTorch and every other user of the CUDA runtime share."""
        with self._lock:
            if self._context is None:
                self._context = self.call("cuDevicePrimaryCtxRetain", self._handle)
            return self._context

    @property
    def scratch_pool(self) -> Any:
        """A pool of our own, since the default one gives all its memory back at each synchronization."""
        with self._lock:
            if self._pool is None:
                cu, properties = self.cu, self.cu.CUmemPoolProps()
                properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
                properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
                properties.location.id = self.number
                threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
                with self.current(), self._outside_capture():
                    pool = self.call("cuMemPoolCreate", properties)
                    self.call("cuMemPoolSetAttribute", pool, threshold, cu.cuuint64_t(KEPT_SCRATCH_BYTES))
                self._pool = pool
            return self._pool

    @contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            self.cu.cuCtxPopCurrent()

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        relaxed = self.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = self.call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            self.cu.cuThreadExchangeStreamCaptureMode(before)

    def _load(self, binary: Binary) -> Any:
        status, module = self.cu.cuModuleLoadData(binary.code)
        if status:  # the driver is older than the assembler, or the device newer than the target
            module = self.call("cuModuleLoadData", binary.assembly.encode() + b"\0")
        function = self.call("cuModuleGetFunction", module, binary.interface.symbol.encode())
        max_shared = self.cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("cuFuncSetAttribute", function, max_shared, binary.interface.shared_bytes)
        return function

    def resident_blocks(self, function: Any, threads: int, shared_bytes: int, cluster: tuple[int, int, int]) -> int:
        if cluster == (1, 1, 1):
            per_sm = self.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared_bytes)
            return per_sm * self.num_sms
        config = self.cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = cluster
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        return self.call("cuOccupancyMaxActiveClusters", function, config) * cluster[0] * cluster[1] * cluster[2]

    def is_capturing(self, stream: int) -> bool:
        return bool(self.call("cuStreamIsCapturing", stream))

    def order(self, earlier: int, later: int) -> None:
        with self.current():
            event = self.call("cuEventCreate", int(self.cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                self.call("cuEventRecord", event, earlier)
                self.call("cuStreamWaitEvent", later, event, 0)
            finally:
                self.cu.cuEventDestroy(event)

    def synchronize(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)

    def allocate(self, size_bytes: int) -> int:
        with self.current(), self._outside_capture():
            return int(self.call("cuMemAlloc", size_bytes))

    def free(self, address: int) -> None:
        """Does not synchronize: a finalizer may call this at any time, and that would invalidate a graph capture.

        Driver 580 was seen to wait for the work in flight by itself. The manual says only that `cuMemFree` may.
        """
        with self.current(), self._outside_capture():
            self.call("cuMemFree", address)

    def read(self, address: int, size_bytes: int) -> np.ndarray:
        data = np.empty(size_bytes, np.uint8)
        if size_bytes:
            self.call("cuMemcpyDtoH", data.ctypes.data, address, size_bytes)
        return data

    def write(self, address: int, host_address: int, size_bytes: int) -> None:
        self.call("cuMemcpyHtoD", address, host_address, size_bytes)

    def copy(self, address: int, source: int, size_bytes: int, stream: int) -> None:
        self.call("cuMemcpyDtoDAsync", address, source, size_bytes, stream)

    def memset(self, address: int, byte: int, size_bytes: int, stream: int) -> None:
        self.call("cuMemsetD8Async", address, byte, size_bytes, stream)

    @contextmanager
    def timing_event(self) -> Iterator[Any]:
        event = self.call("cuEventCreate", 0)
        try:
            yield event
        finally:
            self.cu.cuEventDestroy(event)

    def record(self, event: Any, stream: int) -> None:
        self.call("cuEventRecord", event, stream)

    def synchronize_all(self) -> None:
        self.call("cuCtxSynchronize")

    def seconds_between(self, start: Any, end: Any) -> float:
        return self.call("cuEventElapsedTime", start, end) / 1e3

    def map_encoder(self, tensor_map: TensorMap, geometry: Geometry) -> Callable[[int], bytes]:
        """A function that takes a tensor's address and returns the bytes of its tensor map."""
        cu = self.cu
        dtype, swizzle = map_names(tensor_map)
        kind = getattr(cu.CUtensorMapDataType, dtype)
        encode = partial(self.call, "cuTensorMapEncodeTiled", kind, len(geometry.extents))
        rest = (
            [cu.cuuint64_t(extent) for extent in geometry.extents],
            # A map of rank 1 has no strides, and the driver refuses the null pointer that an empty list becomes.
            [cu.cuuint64_t(stride) for stride in geometry.strides_bytes or (0,)],
            [cu.cuuint32_t(side) for side in tensor_map.box],
            [cu.cuuint32_t(1) for _ in tensor_map.box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, swizzle),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

        def encoded(address: int) -> bytes:
            made = encode(address, *rest)
            return ctypes.string_at(made.getPtr(), TENSOR_MAP_BYTES)

        return encoded
