"""Every op of the IR, each declared once with its types, its layout rule and its effects."""

from tilewright.semantic.ir.ops.asynchronous import (
    Arrive,
    ClusterSync,
    CopyArrive,
    CopyAsync,
    CopyCommit,
    CopyWait,
    MBarriers,
    ProxyFence,
    RoleBarrier,
    TmaLoad,
    TmaStore,
    TmaStoreWait,
    Wait,
)
from tilewright.semantic.ir.ops.control import If, Loop, Role, Specialize
from tilewright.semantic.ir.ops.debugging import Assert, Assume, Print
from tilewright.semantic.ir.ops.memory import Alias, Atomic, AtomicKind, Load, Shared, Store
from tilewright.semantic.ir.ops.mma import Dot, Mma, Wgmma, WgmmaWait
from tilewright.semantic.ir.ops.reductions import Gather, Histogram, Reduce, Scan, Swap
from tilewright.semantic.ir.ops.shapes import Broadcast, Concat, ConvertLayout, FixLayout, Permute, Reshape, Slice
from tilewright.semantic.ir.ops.tcgen05 import Tcgen05Commit, Tcgen05Copy, Tcgen05Mma
from tilewright.semantic.ir.ops.tensor_memory import Tmem, TmemAlias, TmemLoad, TmemStore
from tilewright.semantic.ir.ops.values import Arange, Constant, Elementwise, InlinePtx, Position, Quantity

__all__ = [
    "Alias", "Arange", "Arrive", "Assert", "Assume", "Atomic", "AtomicKind", "Broadcast", "ClusterSync", "Concat",
    "Constant", "ConvertLayout", "CopyArrive", "CopyAsync", "CopyCommit", "CopyWait", "Dot", "Elementwise", "FixLayout",
    "Gather", "Histogram", "If", "InlinePtx", "Load", "Loop", "MBarriers", "Mma", "Permute", "Position", "Print",
    "ProxyFence", "Quantity", "Reduce", "Reshape", "Role", "RoleBarrier", "Scan", "Shared", "Slice", "Specialize",
    "Store", "Swap", "TmaLoad", "TmaStore", "TmaStoreWait", "Wait", "Wgmma", "WgmmaWait",
    "Tcgen05Commit", "Tcgen05Copy", "Tcgen05Mma", "Tmem", "TmemAlias", "TmemLoad", "TmemStore",
]  # fmt: skip
