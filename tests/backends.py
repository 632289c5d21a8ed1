"""The ways to run a case. Each is a `run` for `Case.check`.

They take NumPy arrays, write to the `&mut` ones in place, and return the results and then the other tensors by name.
Strides, alignment and overlaps reach the kernel as they are.
"""

import copy
from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np
from cases import assert_close
from emulator import GlobalMemory, Launch, decode
from emulator.amd import decode as decode_amd
from emulator.tma import TensorMap
from numpy.lib.array_utils import byte_bounds

import tilewright as tw
from tilewright.lowering.abi import LOG_BYTES, SlotKind
from tilewright.lowering.backends.amd import toolchain as amd
from tilewright.lowering.backends.cpu.plan import find_obstacle
from tilewright.lowering.backends.nvidia.toolchain import Compilation
from tilewright.lowering.probes.placement import instrument, marking_sectors
from tilewright.lowering.probes.plan import BUFFER, Tactics, marks_parameter
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.cpu import processor
from tilewright.runtime.devices.gpu import device_log
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.profiling.samples import Selection
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import DTYPES
from tilewright.simulator import NUM_SMS
from tilewright.targets import TARGETS

_LOG, _SAMPLES = "the log", "the samples"


@lru_cache(16)
def kernel_of(source, name, target, debug=False):
    module = tw.compile(source, target=target, debug=debug)
    return module[name] if name else list(module)[-1]


def plan_of(case, arguments, target="sm_90a", debug=False):
    kernel = kernel_of(case.source, case.kernel, target, debug)
    return kernel.plan(kernel.header.classify((), arguments | case.statics), TARGETS[target], NUM_SMS)


def build_of(plan):
    return plan.build()


def simulated(case, arguments, target=None):
    kernel = kernel_of(case.source, case.kernel, target or case.target)
    return _by_name(kernel, kernel.simulate(**arguments, **case.statics), arguments)


def as_written(case, arguments, target=None):
    kernel = kernel_of(case.source, case.kernel, target or case.target)
    return _by_name(kernel, kernel.simulate_as_written(**arguments, **case.statics), arguments)


def simulated_both_ways(case, arguments, target=None):
    """Also checks that the rewrites change no tensor by more than the case's tolerance."""
    rewritten = simulated(case, arguments, target)
    for name, written in as_written(case, case.arguments(), target).items():
        what = f"{case.name}: {name}, rewritten against as written"
        assert_close(np.asarray(rewritten[name]), np.asarray(written), case.rtol, case.atol, what)
    return rewritten


def native(case, arguments):
    """Results are poisoned first, so that one left unwritten cannot pass by luck."""
    kernel = kernel_of(case.source, case.kernel, "sm_90a")
    plan = kernel.plan(kernel.header.classify((), arguments | case.statics), TARGETS["sm_90a"], processor.cores())
    assert find_obstacle(plan.program) is None, "it would run in the simulator"
    results = {name: _poisoned(plan.tensors[name]) for name in plan.allocated if name in plan.results}
    return _by_name(kernel, kernel(**arguments, **results, **case.statics), arguments)


def _by_name(kernel, found, arguments):
    names = kernel.header.results
    results = dict(zip(names, found if len(names) > 1 else [found]))
    return results | {name: x for name, x in arguments.items() if name in kernel.header.tensors and x is not None}


def emulated(case, arguments, target="sm_90a", debug=False):
    plan = plan_of(case, arguments, target, debug)
    arrays = _tensors(plan, arguments)
    if not plan.is_empty:
        emulate(plan, build_of(plan).lowered, arrays)
    return arrays


def instrumented(case, arguments, target="sm_90a", samples=1024, found=None, tactics=None):
    """Emulates the build that `profile` runs. Its probes and what they recorded are appended to `found`."""
    plan = plan_of(case, arguments, target)
    arrays = _tensors(plan, arguments)
    if not plan.is_empty:
        lowered = instrument(build_of(plan).lowered, tactics or Tactics())
        selection = Selection.within(1 << 22, prod(plan.launched_grid(lowered.interface)), lowered.roles.warps, samples)
        data = np.full(selection.size_bytes, 0xEE, np.uint8)
        emulate(replace(plan, scalars=plan.scalars | selection.parameters(0)), lowered, arrays, data)
        if found is not None:
            found += lowered, selection.decode(data)
    return arrays


def with_sectors_marked(case, arguments, target="sm_90a"):
    """Emulates the footprint build, and checks that each mark falls within those of its tensor."""
    plan = plan_of(case, arguments, target)
    arrays, scalars, allowed = _tensors(plan, arguments), {}, []
    for name, array in arrays.items():
        low, high = (x // 32 for x in np.add(byte_bounds(array), (0, 31)).tolist())
        for is_written in (False, True):
            allowed += [False] * 64
            scalars[marks_parameter(name, is_written)] = np.array(
                len(allowed) + array.ctypes.data // 32 - low, np.uint64
            )
            allowed += [name in plan.written or not is_written] * (high - low)
    if not plan.is_empty:
        marks, lowered = np.zeros(len(allowed), np.uint8), marking_sectors(build_of(plan).lowered, 0)
        emulate(replace(plan, scalars=plan.scalars | scalars), lowered, arrays, marks)
        assert not marks[~np.array(allowed)].any()
    return arrays


def is_address(scalar):
    return scalar == BUFFER or scalar.startswith(("profile.read.", "profile.written."))


def emulate(plan, lowered, arrays, samples=None):
    """An instrumented program writes to `samples`. The plan's scalars for that are offsets in it."""
    interface, memory = lowered.interface, GlobalMemory(arrays, plan.written)
    if samples is not None:
        memory.add({_SAMPLES: samples}, {_SAMPLES}, tracked=False)
        moved = {
            name: x + np.uint64(memory.address_of(_SAMPLES)) for name, x in plan.scalars.items() if is_address(name)
        }
        plan = replace(plan, scalars=plan.scalars | moved)
    if interface.sites:
        memory.add({_LOG: np.zeros(LOG_BYTES // 8, np.uint64)}, {_LOG}, tracked=False)
    parameters = [_parameter(slot, plan, memory) for slot in interface.slots]
    maps = {_map_address(i): _tensor_map(found, plan, memory) for i, found in enumerate(interface.tensor_maps)}
    copies = tuple(warp for team in lowered.roles.partitions.values() for warp in team.span[team.warps :: team.warps])
    copies += tuple(range(4, lowered.program.warps, 4)) if lowered.turns.body else ()
    scatters = any(isinstance(op, ops.Store) and op.view.is_gather for op in lowered.program.body.walk())
    kernel, sizes = _decoded(lowered), (interface.threads, interface.shared_bytes)
    Launch(kernel, plan.cuda_grid(interface), *sizes, parameters, memory, maps, copies, scatters).run()
    _copy_back(memory, plan, arrays)
    if samples is not None:
        samples[:] = memory[_SAMPLES]
    if interface.sites:
        log = memory[_LOG].view(np.uint8)
        device_log.report(lambda at, size: log[at : at + size].tobytes(), interface.sites, plan.grid)


def _decoded(lowered):
    if (target := lowered.program.target).is_amd:
        return decode_amd(amd.Compilation(lowered).module(), target.name)
    return decode(Compilation(lowered).module()[0])


def on_gpu(case, arguments, target=None):
    """Also checks that the bytes between and before the elements that may be written are left alone."""
    device, kernel = vendors.device(0), kernel_of(case.source, case.kernel, target)
    chosen = kernel.settings.target_on(device)
    plan = kernel.plan(kernel.header.classify((), arguments | case.statics), chosen, device.num_sms)
    arrays = {name: array for name, array in _tensors(plan, arguments).items() if name not in plan.scratch}
    memory, copies, views = GlobalMemory(arrays, plan.written), {}, {}
    for name, array in arrays.items():
        if array.size:
            home = memory.home_of(name)
            copies[home] = copies.get(home) or DeviceArray.of(home.data)
            views[name] = _device_view(copies[home], home.offset_of(array), plan.tensors[name])
        else:
            views[name] = DeviceArray(plan.tensors[name].dtype, array.shape)
    kernel(**(arguments | views), **case.statics)
    for home, on_device in copies.items():
        data = on_device.to_numpy()
        assert (data == home.data)[~home.writable].all(), f"the kernel wrote outside the elements of {home.name}"
        home.data[:] = data
    _copy_back(memory, plan, arrays)
    return arrays


def _device_view(owner, offset_bytes, on_host):
    """With no bytes of its own, the runtime does not fill it as if it were row-major. It is filled already."""
    view = copy.copy(owner)
    view.memory, view.nbytes = on_host._replace(address=owner.memory.address + offset_bytes, device=0), 0
    return view


def _tensors(plan, arguments):
    names = dict.fromkeys([*plan.results, *plan.tensors])
    arrays = {name: _poisoned(plan.tensors[name]) if name in plan.allocated else arguments[name] for name in names}
    for name, value in plan.fills.items():
        arrays[name][...] = value
    return arrays


def _poisoned(memory):
    """NaN, or an integer that no test expects."""
    array = np.empty(memory.shape, memory.dtype.numpy)
    array.reshape(-1).view(np.uint8)[:] = 0xFF if memory.dtype.is_float else 0xA5
    return array


def _copy_back(memory, plan, arrays):
    for name in plan.written.intersection(arrays):
        if arrays[name].size:
            arrays[name][...] = memory[name]


def _parameter(slot, plan, memory):
    match slot.kind:
        case SlotKind.POINTER:
            return memory.address_of(slot.name)
        case SlotKind.STRIDE:
            return plan.tensors[slot.name].strides[slot.index]
        case SlotKind.DIMENSION:
            return plan.dimensions[slot.name]
        case SlotKind.SCALAR:
            return int.from_bytes(plan.scalars[slot.name].tobytes(), "little")
        case SlotKind.NUM_SMS:
            return NUM_SMS
        case SlotKind.GRID:
            return plan.grid[slot.index]
        case SlotKind.TENSOR_MAP:
            return _map_address(slot.index)
        case SlotKind.LOG:
            return memory.address_of(_LOG)
    raise AssertionError(slot)


def _map_address(index):
    return 4096 + 128 * index


def _tensor_map(found, plan, memory):
    tensor, dtype = plan.tensors[found.tensor], np.dtype(DTYPES[found.dtype].numpy)
    extents = tuple(tensor.shape[d] for d in found.dimensions)
    strides = (dtype.itemsize, *(tensor.strides[d] * dtype.itemsize for d in found.dimensions[1:]))
    return TensorMap(memory.address_of(found.tensor), dtype, extents, strides, found.box, found.swizzle_bytes)
