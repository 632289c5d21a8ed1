"""What the runtime needs from a GPU's driver."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np

from tilewright.runtime.builds.cache import Binary
from tilewright.targets import Target, Version

KEPT_SCRATCH_BYTES = 256 << 20
"""What the pool of scratch memory keeps when a stream is synchronized. Mapping memory again is slow."""


class Device(ABC):
    """One GPU. Driver calls need its context: wrap them in `with device.current()`, unless the method does that."""

    dlpack_type: ClassVar[int]
    name: str
    chip: Version | str
    """NVIDIA's compute capability, or AMD's name for the instruction set, such as `gfx942`."""
    num_sms: int
    shared_bytes: int
    is_only_gpu: bool
    target: Target | None
    """None if it runs no target."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.log_lock = threading.Lock()
        self.counters: dict[int, int] = {}
        """The address of each stream's counters: see `counters.py`."""
        self._lock = threading.RLock()
        self._functions: dict[bytes, Any] = {}
        self._reserved: dict[str, int] = {}

    def function(self, binary: Binary) -> Any:
        """Loads the kernel. It is never unloaded, since a captured graph may outlive the caller."""
        with self._lock:
            if binary.code not in self._functions:
                with self._outside_capture():
                    self._functions[binary.code] = self._load(binary)
            return self._functions[binary.code]

    def reserved(self, purpose: str, size_bytes: int) -> int:
        """The address of a buffer that is allocated on first use and never freed."""
        with self._lock:
            if purpose not in self._reserved:
                self._reserved[purpose] = self.allocate(size_bytes)
            return self._reserved[purpose]

    def wait(self, stream: int) -> None:
        with self.current():
            self.synchronize(stream)

    @property
    @abstractmethod
    def context(self) -> Any:
        """What `current` makes current. It converts to an `int`."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _outside_capture(self) -> AbstractContextManager[None]:
        """Lets this thread allocate memory and load modules during a graph capture, which is forbidden by default."""

    @abstractmethod
    def _load(self, binary: Binary) -> Any: ...

    @abstractmethod
    def runs(self, target: Target) -> bool: ...

    @abstractmethod
    def resident_blocks(self, function: Any, threads: int, shared_bytes: int, cluster: tuple[int, int, int]) -> int:
        """How many blocks can be resident on the device at once."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...

    @abstractmethod
    def order(self, earlier: int, later: int) -> None:
        """Makes future work in the stream `later` wait for all the work queued in `earlier` so far."""

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    @abstractmethod
    def allocate(self, size_bytes: int) -> int:
        """Allocates device memory without invalidating a graph capture in any stream."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def read(self, address: int, size_bytes: int) -> np.ndarray: ...

    @abstractmethod
    def write(self, address: int, host_address: int, size_bytes: int) -> None: ...

    @abstractmethod
    def copy(self, address: int, source: int, size_bytes: int, stream: int) -> None: ...

    @abstractmethod
    def memset(self, address: int, byte: int, size_bytes: int, stream: int) -> None: ...

    @abstractmethod
    def timing_event(self) -> AbstractContextManager[Any]:
        """An event, which is destroyed on leaving."""

    @abstractmethod
    def record(self, event: Any, stream: int) -> None: ...

    @abstractmethod
    def synchronize_all(self) -> None: ...

    @abstractmethod
    def seconds_between(self, start: Any, end: Any) -> float: ...
