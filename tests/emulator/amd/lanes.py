"""A thread's position, and the instructions that move words between the lanes of a warp."""

import numpy as np

from emulator.faults import Fault, require, uniform
from emulator.instructions import model


@model("amdgcn.workitem.id.x")
def _thread_number(op, threads):
    launch = threads.block.cluster.launch
    require(launch.threads == launch.kernel.most_threads, "illegal", "the kernel requires another size of block")
    return [threads.numbers.astype(np.uint32)]


@model(*(f"amdgcn.workgroup.id.{axis}" for axis in "xyz"))
def _block_number(op, threads):
    return [np.full(len(threads), threads.block.position["xyz".index(op.name[-1])], np.uint32)]


def require_uniform(threads, x, what):
    warps = threads.numbers // threads.lanes
    require((x[1:] == x[:-1]) | (warps[1:] != warps[:-1]), "illegal", f"{what} differs between the lanes of a warp")


@model("amdgcn.readfirstlane")
def _first_lane(op, threads, x):
    """The hardware would take the first lane's. The back end uses it only to say that all are the same."""
    require_uniform(threads, x, "the operand of `readfirstlane`")
    return [x]


def _from_lanes(threads, x, sources):
    """A lane that is switched off would give zero, so all must run."""
    require(x.dtype == np.uint32, "illegal", f"lanes exchange words, and not {x.dtype}")
    return [x[threads.lanes * np.arange(len(threads.warps)).repeat(threads.lanes) + sources]]


@model("amdgcn.ds.bpermute")
def _permute(op, threads, addresses, x):
    return _from_lanes(threads, x, (addresses >> 2) % threads.lanes)


@model("amdgcn.update.dpp")
def _data_parallel_move(op, threads, old, x, control, rows, banks, gives_zero):
    """A row is 16 lanes. In these patterns every lane has a source, so `old` is never used."""
    control, lane = uniform(control, "a control"), threads.numbers % threads.lanes
    require((rows == 15) & (banks == 15), "unmodelled", "a move to only some rows or banks")
    if control < 0x100:
        sources = lane // 4 * 4 + (control >> 2 * (lane % 4) & 3)
    elif 0x121 <= control <= 0x12F:
        sources = lane // 16 * 16 + (lane - control % 16) % 16
    elif control in (0x140, 0x141):
        width = 16 if control == 0x140 else 8
        sources = lane // width * width + width - 1 - lane % width
    else:
        raise Fault("unmodelled", f"the DPP control {control:#x}")
    return _from_lanes(threads, x, sources)
