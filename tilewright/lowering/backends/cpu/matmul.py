"""`dot` on the CPU: `linalg.matmul` on row-major scratch memory, and its rewriting into vector code.

With 16 registers of 8 lanes, a block of 6 x 16 results stays in 12 of them during the loop over K. Each step loads two
vectors of `b`, broadcasts six elements of `a`, and does twelve multiply-adds. The 16 columns of `b` are first packed
into a panel, since rows a power of two apart would compete for the same few lines of the cache.
"""

from __future__ import annotations

from math import gcd, prod

from mlir import ir
from mlir.dialects import arith, linalg, memref, vector

from tilewright.lowering.backends.common.scalars import Int, Scalar, integer
from tilewright.lowering.backends.cpu.context import Context, emits
from tilewright.lowering.backends.cpu.numbers import bitcast, bits_of, cast, is_narrow
from tilewright.lowering.backends.cpu.plan import SCRATCH_ALIGNMENT, CpuFeatures
from tilewright.lowering.backends.cpu.tiles import ZERO, Stored, Tile, count, index
from tilewright.lowering.backends.cpu.values import mapped
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import F32, DType

_TF32_BITS = ~0x1FFF
_PANEL_BYTES = 16 << 10
"""The panel takes half of a small L1 cache. It is all that a kernel keeps on the stack."""


@emits(ops.Dot, ops.Mma)
def _dot(op: ops.Dot | ops.Mma, context: Context) -> list[Tile]:
    dtype = op.acc.dtype
    wide, truncates = F32 if is_narrow(dtype) else dtype, isinstance(op, ops.Mma) or op.tf32

    def converted(tile: Tile, to: DType) -> Tile:
        return tile if tile.dtype is to else mapped(lambda x: cast(x, tile.dtype, to, context.cpu), [tile], to)

    def operand(tile: Tile) -> Stored:
        if truncates and tile.dtype is F32:
            tile = mapped(lambda x: bitcast((bits_of(x) & _TF32_BITS).value, x.type), [tile], F32)
        return context.row_major(converted(tile, wide))

    def matrix(tile: Stored, number: Int) -> ir.Value:
        (slot,), shape = tile.slots, tile.shape[-2:]
        return context.view(wide, shape, number * (prod(shape) * wide.bytes) + slot.offset_bytes)

    def multiply(number: Int, _: object = None) -> None:
        linalg.matmul(matrix(a, number), matrix(b, number), outs=[matrix(total, number)])

    a, b = operand(context[op.a]), operand(context[op.b])
    in_place = wide is dtype and op.acc not in (op.a, op.b)
    total = context.overwritable(op.acc) if in_place else context.copy(converted(context[op.acc], wide))
    if len(total.shape) > 2:
        count(0, prod(total.shape[:-2]), multiply)
    else:
        multiply(ZERO)
    return [converted(total, dtype)]


def vectorize_matmuls(function: ir.Operation, cpu: CpuFeatures) -> None:
    found: list[ir.Operation] = []

    def note(op: ir.Operation) -> ir.WalkResult:
        if op.name == "linalg.matmul":
            found.append(op)
        return ir.WalkResult.ADVANCE

    function.walk(note)
    if not found:
        return
    with ir.InsertionPoint.at_block_begin(function.regions[0].blocks[0]), function.location:
        stack = memref.alloca(ir.MemRefType.get([_PANEL_BYTES], integer(8)), [], [], alignment=SCRATCH_ALIGNMENT)
    for op in found:
        with ir.InsertionPoint(op), op.location:
            _Matmul(list(op.operands), stack, cpu).emit()
        op.erase()


class _Matmul:
    def __init__(self, matrices: list[ir.Value], stack: ir.Value, cpu: CpuFeatures) -> None:
        self.a, self.b, self.c = a, _, c = matrices
        (self.rows, self.columns), self.depth, element = c.type.shape, a.type.shape[1], c.type.element_type
        self.lanes = gcd(self.columns, cpu.vector_bytes * 8 // element.width)
        self.vectors = gcd(self.columns // self.lanes, cpu.vector_registers // 8)
        self.height = min(8, (cpu.vector_registers - self.vectors - 2) // self.vectors)
        self.width, self.vector = self.vectors * self.lanes, ir.VectorType.get([self.lanes], element)
        deepest = _PANEL_BYTES * 8 // (self.width * element.width)
        self.steps = max(n for n in range(1, deepest + 1) if self.depth % n == 0)
        self.panel = memref.view(ir.MemRefType.get([self.steps, self.width], element), stack, index(0), [])

    def emit(self) -> None:
        def slab(start: Int, _: object) -> None:
            count(0, self.columns, lambda column, _: self._panel(start, column), step=self.width)

        count(0, self.depth, slab, step=self.steps)

    def _panel(self, start: Int, column: Int) -> None:
        count(0, self.steps, lambda k, _: self._write(self._read(self.b, start + k, column), self.panel, k, ZERO))
        rest = self.rows % self.height
        count(0, self.rows - rest, lambda row, _: self._block(row, self.height, start, column), step=self.height)
        if rest:
            self._block(ZERO + (self.rows - rest), rest, start, column)

    def _block(self, row: Int, height: int, start: Int, column: Int) -> None:
        def step(k: Int, totals: list[Scalar]) -> list[Scalar]:
            right, found = self._read(self.panel, k, ZERO), list[Scalar]()
            for i in range(height):
                left = vector.broadcast(self.vector, memref.load(self.a, [index(row + i), index(start + k)]))
                found += [self._multiply_add(left, x, totals[i * self.vectors + j]) for j, x in enumerate(right)]
            return found

        totals = count(0, self.steps, step, [x for i in range(height) for x in self._read(self.c, row + i, column)])
        for i in range(height):
            self._write(totals[i * self.vectors : (i + 1) * self.vectors], self.c, row + i, column)

    def _multiply_add(self, a: Scalar, b: Scalar, c: Scalar) -> Scalar:
        is_float = isinstance(self.vector.element_type, ir.FloatType)
        return vector.fma(a, b, c) if is_float else arith.addi(arith.muli(a, b), c)

    def _read(self, matrix: ir.Value, row: Int, column: Int) -> list[Scalar]:
        starts = range(0, self.width, self.lanes)
        return [vector.load(self.vector, matrix, [index(row), index(column + j)]) for j in starts]

    def _write(self, values: list[Scalar], matrix: ir.Value, row: Int, column: Int) -> None:
        for j, x in enumerate(values):
            vector.store(x, matrix, [index(row), index(column + j * self.lanes)])
