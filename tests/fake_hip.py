"""A stand-in for HIP's library, so that the launcher is tested with no GPU.

Its functions are C function pointers, so every argument goes through ctypes. Code objects are real, and each launch is
checked against their metadata. Device memory is host memory, the simulator computes, and work is done at once. A broken
rule is an error status, whose string says which.
"""

import ctypes
import threading
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import numpy as np
from fake_cuda import FakeDriver, Launch

from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.amd.assembler import metadata
from tilewright.runtime.aot.bundles.entries import BundleEntry
from tilewright.runtime.builds import coexistence
from tilewright.runtime.builds.build import AmdBuild
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.hip import api, driver, inventory, launch
from tilewright.semantic.analysis.specialization import is_compact
from tilewright.simulator import NUM_SMS
from tilewright.targets import TARGETS

_BUILDS = defaultdict(dict)
"""By code object and parameters. A bundle's entry has no program, so it runs that of the build it was made from."""


def _form(program):
    return tuple((x.name, x.value.dtype) for x in program.parameters)


def install(monkeypatch, chip="gfx942", **features):
    fake, assembled, parameters = FakeHip(chip, **features), AmdBuild.assembled, launch.HipParameters

    def recorded(build, warns):
        binary = assembled(build, warns)
        if not isinstance(build.instance, BundleEntry):
            _BUILDS[binary.code][_form(build.instance.program)] = build
        return binary

    def block(interface, plan, *rest):
        fake.plans[(made := parameters(interface, plan, *rest)).pointers] = plan
        return made

    coexistence.compiles_apart()  # The stand-in must not decide that for the rest of the process.
    monkeypatch.setattr(AmdBuild, "assembled", recorded)
    monkeypatch.setattr(launch, "HipParameters", block)
    monkeypatch.setattr(vendors, "_chosen", None)
    monkeypatch.setattr(vendors.inventory, "first_capability", lambda: None)
    monkeypatch.setattr(inventory, "_listed", lambda: (("gpu-0", chip),))
    monkeypatch.setattr(inventory, "library_path", lambda: "libamdhip64.so")
    monkeypatch.setattr(coexistence, "check_before_hip", lambda path: None)
    monkeypatch.setattr(driver, "_open", lambda path: fake.library)
    for name in ("library", "device_count", "device"):
        monkeypatch.setattr(driver, name, cache(getattr(driver, name).__wrapped__))
    return fake


class FakeHip:
    def __init__(self, chip, devices=2, version=60342134):
        self.chip, self.devices, self.version = chip, devices, version
        self.calls, self.launches, self.plans, self.memory, self.modules = [], [], {}, {}, []
        self.streams, self.captured, self.owns_all, self.last_error = {}, set(), False, 0
        """`streams` has the device of each that a test has made."""
        self.queued, self.events, self.in_stream_order = defaultdict(set), [], {}
        self.on_launch, self._thread = lambda launch: FakeDriver.simulate(None, launch), threading.local()
        self._reason = ctypes.create_string_buffer(4096)
        self.library = SimpleNamespace(**{name: self._function(name) for name in api.FUNCTIONS})

    def _function(self, name):
        def call(*arguments):
            self.calls.append(name)
            try:
                return getattr(self, name)(*(0 if x is None else x for x in arguments)) or 0
            except Exception as error:
                self._reason.value, self.last_error = f"{type(error).__name__}: {error}".encode()[:4000], 1
                return 1

        result = ctypes.c_int if api.result_type(name) is ctypes.c_int else ctypes.c_void_p
        return ctypes.CFUNCTYPE(result, *api.FUNCTIONS[name])(call)

    @property
    def device(self):
        return getattr(self._thread, "device", 0)

    def _stream(self, stream):
        """The null stream is that of the current device."""
        assert not stream or self.streams[stream] == self.device, "the stream is another device's"
        return self.queued[self.device, stream]

    def _unsafe_in_capture(self):
        assert not self.captured or getattr(self._thread, "mode", 0) == 2, "this would invalidate the capture"

    def _owned(self, address, size):
        inside = (at <= address and address + size <= at + len(data) for at, data in list(self.memory.items()))
        assert self.owns_all or any(inside), "that is not device memory"
        return address

    def hipRuntimeGetVersion(self, out):
        out[0] = self.version

    def hipInit(self, flags):
        return 0 if self.devices else 100

    def hipGetLastError(self):
        self.last_error = 0

    def hipGetErrorString(self, status):
        return ctypes.addressof(self._reason)

    def hipGetErrorName(self, status):
        self._name = ctypes.create_string_buffer(b"hipErrorInvalidValue")
        return ctypes.addressof(self._name)

    def hipGetDeviceCount(self, out):
        out[0] = self.devices

    def hipGetDevicePropertiesR0600(self, out, number):
        found = out[0]
        found.name, found.gcnArchName = b"Fake GPU", f"{self.chip}:sramecc+:xnack-".encode()
        found.sharedMemPerBlock = TARGETS.get(self.chip, TARGETS["gfx942"]).shared_bytes
        found.multiProcessorCount, found.cooperativeLaunch = NUM_SMS, 1

    def hipGetDevice(self, out):
        out[0] = self.device

    def hipSetDevice(self, number):
        assert 0 <= number < self.devices
        self._thread.device = number

    def hipDeviceSynchronize(self):
        assert not self.captured

    def hipStreamSynchronize(self, stream):
        assert stream not in self.captured
        self._stream(stream)

    def hipStreamIsCapturing(self, stream, out):
        out[0] = stream in self.captured

    def hipThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._thread.mode = getattr(self._thread, "mode", 0), mode[0]

    def hipEventCreateWithFlags(self, out, flags):
        self.events.append(SimpleNamespace(is_timed=not flags & 2))
        out[0] = len(self.events)

    def hipEventRecord(self, event, stream):
        self.events[event - 1].work = set(self._stream(stream))

    def hipStreamWaitEvent(self, stream, event, flags):
        self._stream(stream).update(self.events[event - 1].work)

    def hipEventElapsedTime(self, out, start, end):
        assert self.events[start - 1].is_timed and self.events[end - 1].is_timed
        out[0] = 0.002

    def hipEventDestroy(self, event):
        self.events[event - 1] = None

    def hipMalloc(self, out, size, is_safe=False):
        is_safe or self._unsafe_in_capture()
        data = np.full(size + 256, 0xCD, np.uint8) if size < 1 << 24 else np.empty(size + 256, np.uint8)
        data = data[-data.ctypes.data % 256 :][:size]
        out[0], self.memory[data.ctypes.data] = data.ctypes.data, data

    def hipFree(self, address):
        self._unsafe_in_capture()
        del self.memory[address]

    def hipMemPoolCreate(self, out, properties):
        self._unsafe_in_capture()
        assert (properties[0].allocType, properties[0].location.type) == (1, 1)
        out[0] = 1 + properties[0].location.id

    def hipMemPoolSetAttribute(self, pool, attribute, value):
        assert ctypes.c_uint64.from_address(value).value

    def hipMallocFromPoolAsync(self, out, size, pool, stream):
        assert pool == 1 + self.device
        self.hipMalloc(out, size, is_safe=True)
        self.in_stream_order[out[0]] = stream

    def hipFreeAsync(self, address, stream):
        assert self.in_stream_order.pop(address) == stream
        del self.memory[address]

    def hipMemcpyHtoD(self, device, host, size):
        ctypes.memmove(self._owned(device, size), host, size)

    def hipMemcpyDtoH(self, host, device, size):
        assert not self.captured
        ctypes.memmove(host, self._owned(device, size), size)

    def hipMemcpyDtoDAsync(self, destination, source, size, stream):
        assert abs(destination - source) >= size and self._stream(stream) is not None
        ctypes.memmove(self._owned(destination, size), self._owned(source, size), size)

    def hipMemsetD8Async(self, address, value, count, stream, kind=ctypes.c_uint8):
        self._stream(stream).add("memset")
        assert self._owned(address, count * ctypes.sizeof(kind)) % ctypes.sizeof(kind) == 0
        if count < 1 << 24:
            np.frombuffer((kind * count).from_address(address), kind)[:] = value

    def hipMemsetD16Async(self, *arguments):
        self.hipMemsetD8Async(*arguments, ctypes.c_uint16)

    def hipMemsetD32Async(self, *arguments):
        self.hipMemsetD8Async(*arguments, ctypes.c_int32)

    def hipModuleLoadData(self, out, image):
        """As HIP does, it takes the image's size from its ELF header."""
        self._unsafe_in_capture()
        header = np.frombuffer(ctypes.string_at(image, 64), np.uint16)
        code = ctypes.string_at(image, int(header.view(np.uint64)[5]) + int(header[29]) * int(header[30]))
        assert f"amdgcn-amd-amdhsa--{self.chip}".encode() in code, "no binary for this GPU"
        self.modules.append(SimpleNamespace(builds=_BUILDS[code], notes=metadata(code), device=self.device))
        out[0] = len(self.modules)

    def hipModuleGetFunction(self, out, module, name):
        assert name.decode() == self.modules[module - 1].notes[".name"]
        out[0] = module

    def hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, dynamic_bytes):
        assert not dynamic_bytes
        out[0] = 2

    def hipModuleLaunchCooperativeKernel(self, *arguments):
        assert np.prod(arguments[1:4]) <= 2 * NUM_SMS and arguments[8] not in self.captured
        self.hipModuleLaunchKernel(*arguments, 0, cooperative=True)

    def hipModuleLaunchKernel(self, function, x, y, z, threads, ty, tz, shared, stream, at, extra, cooperative=False):
        module, plan = self.modules[function - 1], self.plans[at]
        build = module.builds[_form(plan.program)]
        notes, interface = module.notes, build.lowered.interface
        assert module.device == self.device, "the module is another device's"
        assert 0 < x * threads < 1 << 32 and 0 < y < 1 << 16 and 0 < z < 1 << 16 and not extra
        assert (threads, ty, tz, shared) == (notes[".max_flat_workgroup_size"], 1, 1, 0)
        assert notes[".group_segment_fixed_size"] <= TARGETS[self.chip].shared_bytes
        passed = [(a[".offset"], a[".size"]) for a in notes[".args"] if not a[".value_kind"].startswith("hidden")]
        assert passed == [(8 * number, 8) for number in range(len(interface.slots))]
        words = [ctypes.string_at(place, 8) for place in (ctypes.c_uint64 * len(passed)).from_address(at)]
        slots = {
            slot: word if slot.kind is SlotKind.SCALAR else int.from_bytes(word, "little", signed=True)
            for slot, word in zip(interface.slots, words)
        }
        grid = plan.launched_grid(interface)
        assert x * y * z >= np.prod(grid) if build.specialization.folded else (x, y, z) == grid
        made = Launch(build, plan, grid, stream, cooperative, slots, frozenset(self._stream(stream)))
        for name, memory in plan.tensors.items():
            fits = memory.is_empty or is_compact(memory.shape, memory.strides, memory.dtype.bytes)
            assert fits or not build.specialization[name].compact, f"32-bit offsets do not reach `{name}`"
        self._stream(stream).add(len(self.launches))
        self.launches.append(made)
        self.on_launch(made)
