"""The first release's tutorials and demo import this by this path. It is in `devices/cuda`."""

from tilewright.runtime.devices.cuda.device_arrays import DeviceArray as DeviceArray
