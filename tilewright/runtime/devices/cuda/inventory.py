"""Which GPU is present, found without starting CUDA: once a process has run `cuInit`, its forks cannot use a GPU.

NVML, the library behind `nvidia-smi`, comes with the driver and has no such effect. It is called through ctypes
because `cuda.bindings.nvml` came only with cuda-bindings 12.9.6 and 13.2, and we accept any from 12.9.0 on.
"""

from __future__ import annotations

import ctypes
import os
from functools import cache

from tilewright.runtime.devices.cuda import driver

Capability = tuple[int, int]
_UUID_BYTES = 96


def first_capability() -> Capability | None:
    """The compute capability of `cuda:0`, or None if there is no GPU."""
    if driver.is_started():
        return driver.device(0).capability if driver.has_gpu() else None
    gpus = list(_listed())
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        gpus.sort(key=lambda gpu: gpu[1], reverse=True)  # CUDA puts the fastest first. Assume that is the newest.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first.isdecimal():
        gpus = gpus[int(first) :]
    elif not first.startswith("MIG-"):  # A MIG name does not say which GPU it is a part of.
        gpus = [gpu for gpu in gpus if first and gpu[0].startswith(first)]
    return gpus[0][1] if gpus else None


@cache
def _listed() -> tuple[tuple[str, Capability], ...]:
    """The UUID and the capability of each GPU that this process may open, in the order of the PCI bus."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return ()
    if nvml.nvmlInit_v2():
        return ()
    count, major, minor, handle = ctypes.c_uint(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    uuid, found = ctypes.create_string_buffer(_UUID_BYTES), []
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            or nvml.nvmlDeviceGetUUID(handle, uuid, _UUID_BYTES)
            or nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
        ):
            found.append((uuid.value.decode(), (major.value, minor.value)))
    nvml.nvmlShutdown()
    return tuple(found)
