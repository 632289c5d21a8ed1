"""Puts the tutorials' arrays on a GPU if there is one, with nothing but its driver.

A kernel runs where its arrays live. In your own code, pass PyTorch's CUDA tensors instead.
"""

from __future__ import annotations

import numpy as np

from tilewright import CompileError
from tilewright.lang.codes import Code
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.kernels import Kernel


def has_gpu() -> bool:
    return vendors.has_gpu() and vendors.device(0).target is not None


def put(array: np.ndarray) -> np.ndarray | DeviceArray:
    return DeviceArray.of(array) if has_gpu() else array


def get(array: np.ndarray | DeviceArray) -> np.ndarray:
    return array.to_numpy() if isinstance(array, DeviceArray) else array


def run(kernel: Kernel, *arrays: np.ndarray, **named: object) -> np.ndarray:
    """For a kernel with a target of its own: on the GPU here if that has all it needs, and otherwise simulated."""
    if vendors.has_gpu() and (target := vendors.device(0).target):
        try:
            return get(kernel.for_target(target.name)(*map(put, arrays), **named))
        except CompileError as error:
            if (refusal := error.diagnostics[0]).code is not Code.TARGET:
                raise
            print(f"`{kernel.name}` is simulated for {kernel.settings.target}: {refusal.message}.")
    return kernel.simulate(*arrays, **named)
