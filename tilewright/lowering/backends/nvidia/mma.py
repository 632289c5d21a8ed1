"""`mma` and `wgmma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from mlir.dialects import nvvm

from tilewright.layouts.instructions.nvidia import fragments
from tilewright.layouts.instructions.nvidia.descriptors import K_BYTES
from tilewright.layouts.shapes import with_item
from tilewright.lowering.backends.common.context import GPU_HANDLERS
from tilewright.lowering.backends.common.packing import pack
from tilewright.lowering.backends.common.scalars import Int, Registers
from tilewright.lowering.backends.common.shared_memory import Placement
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context, accumulator_elements, accumulator_words, emits
from tilewright.lowering.backends.nvidia.shared_memory import unswizzled, unswizzled_distance
from tilewright.lowering.backends.nvidia.turns import pass_turn, take_turn
from tilewright.semantic.analysis.affine import defined_in
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import F16, F64, DType
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.views import View
from tilewright.targets import Target

_OPERAND_NAMES = {"f32": "tf32", "f8e4m3": "e4m3", "f8e5m2": "e5m2", "i8": "s8"}
_ADDRESS_MASK = 0x3FFFF


def _names(op: ops.Mma | ops.Wgmma) -> tuple[str, str]:
    """PTX's names for the accumulator's dtype, and for the two operands' dtypes."""
    operands = ".".join(_OPERAND_NAMES.get(x.dtype.name, x.dtype.name) for x in (op.a, op.b))
    return op.acc.dtype.name.replace("i", "s"), operands


def _word_numbers(registers: Sequence[int], dtype: DType) -> Sequence[int]:
    return [register // 2 for register in registers[::2]] if dtype is F16 else registers


def _fragments(operand: Value, index: int, context: Context) -> Callable[[int], list[Registers]]:
    """Returns a function from an instruction's first row (or column) to the operand's words for each step along K."""
    layout, values, dtype = context.layout(operand), context[operand], operand.dtype

    @cache
    def at(start: int) -> list[Registers]:
        steps = fragments.operand_words(layout, index, start, dtype.bytes)
        words = [[[values[i] for i in word] for word in step] for step in steps]
        return [[word[0] if dtype is F64 else pack(word, dtype)[0] for word in step] for step in words]

    return at


def _instruction_shape(dtype: DType, target: Target) -> tuple[int, int]:
    """An instruction's rows, and how many make one step along K. The smaller ones take parts of the same fragments."""
    if not target.is_ampere_or_later:
        return 16 if dtype is F16 else 8, 2
    return 8 if dtype is F64 and not target.is_hopper_or_later else 16, 1


def _split(words: Registers, parts: int) -> list[Registers]:
    size = len(words) // parts
    return [words[start : start + size] for start in range(0, len(words), size)]


@emits(ops.Mma)
def _mma(op: ops.Mma, context: Context) -> list[Registers]:
    (total, operands), dtype, depth = _names(op), op.acc.dtype, K_BYTES // op.a.dtype.bytes
    rows, steps = _instruction_shape(op.a.dtype, context.target)
    form = f"m{rows}n8k{depth // steps}.row.col.{total}.{operands}.{total}"
    a, b, words = _fragments(op.a, 0, context), _fragments(op.b, 1, context), accumulator_words(context[op.acc], dtype)
    parts = fragments.plan_tiling(context.layout(op.acc), warpgroup=False).parts
    for step in range(op.a.shape[1] // depth):
        for (row, column), registers in parts:
            numbers = _word_numbers(registers, dtype)
            sums = [words[i] for i in numbers]
            for left, right in zip(_split(a(row)[step], steps), _split(b(column)[step], steps)):
                halves = zip(_split(left, 16 // rows), _split(sums, 16 // rows))
                sums = [x for part, old in halves for x in ptx.mma(form, part, right, old)]
            for number, x in zip(numbers, sums):
                words[number] = x
    return [accumulator_elements(words, dtype)]


class _Descriptors:
    """The matrix descriptors of an operand in shared memory, for the part that this warpgroup reads."""

    def __init__(self, op: ops.Wgmma, index: int, view: View, context: Context) -> None:
        placement, self._index = Placement.of(view, context), index
        self.plan = op.operand_plan(index, placement.window)
        groups = context.layout(op.result).warp[len(fragments.WARPGROUP) :]
        start = (context.role.warp >> len(fragments.WARPGROUP)).mapped([basis[index] for basis in groups])
        address = unswizzled(placement, self.plan.memory)
        address += unswizzled_distance(self.plan.memory, view.axes.index(index), start, multiple=8)
        low = ((address & _ADDRESS_MASK) >> 4) + (self.plan.descriptor & 0xFFFFFFFF)
        # Pinned, or LLVM hoists each step's descriptor out of the loops, and they overflow the uniform registers.
        self._low = Int.of(ptx.pin([low.value])[0])

    def at(self, start: int, k: int) -> Int:
        offset = self.plan.memory.offset_bytes(with_item((k, k), self._index, start))
        return (self._low + (offset >> 4)).to(64) | self.plan.descriptor >> 32 << 32


def _rows(op: ops.Wgmma) -> list[int]:
    """The first row of each instruction."""
    return list(dict.fromkeys(row for (row, _), _ in op.tiling().parts))


def _is_read_in_place(op: ops.Wgmma, context: Context) -> bool:
    """Words from `ldmatrix` need no packing, and pinning those that outlive the MMA would copy each of them."""
    is_loaded = isinstance(op.a, Value) and isinstance(op.a.producer, ops.Load)
    return is_loaded if op.explicit else op in context.lowered.resident_mmas


@emits(ops.Wgmma)
def _wgmma(op: ops.Wgmma, context: Context) -> list[Registers]:
    (total, operands), dtype, tiling = _names(op), op.acc.dtype, op.tiling()
    depth, rows = K_BYTES // op.a.dtype.bytes, _rows(op)
    steps, b = range(op.a.shape[1] // depth), _Descriptors(op, 1, op.b, context)
    immediates = [] if dtype.is_integer else [1, 1]
    left: dict[tuple[int, int], Int | Registers]
    if isinstance(op.a, View):
        a = _Descriptors(op, 0, op.a, context)
        left, transposes = {(row, step): a.at(row, step * depth) for row in rows for step in steps}, [a, b]
    else:
        held = _fragments(op.a, 0, context)
        ready = list if _is_read_in_place(op, context) else ptx.pin
        left, transposes = {(row, step): ready(held(row)[step]) for row in rows for step in steps}, [b]
    immediates += [int(x.plan.transposed) for x in transposes] if op.a.dtype.bytes == 2 else []
    from_zero = constant_of(op.acc) == 0
    words = accumulator_words(context[op.acc], dtype) if from_zero else list(context.passed(op.acc, op.result))
    form = f"m64n{tiling.width}k{depth}.{total}.{operands}"
    if op in context.lowered.turns.starts:
        take_turn(context)
    nvvm.wgmma_fence_aligned()
    products = (
        ptx.Product(left[row, step], b.at(column, step * depth), _word_numbers(part, dtype), step > 0 or not from_zero)
        for step in steps
        for (row, column), part in tiling.parts
    )
    # Each piece of assembly costs LLVM time for every register of the accumulator, so the instructions share one.
    # Those that start from zero do not, since ptxas would then schedule them differently.
    for piece in ([x] for x in products) if from_zero else [list(products)]:
        words = ptx.wgmmas(form, piece, words, immediates)
    nvvm.wgmma_commit_group_sync_aligned()
    if op in context.lowered.turns.ends:
        pass_turn(context)
    return [words]


@emits(ops.Loop)
def _loop(loop: ops.Loop, context: Context) -> list[Registers]:
    """ptxas 13.0 may reuse the registers of a left operand that the next iteration needs, unless read later."""
    results, inside = GPU_HANDLERS[ops.Loop](loop, context), defined_in(loop)
    mmas = (op for op in loop.body.walk() if isinstance(op, ops.Wgmma) and _is_read_in_place(op, context))
    held = {op.a: op for op in mmas if isinstance(op.a, Value) and op.a not in inside}
    quads = [words for a, op in held.items() for row in _rows(op) for words in _fragments(a, 0, context)(row)]
    for i, words in enumerate(quads):
        ptx.store("shared", context.shared_base + 16 * i, 16, words, when=_never(context))
    return list(results or ())


def _never(context: Context) -> Int:
    """No square is 5, which is unknown to ptxas."""
    return (context.block.warp * context.block.warp).equals(5)


@emits(ops.WgmmaWait)
def _wgmma_wait(op: ops.WgmmaWait, context: Context) -> list[Registers]:
    if overlapped := context.lowered.overlapped_work.get(op):
        ptx.pin([x for value in overlapped for x in context[value]])
        ptx.end_block(_never(context))
    if op.in_flight < op.ANY_NUMBER:
        ptx.plain(f"wgmma.wait_group.sync.aligned {op.in_flight}")
    return [accumulator_elements(ptx.pin(context[x]), x.dtype) if x.pending else context[x] for x in op.values]
