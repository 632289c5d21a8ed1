"""The user's own `inline_ptx`."""

from __future__ import annotations

from tilewright.lowering.backends.common.packing import pack, unpack, word_bits
from tilewright.lowering.backends.common.scalars import Registers, integer
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BOOL


@emits(ops.InlinePtx)
def _inline_ptx(op: ops.InlinePtx, context: Context) -> list[Registers]:
    count, results = context.layout(op.results[0]).size, [list[object]() for _ in op.dtypes]
    widths = [1 if dtype is BOOL else word_bits(dtype, op.pack) for dtype in op.dtypes]
    counts = [-(-op.pack * dtype.bits // bits) for dtype, bits in zip(op.dtypes, widths)]
    for start in range(0, count, op.pack):
        inputs = []
        for value in op.inputs:
            elements = [context.spread(value, count)[min(start + i, count - 1)] for i in range(op.pack)]
            inputs += elements if value.dtype is BOOL else pack(elements, value.dtype)
        types = [integer(bits) for bits, n in zip(widths, counts) for _ in range(n)]
        words = iter(ptx.user_text(op.text, types, inputs))
        for result, dtype, n in zip(results, op.dtypes, counts):
            mine = [next(words) for _ in range(n)]
            result += mine if dtype is BOOL else unpack(mine, dtype, op.pack)
    return [result[:count] for result in results]
