"""A stand-in for the CUDA driver, so that the launcher is tested with no GPU.

It has the real bindings' types and signatures, and enforces the rules of the Driver API manual that the launcher
relies on. Device memory is host memory. A launch decodes the parameter block, and runs the simulator on what it finds.
Work is done at once, but each stream keeps the set of all work that its next would have had to wait for.
"""

import ctypes
import inspect
import struct
import sys
import threading
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

from tilewright.lowering.abi import Slot, SlotKind
from tilewright.runtime import settings
from tilewright.runtime.builds import build as builds
from tilewright.runtime.builds.cache import Binary
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.cuda import driver, inventory
from tilewright.runtime.devices.cuda import launch as cuda_launch
from tilewright.runtime.devices.cuda.parameter_block import ParameterBlock
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.frameworks import libraries, pytorch
from tilewright.simulator import NUM_SMS, simulate

OK = real.CUresult.CUDA_SUCCESS
MAP = struct.Struct("<QBBB5x5Q4Q5I20x")
"""Address, dtype, rank, swizzle, extents, strides, box."""


@dataclass
class Launch:
    build: builds.Build
    plan: Plan
    grid: tuple
    stream: int
    cooperative: bool
    slots: dict
    after: frozenset
    """The work that is sure to be done before it starts. Its own name there is its index in `launches`."""
    overlaps: bool = False
    """Whether it may start before the previous kernel has ended. It then waits for that itself."""

    def of(self, kind):
        return {slot.name or slot.index: value for slot, value in self.slots.items() if slot.kind is kind}


def install(monkeypatch, **features):
    """Builds get a made-up cubin, so that these tests do not wait for MLIR."""
    fake = FakeDriver(**features)
    devices = {}

    def compiled(build):
        cubin = b"cubin %d" % len(fake.builds)
        fake.builds[cubin] = fake.builds[b"ptx " + cubin + b"\0"] = build
        return Binary(build.lowered.interface, "ptx " + cubin.decode(), cubin, 32, ())

    def block(interface, plan, *rest):
        made = ParameterBlock(interface, plan, *rest)
        fake.plans[made.pointers] = plan
        return made

    def bindings():
        fake.started = True
        return fake

    def device(number):
        return devices.get(number) or devices.setdefault(number, driver.CudaDevice(bindings(), number))

    monkeypatch.setattr(vendors, "_chosen", vendors.CUDA)
    monkeypatch.setattr(cuda_launch, "ParameterBlock", block)
    monkeypatch.setattr(builds.Build, "_read_or_compile", compiled)
    monkeypatch.setattr(driver, "library", lambda: FakeLibrary(fake))
    monkeypatch.setattr(driver, "bindings", bindings)
    monkeypatch.setattr(driver, "device", device)
    monkeypatch.setattr(settings, "_WARNED", threading.Lock())
    monkeypatch.setattr(inventory, "_listed", lambda: (("GPU-fake", fake.capability),))
    return fake


def install_torch(monkeypatch, fake, torch):
    """PyTorch's tensors on the CPU pass for ones on the first GPU, whose current stream is `fake.torch_stream`."""

    class OnGpu(pytorch.PyTorch):
        def memory(self, name, array):
            return super().memory(name, array)._replace(device=0)

        def allocator(self, dtype, shape, device):
            return super().allocator(dtype, shape, None)

        def stream_getter(self):
            return lambda device: fake.torch_stream

        def fill(self, array, value):
            fake.enqueue(fake.torch_stream, "torch's fill")
            super().fill(array, value)

    library, fake.torch_stream, fake.owns_all = OnGpu(torch), 0, True
    monkeypatch.setattr(libraries, "_pytorch", lambda torch: library)
    monkeypatch.setitem(libraries.FINGERPRINTS, torch.Tensor, library.fingerprint)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: True), raising=False)


def install_jax(monkeypatch, fake, stream=0):
    """XLA runs on the CPU, and its handler is told that it is on the first GPU."""
    from tilewright.runtime.frameworks import jax_calls

    execute, fake.owns_all = jax_calls.CustomCall._execute, True
    monkeypatch.setattr(jax_calls, "device_for", lambda values, is_required: 0)
    monkeypatch.setattr(jax_calls.CustomCall, "_execute", lambda call, _, __, *rest: execute(call, 0, stream, *rest))


class FakeLibrary:
    """The calls that go through ctypes. The real bindings say where a config keeps its fields."""

    def __init__(self, fake):
        self.fake = fake

    def cuCtxGetCurrent(self, out):
        if not self.fake.started:
            return int(real.CUresult.CUDA_ERROR_NOT_INITIALIZED)
        status, context = self.fake.cuCtxGetCurrent()
        ctypes.cast(out, ctypes.POINTER(ctypes.c_uint64))[0] = int(context)
        return int(status)

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        config, function, pointers = map(_address, (config, function, pointers))
        c = real.CUlaunchConfig(_ptr=config)
        assert c.numAttrs <= 1 and extra is None and config % 8 == 0
        if c.numAttrs:
            attribute = real.CUlaunchAttribute(_ptr=_Config.from_address(config).attrs)
            assert attribute.id == real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            assert attribute.value.programmaticStreamSerializationAllowed == 1 and attribute.getPtr() % 8 == 0
        vars(self.fake._thread)["overlaps"] = bool(c.numAttrs)
        sizes = c.gridDimX, c.gridDimY, c.gridDimZ, c.blockDimX, c.blockDimY, c.blockDimZ, c.sharedMemBytes
        return int(self.fake.cuLaunchKernel(function, *sizes, c.hStream, pointers, 0)[0])

    def cuLaunchCooperativeKernel(self, function, *arguments):
        function, stream, pointers = map(_address, (function, *arguments[-2:]))
        return int(self.fake.cuLaunchCooperativeKernel(function, *arguments[:-2], stream, pointers)[0])


class _Config(ctypes.Structure):
    """The start of `CUlaunchConfig`. The bindings read `attrs` only from a config that they made."""

    _fields_ = [("sizes", ctypes.c_uint * 7), ("stream", ctypes.c_void_p), ("attrs", ctypes.c_void_p)]


def _address(pointer):
    assert not isinstance(pointer, int), "ctypes would cut it to 32 bits"
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


class FakeDriver:
    def __init__(self, capability=(9, 0), shared_bytes=227 << 10, rejects_cubins=False, devices=2, started=True):
        self.devices, self.capability, self.started = devices, capability, started
        self.version, self.in_stream_order = 13000, {}
        """`in_stream_order` has the stream of each allocation from a pool that is not yet freed."""
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": capability[0],
            "COMPUTE_CAPABILITY_MINOR": capability[1],
            "MULTIPROCESSOR_COUNT": NUM_SMS,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_bytes,
            "CLOCK_RATE": 1_000_000,
            "MEMORY_CLOCK_RATE": 1_000_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 4000,
        }
        self.rejects_cubins, self.capturing = rejects_cubins, False
        """`capturing` is of every stream."""
        self.captured, self.freed, self.owns_all = set(), [], False
        """`captured` has the streams that are being captured, while others are not."""
        self._queued, self._recorded, self.done = defaultdict(set), {}, set()
        """`done` is the work that the host has waited for."""
        self.builds, self.plans, self.memory, self.functions = {}, {}, {}, []
        self.calls, self.launches, self.copies = [], [], []
        """For each copy on the device, `copies` has the work that is sure to come before it."""
        self.on_launch = self.simulate
        self.milliseconds_of, self.events, self.clock = None, [], 0.0
        """If a test says what each launch takes, events measure that."""
        self._thread = threading.local()

    def __getattr__(self, name):
        found = getattr(real, name)
        if isinstance(found, type):
            return found
        model, signature = object.__getattribute__(self, f"_{name}"), inspect.signature(found)

        def call(*arguments):
            signature.bind(*arguments)
            self.calls.append(name)
            result = model(*arguments)
            return result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)

        return call

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def enqueue(self, stream, work):
        self._queued[int(stream) or 1].add(work)

    def ahead_of(self, stream):
        """The work that is sure to be done before what the stream is given next."""
        return frozenset(self._queued[int(stream) or 1] | self.done)

    def _in_context(self, unsafe_in_capture=False):
        assert self.contexts, "no context is current"
        relaxed = getattr(self._thread, "mode", 0) == real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        if unsafe_in_capture and not relaxed:
            self._outside_capture()

    def _outside_capture(self):
        assert not (self.capturing or self.captured), "this would invalidate the capture"

    def _owned(self, address, size):
        self._in_context()
        inside = (start <= address and address + size <= start + len(data) for start, data in self.memory.items())
        assert self.owns_all or any(inside)
        return address

    def _cuDeviceGet(self, number):
        return real.CUdevice(number)

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return self.devices

    def _cuDeviceGetName(self, length, device):
        return b"Fake GPU\0".ljust(length)

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuGetErrorString(self, status):
        return b"something went wrong"

    def _cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(100 + int(device))

    def _cuCtxGetCurrent(self):
        return real.CUcontext(self.contexts[-1] if self.contexts else 0)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))

    def _cuCtxPopCurrent(self):
        return real.CUcontext(self.contexts.pop())

    def _cuCtxSynchronize(self):
        self._in_context()
        self._outside_capture()
        self.done.update(*self._queued.values())

    def _cuStreamSynchronize(self, stream):
        self._outside_capture()
        self.done |= self.ahead_of(stream)

    def _cuStreamWaitEvent(self, stream, event, flags):
        self._in_context()
        source, work = self._recorded[int(event)]
        assert (source in self.captured) == (stream in self.captured), "this would cross the edge of the capture"
        self._queued[stream or 1] |= work

    def _cuStreamIsCapturing(self, stream):
        return real.CUstreamCaptureStatus(int(self.capturing or stream in self.captured))

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        assert isinstance(mode, real.CUstreamCaptureMode)
        before, self._thread.mode = getattr(self._thread, "mode", real.CUstreamCaptureMode(0)), mode
        return before

    def _cuMemAlloc(self, size):
        self._in_context(unsafe_in_capture=True)
        return self._new_memory(size)

    def _new_memory(self, size):
        assert size > 0
        data = np.full(size + 256, 0xCD, np.uint8) if size < 1 << 24 else np.empty(size + 256, np.uint8)
        data = data[-data.ctypes.data % 256 :][:size]
        self.memory[data.ctypes.data] = data
        return real.CUdeviceptr(data.ctypes.data)

    def _cuMemFree(self, address):
        self._in_context(unsafe_in_capture=True)
        self.freed.append(self._owned(address, 1))

    def _cuMemcpyHtoD(self, device, host, size):
        ctypes.memmove(self._owned(device, size), host, size)

    def _cuMemcpyDtoH(self, host, device, size):
        self._outside_capture()
        ctypes.memmove(host, self._owned(device, size), size)

    def _cuMemcpyDtoHAsync(self, host, device, size, stream):
        self._cuMemcpyDtoH(host, device, size)

    def _cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self.copies.append(self.ahead_of(stream))
        ctypes.memmove(self._owned(destination, size), self._owned(source, size), size)

    def _cuMemsetD8Async(self, address, byte, size, stream):
        self.enqueue(stream, "memset")
        ctypes.memset(self._owned(address, size), byte, size if size < 1 << 24 else 0)

    def _cuMemsetD16Async(self, address, value, count, stream):
        self._fill(address, np.uint16(value), 2, count, stream)

    def _cuMemsetD32Async(self, address, value, count, stream):
        self._fill(address, np.uint32(value), 4, count, stream)

    def _cuMemsetD2D32Async(self, address, pitch, value, width, height, stream):
        assert width == 1
        self._fill(address, np.uint32(value), pitch, height, stream)

    def _fill(self, address, value, step, count, stream):
        self.enqueue(stream, "memset")
        assert self._owned(address, (count - 1) * step + value.itemsize) % value.itemsize == 0
        view_at(address, value.dtype, (count,), (step // value.itemsize,))[:] = value

    def _cuMemPoolCreate(self, properties):
        self._in_context(unsafe_in_capture=True)
        assert properties.allocType == real.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert properties.location.type == real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        assert properties.location.id == self.contexts[-1] - 100
        return real.CUmemoryPool(1)

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        assert isinstance(pool, real.CUmemoryPool) and isinstance(value, real.cuuint64_t)

    def _cuMemAllocFromPoolAsync(self, size, pool, stream):
        self._in_context()
        self.in_stream_order[int(address := self._new_memory(size))] = stream
        return address

    def _cuMemFreeAsync(self, address, stream):
        self._in_context()
        assert self.in_stream_order.pop(address) == stream

    def _cuEventCreate(self, flags):
        self.events.append(None)
        return real.CUevent(len(self.events))

    def _cuEventRecord(self, event, stream):
        self._in_context()
        self.events[int(event) - 1] = self.clock
        self._recorded[int(event)] = stream, self.ahead_of(stream)

    def _cuEventElapsedTime(self, start, end):
        return self.events[int(end) - 1] - self.events[int(start) - 1] if self.milliseconds_of else 0.002

    def _cuEventDestroy(self, event):
        assert isinstance(event, real.CUevent)

    def _cuModuleLoadData(self, image):
        self._in_context(unsafe_in_capture=True)
        if self.rejects_cubins and image.startswith(b"cubin"):
            return real.CUresult.CUDA_ERROR_INVALID_IMAGE, None
        self.functions.append(SimpleNamespace(build=self.builds[image], context=self.contexts[-1], shared=48 << 10))
        return real.CUmodule(len(self.functions))

    def _cuModuleGetFunction(self, module, name):
        assert name == self.functions[int(module) - 1].build.lowered.interface.symbol.encode()
        return real.CUfunction(int(module))

    def _cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.functions[int(function) - 1].shared = value

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return 2

    def _cuOccupancyMaxActiveClusters(self, function, config):
        return 2 * NUM_SMS // (config.gridDimX * config.gridDimY * config.gridDimZ)

    def _cuTensorMapEncodeTiled(
        self, dtype, rank, address, extents, strides, box, steps, interleave, swizzle, l2, fill
    ):
        self._in_context()
        assert isinstance(dtype, real.CUtensorMapDataType) and isinstance(swizzle, real.CUtensorMapSwizzle)
        assert all(type(x) is real.cuuint64_t for x in extents + strides) and strides
        assert all(type(x) is real.cuuint32_t for x in box + steps)
        extents, strides, box = (list(map(int, items)) for items in (extents, strides[: rank - 1], box))
        assert 1 <= rank <= 5 and len(extents) == len(box) == len(steps) == len(strides) + 1 == rank
        assert address and address % 16 == 0 and all(0 < extent <= 1 << 32 for extent in extents)
        assert all(0 < stride < 1 << 40 and stride % 16 == 0 for stride in strides)
        assert all(0 < side <= 256 for side in box)
        made, pad = real.CUtensorMap(), [0] * (5 - rank)
        data = MAP.pack(address, int(dtype), rank, int(swizzle), *extents, *pad, *strides, *pad, *box, *pad)
        ctypes.memmove(made.getPtr(), data, 128)
        return made

    def _cuLaunchCooperativeKernel(self, *arguments):
        return self._cuLaunchKernel(*arguments, 0, cooperative=True)

    def _cuLaunchKernel(self, function, x, y, z, threads, ty, tz, shared, stream, pointers, extra, cooperative=False):
        assert all(type(number) is int for number in (x, y, z, threads, shared, pointers, extra))
        assert 0 < x < 1 << 31 and 0 < y < 1 << 16 and 0 < z < 1 << 16
        loaded = self.functions[int(function) - 1]
        interface = loaded.build.lowered.interface
        if self.devices == 1 and not self.contexts:
            return (real.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        assert self.contexts[-1] == loaded.context
        assert (threads, ty, tz, shared) == (
            interface.threads,
            1,
            1,
            interface.shared_bytes,
        ) and shared <= loaded.shared
        places = (ctypes.c_uint64 * len(interface.slots)).from_address(pointers)
        slots = {slot: _decode(slot.kind, place) for slot, place in zip(interface.slots, places)}
        plan, after = self.plans[pointers], self.ahead_of(stream)
        self.enqueue(stream, len(self.launches))
        self.launches.append(launch := Launch(loaded.build, plan, (x, y, z), int(stream), cooperative, slots, after))
        launch.overlaps = vars(self._thread).pop("overlaps", False)
        assert interface.overlaps or not launch.overlaps, "its code does not wait for the previous kernel"
        self.clock += self.milliseconds_of(launch) if self.milliseconds_of else 0
        return self.on_launch(launch)

    def simulate(self, launch):
        """What the kernel never uses has no slot, and is taken from the plan."""
        plan, program = launch.plan, launch.build.lowered.program
        dimensions, addresses = plan.dimensions | launch.of(SlotKind.DIMENSION), launch.of(SlotKind.POINTER)
        arguments = dict(plan.scalars)
        for name, data in launch.of(SlotKind.SCALAR).items():
            arguments[name] = np.frombuffer(data, arguments[name].dtype)[0]
        for name, (dtype, shape, *_) in plan.tensors.items():
            strides = [launch.slots.get(Slot(SlotKind.STRIDE, name, axis), 1) for axis in range(len(shape))]
            found = view_at(addresses[name], dtype.numpy, shape, strides) if name in addresses else None
            arguments[name] = np.zeros(shape, dtype.numpy) if found is None else found
        simulate(program, arguments, dimensions, launch.grid, checks=False)


def _decode(kind, place):
    if kind is SlotKind.TENSOR_MAP:
        assert place % 64 == 0
        address, dtype, rank, swizzle, *rest = MAP.unpack(ctypes.string_at(place, 128))
        return SimpleNamespace(
            address=address, extents=rest[:rank], strides=rest[5 : 4 + rank], box=rest[9 : 9 + rank], swizzle=swizzle
        )
    data = ctypes.string_at(place, 8)
    return data if kind is SlotKind.SCALAR else int.from_bytes(data, "little", signed=True)


def view_at(address, dtype, shape, strides):
    size = dtype.itemsize
    fields = {"data": (address, False), "shape": shape, "strides": tuple(size * stride for stride in strides)}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "typestr": f"<u{size}", **fields})).view(dtype)


def install_cupy(monkeypatch, stream, is_hip=False):
    """As much of CuPy as the runtime uses. `cupy.asarray` copies, and an array's `inner` is a `DeviceArray`."""

    class ndarray:
        def __init__(self, shape, dtype):
            host = np.zeros(shape, dtype)
            self.inner, self.shape, self.dtype, self.strides = (
                DeviceArray.of(host),
                host.shape,
                host.dtype,
                host.strides,
            )
            self.size, self.data = host.size, SimpleNamespace(ptr=self.inner.memory.address, device_id=0)

    def asarray(values):
        (array := ndarray(values.shape, values.dtype)).inner.assign(values)
        return array

    cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda device: SimpleNamespace(ptr=stream))
    cuda.runtime = SimpleNamespace(is_hip=is_hip)
    vars(cupy := ModuleType("cupy")).update(ndarray=ndarray, asarray=asarray, cuda=cuda)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(libraries, "_cupy", cache(libraries.CuPy))
    return cupy
