"""Whose GPUs the process uses. It is one vendor's throughout, so a device's number says which GPU it is.

The first GPU array or device decides. Until then, a ROCm build of PyTorch or a machine with only AMD's GPUs means HIP.
"""

from __future__ import annotations

import sys
from typing import Any, Final

from tilewright.lang.errors import LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.runtime.devices.cuda import driver, inventory
from tilewright.runtime.devices.gpu.device import Device
from tilewright.targets import Version

CUDA: Final = "NVIDIA"
HIP: Final = "AMD"
_chosen: str | None = None


def hip(module: str) -> Any:
    """A module of `hip/`, imported on first use."""
    return import_whole(f"tilewright.runtime.devices.hip.{module}")


def current() -> str:
    """This starts no driver."""
    if _chosen:
        return _chosen
    if getattr(sys.modules.get("torch.version"), "hip", None):
        return HIP
    return HIP if hip("inventory").first_chip() and not inventory.first_capability() else CUDA


def claim(vendor: str, what: str) -> None:
    """Settles on the vendor of an array, or raises `LaunchError` if the process has settled on the other."""
    global _chosen
    if (_chosen := _chosen or vendor) is not vendor:
        raise LaunchError(f"{what} is on a GPU of {vendor}, and this process already runs kernels on {_chosen}'s")


def has_gpu() -> bool:
    """Whether there is a usable GPU. This starts its driver, so host-only work asks `chip_of` instead."""
    return driver.has_gpu() if current() is CUDA else hip("driver").has_gpu()


def device(number: int) -> Device:
    global _chosen
    vendor = _chosen or current()
    found = driver.device(number) if vendor is CUDA else hip("driver").device(number)
    _chosen = vendor
    return found


def chip_of(number: int | None) -> Version | str | None:
    """As `Device.chip`. With no number it is that of the first GPU, if any, and starts no driver."""
    if number is not None:
        return device(number).chip
    if current() is CUDA:
        return inventory.first_capability()
    return device(0).chip if hip("driver").is_started() else hip("inventory").first_chip()
