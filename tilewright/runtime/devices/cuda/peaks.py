"""The most that a GPU could do, from the clocks and widths that its driver reports."""

from __future__ import annotations

from tilewright.lang.errors import LaunchError
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import F64
from tilewright.semantic.ir.program import Program

_TENSOR_FLOPS = {(7, 5): 1024, (8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
"""The FLOPs of one SM in a cycle, for dense 16-bit inputs. For other capabilities they vary by card, or are unknown."""
_SLOW_INTEGERS = {(10, 3)}
"""These multiply integers and `f64` at a small fraction of the rate that their widths suggest."""
_FP64_LANES = {(8, 0): 32, (9, 0): 64, (10, 0): 64}


def tensor_flops_per_cycle(device: CudaDevice) -> int:
    """Of one SM, for dense 16-bit inputs. It is 0 where it is unknown."""
    return _TENSOR_FLOPS.get(device.capability, 0)


def lanes_per_cycle(capability: tuple[int, int]) -> dict[str, int]:
    """The results that each unit of an SM gives in a cycle (CUDA C++ Programming Guide, "Arithmetic Instructions")."""
    floats = {"fp32": 64 if capability <= (8, 0) else 128, "fp64": _FP64_LANES.get(capability, 2)}
    return {"issue": 128, **floats, "integer": 64, "special": 16}


def cycles_per_second(device: CudaDevice) -> float:
    """The highest clock of the SMs. It is 0 where the driver does not say."""
    return 1e3 * _attribute(device, "CLOCK_RATE")


def bytes_per_second(device: CudaDevice) -> float:
    """Peak memory bandwidth, with data on both edges of the clock. It is 0 where the driver does not say."""
    return 2e3 * _attribute(device, "MEMORY_CLOCK_RATE") * _attribute(device, "GLOBAL_MEMORY_BUS_WIDTH") / 8


def flops_per_second(device: CudaDevice, lowered: Program) -> float:
    """The tensor cores' peak at the highest clock, for the kernel's widest inputs; 0 with no MMA, or if unknown."""
    mmas = [op for op in lowered.body.walk() if isinstance(op, (ops.Mma, ops.Wgmma, ops.Tcgen05Mma))]
    if device.capability in _SLOW_INTEGERS and any(not op.acc.dtype.is_float or op.acc.dtype is F64 for op in mmas):
        return 0
    if not (widest := max((op.a.dtype.bytes for op in mmas), default=0)):
        return 0
    return tensor_flops_per_cycle(device) * 2 / widest * device.num_sms * cycles_per_second(device)


def _attribute(device: CudaDevice, name: str) -> int:
    try:
        return device.attribute(name)
    except LaunchError:
        return 0
