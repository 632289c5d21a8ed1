"""The first release's tutorials and demo import this by this path. It is in `devices/gpu`."""

from tilewright.runtime.devices.gpu.device_arrays import DeviceArray as DeviceArray
