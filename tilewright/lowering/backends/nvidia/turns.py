"""The named barriers by which two warpgroups take turns. They are the block's last, which no role of ours needs."""

from __future__ import annotations

from mlir.dialects import nvvm

from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.scalars import Int
from tilewright.lowering.backends.nvidia.context import Context


def _warpgroup(context: Context) -> Int:
    return context.role.warp // context.target.warpgroup_warps


def _barrier(warpgroup: Int, context: Context) -> dict[str, object]:
    number, threads = warpgroup + (context.target.named_barriers - 2), Int(2 * context.target.warpgroup_threads)
    return {"barrier_id": number.value, "number_of_threads": threads.value}


def take_turn(context: Context) -> None:
    nvvm.barrier(None, **_barrier(_warpgroup(context), context))


def pass_turn(context: Context) -> None:
    nvvm.barrier_arrive(**_barrier(_warpgroup(context) ^ 1, context))


def start_turns(context: Context) -> None:
    """The second warpgroup gives the first its first turn."""
    branch(_warpgroup(context).equals(1), lambda: pass_turn(context))


def finish_turns(context: Context) -> None:
    """The first warpgroup takes the last turn that it was given, so that no barrier is left half complete."""
    branch(_warpgroup(context).equals(0), lambda: take_turn(context))
