"""The addresses by which TMA, the asynchronous MMAs and mbarrier instructions name shared memory."""

from __future__ import annotations

from tilewright.layouts.instructions.nvidia.descriptors import Unswizzled
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.scalars import Int
from tilewright.lowering.backends.common.shared_memory import Placement, base_address
from tilewright.semantic.ir.views import View


def unswizzled(placement: Placement, plain: Unswizzled) -> Int:
    """The address by which TMA and `wgmma` name the window's first element."""
    address = placement.base
    for dimension, (origin, multiple) in enumerate(zip(placement.origins, placement.window.multiples)):
        address += unswizzled_distance(plain, dimension, origin, multiple)
    return address


def barrier_address(view: View, context: GpuContext) -> Int:
    return base_address(view, context) + context.scalar(view.indices[0].origin).to(32) * context.target.mbarrier_bytes


def unswizzled_distance(plain: Unswizzled, dimension: int, position: Int, multiple: int = 1) -> Int:
    bits = plain.bit_bytes[dimension]
    inside = position.mapped([bit * (1 << i >= multiple) for i, bit in enumerate(bits)])
    return inside + (position >> len(bits)) * plain.stride_bytes[dimension]
