"""Synchronizes a launch with the streams of all its tensors, when their libraries use different streams.

The launch goes into the first tensor's stream. That stream waits for the others before the kernel, and they wait for it
afterwards. So each library sees the kernel as ordered in its own stream, and may reuse memory as usual.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from tilewright.lang.errors import LaunchError
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.frameworks.arrays import DeviceLibrary, Library
from tilewright.runtime.frameworks.dlpack import LEGACY_STREAM


class MixedStreams:
    def __init__(self, device: Device, libraries: Mapping[str, DeviceLibrary], filled: Collection[str]) -> None:
        """`libraries` are in the signature's order. Each of the `filled` tensors is filled in its own stream."""
        self._device, self._filled = device, filled
        (self._first, self._own), *self._others = [(name, x.stream_getter()) for name, x in libraries.items()]

    def pairs(self) -> set[tuple[int, int]]:
        """Pairs of the launch's stream and another stream that must be synchronized with it."""
        device, found = self._device, set[tuple[int, int]]()
        own = self._own(device.number)
        for name, stream_of in self._others:
            if (other := stream_of(device.number)) == own:
                continue
            ours, theirs = is_captured(device, own), is_captured(device, other)
            if ours == theirs:
                found.add((own, other))
            elif theirs or name in self._filled:
                inside, outside = (name, self._first) if theirs else (self._first, name)
                raise LaunchError(
                    f"the stream of `{inside}` is being captured in a CUDA graph and that of `{outside}` is not, so "
                    f"the graph would miss part of this call; pass `{outside}` as the same kind of array as `{inside}`"
                )
            # Otherwise the kernel runs only when the graph is replayed, and whoever replays it orders that.
        return found

    def before(self, pairs: Iterable[tuple[int, int]]) -> None:
        for own, other in pairs:
            self._device.order(other, own)

    def after(self, pairs: Iterable[tuple[int, int]]) -> None:
        for own, other in pairs:
            self._device.order(own, other)


def current_streams(device: Device, libraries: Iterable[Library]) -> set[int]:
    return {x.stream_getter()(device.number) for x in libraries if isinstance(x, DeviceLibrary)}


def is_captured(device: Device, stream: int) -> bool:
    """The default stream is never captured. Querying it fails while a stream that blocks on it is being captured."""
    if stream in (0, LEGACY_STREAM):
        return False
    with device.current():
        return device.is_capturing(stream)
