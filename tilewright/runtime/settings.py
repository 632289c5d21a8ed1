"""What a module is compiled for."""

from __future__ import annotations

from tilewright.lang.diagnostics import did_you_mean
from tilewright.lang.errors import Error, LaunchError
from tilewright.lang.records import record
from tilewright.lowering.pipeline import Options
from tilewright.runtime.devices.cuda import driver, inventory
from tilewright.targets import DEFAULT_TARGET, TARGETS, Target

CPU = "cpu"
TARGET_NAMES = (*TARGETS, CPU)


@record
class Settings:
    target: str | None
    """None means the GPU that is present. `CPU` runs kernels on the host, and checks them as for the default target."""
    options: Options

    @staticmethod
    def of(target: str | None, options: Options) -> Settings:
        if target is not None and target not in TARGET_NAMES:
            hint = did_you_mean(str(target), TARGET_NAMES)
            raise Error(f"unknown target `{target}`; the targets are {', '.join(TARGET_NAMES)}. {hint or ''}".strip())
        return Settings(target, options)

    def host_target(self, device: int | None = None) -> Target:
        """The target for checking, building and simulating. No device has to support it, and this never starts CUDA."""
        if self.target is None:
            capability = inventory.first_capability() if device is None else driver.device(device).capability
            return (capability and driver.best_target(capability)) or DEFAULT_TARGET
        return DEFAULT_TARGET if self.target == CPU else TARGETS[self.target]

    def target_on(self, device: driver.Device) -> Target:
        if device.target is None:
            raise LaunchError(f"{device} is too old: the oldest target is {next(iter(TARGETS))}")
        if self.target is None:
            return device.target
        if self.target == CPU or not device.runs(TARGETS[self.target]):
            raise LaunchError(
                f"the module was loaded for the target `{self.target}`, which {device} cannot run; "
                f"its own is `{device.target.name}`"
            )
        return TARGETS[self.target]
