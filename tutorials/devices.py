"""Puts the tutorials' arrays on a GPU if there is one, with nothing but its driver.

A kernel runs where its arrays live. In your own code, pass PyTorch's CUDA tensors instead.
"""

from __future__ import annotations

import numpy as np

from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.kernels import Kernel


def has_gpu(needs: str | None = None) -> bool:
    """With `needs`, only a GPU of that target counts."""
    target = vendors.device(0).target if vendors.has_gpu() else None
    return target is not None and needs in (None, target.name)


def put(array: np.ndarray) -> np.ndarray | DeviceArray:
    return DeviceArray.of(array) if has_gpu() else array


def get(array: np.ndarray | DeviceArray) -> np.ndarray:
    return array.to_numpy() if isinstance(array, DeviceArray) else array


def run(kernel: Kernel, *arrays: np.ndarray, **named: object) -> np.ndarray:
    """For a kernel with a target of its own: on the GPU if that is the one here, and otherwise in the simulator."""
    if has_gpu(kernel.settings.target):
        return get(kernel(*map(put, arrays), **named))
    return kernel.simulate(*arrays, **named)
