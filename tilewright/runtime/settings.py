"""What a module is compiled for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tilewright.lang.diagnostics import did_you_mean
from tilewright.lang.errors import CompileError, Error, LaunchError
from tilewright.lang.records import record
from tilewright.lowering.pipeline import Options
from tilewright.runtime.builds.build import warn
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.devices.gpu.device import Device
from tilewright.targets import DEFAULT_TARGET, TARGETS, Target, Version, amd, compatibility, dotted, nvidia
from tilewright.targets.ascend import ASCEND

CPU = "cpu"
NOT_GPUS = (CPU, ASCEND.name)
TARGET_NAMES = (*TARGETS, *NOT_GPUS)
_Done = TypeVar("_Done")
_WARNED = threading.Lock()
"""Taken, and never released, by the thread that warns of an unknown GPU."""


@record
class Settings:
    target: str | None
    """None means the GPU that is present. With one of `NOT_GPUS`, kernels run on the host, as for the default."""
    options: Options

    @staticmethod
    def of(target: str | None, options: Options) -> Settings:
        if target is not None and target not in TARGET_NAMES:
            hint = did_you_mean(str(target), TARGET_NAMES)
            raise Error(f"unknown target `{target}`; the targets are {', '.join(TARGET_NAMES)}. {hint or ''}".strip())
        return Settings(target, options)

    def host_target(self, device: int | None = None) -> Target:
        """The GPU to compile and simulate for. No device has to support it, and this starts no driver."""
        if self.target is None:
            return _target_for(chip) if (chip := vendors.chip_of(device)) else DEFAULT_TARGET
        return DEFAULT_TARGET if self.target in NOT_GPUS else TARGETS[self.target]

    def checked_target(self) -> Target:
        """The target whose errors `tile check`, the editor and notebooks report."""
        return ASCEND if self.target == ASCEND.name else self.host_target()

    def on_host(self, work: Callable[[Target], _Done], device: int | None = None) -> _Done:
        """Runs work that needs no GPU. If a T4 or an AMD GPU cannot take the kernel, the default target stands in.

        Programs that simulate Hopper's kernels on such a machine, with no `target=`, count on that.
        """
        target = self.host_target(device)
        try:
            return work(target)
        except CompileError as error:
            if self.target is not None or target.is_ampere_or_later:
                raise
            try:
                return work(DEFAULT_TARGET)
            except CompileError:
                raise error from None

    def target_on(self, device: Device) -> Target:
        if device.target is None:
            raise LaunchError(unsupported_gpu(device))
        if self.target is None:
            return _target_for(device.chip)
        if self.target in NOT_GPUS or not device.runs(TARGETS[self.target]):
            raise LaunchError(
                f"the module was loaded for the target `{self.target}`, which {device} cannot run; "
                f"its own is `{device.target.name}`"
            )
        return TARGETS[self.target]


def unsupported_gpu(device: Device) -> str:
    """What to tell the user of a GPU that runs no target."""
    if isinstance(device, CudaDevice):
        return f"{device} is too old: the oldest target is {nvidia.CHIPS[0].name}"
    return f"{device} is not supported: AMD's targets are {', '.join(chip.name for chip in amd.CHIPS)}"


def unknown_gpu(capability: Version) -> str | None:
    """What to tell the user of a GPU that runs some target, but that this release does not know."""
    if compatibility.is_known(capability) or not (target := compatibility.best_target(capability)):
        return None
    remedy = "driver 580 or later" if capability == compatibility.OUTSIDE_ITS_FAMILY else "a newer Tilewright"
    return (
        f"compute capability {dotted(capability)} is unknown, so kernels are compiled for {target.name}, "
        f"the nearest target that it runs; {remedy} may make better use of this GPU"
    )


def _target_for(chip: Version | str) -> Target:
    """A GPU that runs no target gets the default, for checking and simulating."""
    if isinstance(chip, str):
        return replace(TARGETS[chip], chosen_for=chip) if chip in TARGETS else DEFAULT_TARGET
    if (text := unknown_gpu(chip)) and _WARNED.acquire(blocking=False):
        warn(text)
    return replace(compatibility.best_target(chip) or DEFAULT_TARGET, chosen_for=chip)
