"""The first release's tutorials and demo import these by this path. They are in `devices/cuda`."""

from tilewright.runtime.devices.cuda.driver import device, has_gpu

__all__ = ["device", "has_gpu"]
