"""The bounded waits of a debug build, which report a hang in the log and let the kernel run on."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.common.debugging import report_failure
from tilewright.lowering.backends.common.flow import branch, repeat
from tilewright.lowering.backends.common.scalars import FALSE, TRUE, Int, Scalar
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context
from tilewright.semantic.ir import ops

PATIENCE_NANOSECONDS = 2_000_000_000
_HUNG = 28
"""The offset of the last word of the log's header, which tells the other threads that a wait has given up."""


def _has_hung(context: Context) -> Int:
    return Int(ptx.load("relaxed.gpu.global", context.slot(SlotKind.LOG) + _HUNG, 4, [Int(0).value])[0]).differs(0)


def issuer(context: Context, chosen: Int | None = None) -> Int:
    """Whether this thread signals barriers and issues copies. After a hang none does, so no arrival count overflows."""
    bounded = context.lowered.options.debug and context.lowered.interface.sites
    return (chosen or context.leader) & (~_has_hung(context) if bounded else TRUE)


def bounded_wait(op: ops.Wait, attempt: Callable[[], Int], index: Int, parity: Int, context: Context) -> None:
    def keep_trying() -> None:
        deadline = ptx.global_time() + PATIENCE_NANOSECONDS

        def once_more(_: list[Scalar]) -> tuple[Int, list[Scalar]]:
            blocked = ~attempt() & ~_has_hung(context)
            late = deadline.less(ptx.global_time(), signed=False)
            return blocked & ~late, [(blocked & late).value]

        gave_up = Int.of(repeat(TRUE, [FALSE.value], once_more)[0])
        report_failure(op, gave_up, (index, parity), context)
        ptx.store("relaxed.gpu.global", context.slot(SlotKind.LOG) + _HUNG, 4, [Int(1).value], gave_up)

    branch(~attempt(), keep_trying)
    context.converge()
