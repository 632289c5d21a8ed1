"""The part of `hip_runtime_api.h` that the launcher uses. A test compiles all of it against the header.

`hipDeviceAttribute_t` has been renumbered between releases, so a device is described by the properties' struct, whose
layout is fixed by the `R0600` in its name.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_ushort, c_void_p
from typing import Any

MAJOR_VERSIONS = (6, 7)
"""The releases of HIP whose headers agree with this module."""

hipErrorNoDevice = 100
hipEventDisableTiming = 2
hipStreamCaptureModeRelaxed = 2
hipMemAllocationTypePinned = 1
hipMemLocationTypeDevice = 1
hipMemPoolAttrReleaseThreshold = 4


class hipDeviceProp_tR0600(ctypes.Structure):
    """A name that starts with `_` stands for fields that are not read."""

    _fields_ = (
        ("name", c_char * 256),
        ("_0", c_char * 40),
        ("sharedMemPerBlock", c_size_t),
        ("_1", c_char * 84),
        ("multiProcessorCount", c_int),
        ("_2", c_char * 296),
        ("cooperativeLaunch", c_int),
        ("_3", c_char * 468),
        ("gcnArchName", c_char * 256),
        ("_4", c_char * 56),
    )


class hipMemLocation(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class hipMemPoolProps(ctypes.Structure):
    _fields_ = (("allocType", c_int), ("_0", c_int), ("location", hipMemLocation), ("_1", c_size_t * 9))


_INT, _HANDLE = POINTER(c_int), POINTER(c_void_p)
_LAUNCH = (c_void_p, *[c_uint] * 7, c_void_p, c_void_p)
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "hipRuntimeGetVersion": (_INT,),
    "hipInit": (c_uint,),
    "hipGetLastError": (),
    "hipGetErrorName": (c_int,),
    "hipGetErrorString": (c_int,),
    "hipGetDeviceCount": (_INT,),
    "hipGetDevicePropertiesR0600": (POINTER(hipDeviceProp_tR0600), c_int),
    "hipGetDevice": (_INT,),
    "hipSetDevice": (c_int,),
    "hipDeviceSynchronize": (),
    "hipModuleLoadData": (_HANDLE, c_void_p),
    "hipModuleGetFunction": (_HANDLE, c_void_p, c_char_p),
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor": (_INT, c_void_p, c_int, c_size_t),
    "hipModuleLaunchKernel": (*_LAUNCH, c_void_p),
    "hipModuleLaunchCooperativeKernel": _LAUNCH,
    "hipStreamIsCapturing": (c_void_p, _INT),
    "hipThreadExchangeStreamCaptureMode": (_INT,),
    "hipStreamSynchronize": (c_void_p,),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "hipEventCreateWithFlags": (_HANDLE, c_uint),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
    "hipEventDestroy": (c_void_p,),
    "hipMalloc": (_HANDLE, c_size_t),
    "hipFree": (c_void_p,),
    "hipMemcpyHtoD": (c_void_p, c_void_p, c_size_t),
    "hipMemcpyDtoH": (c_void_p, c_void_p, c_size_t),
    "hipMemcpyDtoDAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "hipMemsetD8Async": (c_void_p, c_ubyte, c_size_t, c_void_p),
    "hipMemsetD16Async": (c_void_p, c_ushort, c_size_t, c_void_p),
    "hipMemsetD32Async": (c_void_p, c_int, c_size_t, c_void_p),
    "hipMemPoolCreate": (_HANDLE, POINTER(hipMemPoolProps)),
    "hipMemPoolSetAttribute": (c_void_p, c_int, c_void_p),
    "hipMallocFromPoolAsync": (_HANDLE, c_size_t, c_void_p, c_void_p),
    "hipFreeAsync": (c_void_p, c_void_p),
}
"""The types of each function's parameters."""


def result_type(name: str) -> Any:
    return c_char_p if name.startswith("hipGetError") else c_int
