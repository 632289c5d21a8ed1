"""Runs the emitted MLIR on NumPy, across all the threads of a block, so that the emitter is tested without a GPU.

Instructions are modelled from the PTX manual, and in `amd/` from AMD's. Nothing here uses the compiler's layouts or
numerics, so the two can disagree. Vector clocks find missing synchronization, whatever order the threads run in.
"""

from emulator import (  # noqa: F401
    accesses,
    atomics,
    barriers,
    dependent_launch,
    mbarriers,
    products,
    ptx_arithmetic,
    tcgen05,
    tma,
    warps,
)
from emulator.decoding import decode
from emulator.faults import Fault
from emulator.launch import Launch
from emulator.memory import GlobalMemory

__all__ = ["Fault", "GlobalMemory", "Launch", "decode"]
