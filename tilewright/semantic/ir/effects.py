"""The memory effects of ops, and their ordering. Barriers, fences and liveness all follow from these."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, Flag, auto

from tilewright.lang.records import record
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.views import View


class Access(Enum):
    READ = "read"
    WRITE = "write"
    ATOMIC = "atomic"


class Completion(Enum):
    """The event after which an access is over."""

    AT_ONCE = "at once"
    BARRIER = "wait"
    WGMMA = "wgmma_wait"
    BULK_STORE = "tma_store_wait"
    COPY = "copy_wait"
    TCGEN05 = "tcgen05_commit"


@record
class Effect:
    view: View
    access: Access
    completion: Completion = Completion.AT_ONCE
    async_proxy: bool = False
    """Made by TMA or the tensor cores, which see the threads' own writes only after a proxy fence."""
    tile: Value | None = None
    """The tile whose layout says which thread touches which element. Without one, any thread may touch any."""


class Order(Flag):
    NONE = 0
    RELEASE = auto()
    """Tells other roles or blocks that all of the role's earlier accesses are over."""
    ACQUIRE = auto()
    RENDEZVOUS = auto()
    """Every thread of the role passes it together."""


class Effectful(Op):
    def effects(self) -> Sequence[Effect]:
        return ()

    def order(self) -> Order:
        return Order.NONE

    def awaits(self) -> tuple[Completion, int] | None:
        """The kind of asynchronous group that it waits for, and how many of the latest it leaves in flight."""
        return None


def effects_of(op: Op) -> Sequence[Effect]:
    return op.effects() if isinstance(op, Effectful) else ()


def order_of(op: Op) -> Order:
    return op.order() if isinstance(op, Effectful) else Order.NONE
