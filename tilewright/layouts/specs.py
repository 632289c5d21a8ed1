"""The layout constructors of the language, with Gluon's meaning. A spec bound to a shape is a layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from math import prod

from tilewright.lang.records import record
from tilewright.layouts.instructions.amd.fragments import MFMA_16, MFMA_32, MFMA_F64, WMMA, Fragment
from tilewright.layouts.instructions.nvidia.fragments import WARP_LANES
from tilewright.layouts.memory import CHUNK_BYTES, Padding, SharedLayout, hardware_atom, hardware_layout
from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shapes import (
    Coordinate,
    LayoutError,
    Shape,
    coordinate_bits,
    is_power_of_two,
    linear_part,
    linear_shape,
    log2,
    powers_below,
    show,
    unit,
    xor,
)
from tilewright.layouts.tensor_memory import FULL_ROWS, HALF_ROWS, SCALE_BLOCK, TmemLayout

Ints = tuple[int, ...]
_BOX_SIDE = 256


@record
class Spec:
    """A layout as the user writes it, before it is bound to a shape."""

    def __str__(self) -> str:
        name = next(name for name, kind in CONSTRUCTORS.items() if type(self) is kind)
        values = (getattr(self, field.name) for field in fields(self))
        return f"{name}({', '.join(show(value) if isinstance(value, tuple) else str(value) for value in values)})"


class RegisterSpec(Spec):
    @property
    def lanes(self) -> int:
        raise NotImplementedError

    def check_lanes(self, lanes: int) -> None:
        """Raises `LayoutError` unless the layout is for warps of this many lanes."""
        if self.lanes != lanes:
            raise LayoutError(f"the layout has {self.lanes} lanes; a warp has {lanes}")

    @property
    def rank(self) -> int:
        raise NotImplementedError

    def _bases(self, shape: Shape) -> tuple[list[Coordinate], list[Coordinate]]:
        """The register bases and the thread bases, which may reach past the shape."""
        raise NotImplementedError

    @property
    def pattern(self) -> Shape:
        """The smallest shape that shows the whole layout. On a larger one, the layout repeats."""
        register, threads = self._bases((1,) * self.rank)
        return tuple(1 << max(axis).bit_length() for axis in zip(*register, *threads))

    def _bind(self, shape: Shape) -> RegisterLayout:
        def clip(basis: Coordinate) -> Coordinate:
            return tuple(position % extent for position, extent in zip(basis, linear_shape(shape)))

        register, threads = self._bases(shape)
        return RegisterLayout.of(shape, map(clip, register), list(map(clip, threads)), self.lanes)

    def bind(self, shape: Shape) -> RegisterLayout:
        if len(shape) != self.rank:
            raise LayoutError(f"the layout has {self.rank} axes, and the shape {show(shape)} has {len(shape)}")
        return self._bind(shape)


class SharedSpec(Spec):
    def bind(self, shape: Shape) -> SharedLayout:
        """A spec with fewer axes than the buffer lays out each slab of its last axes."""
        rank = self._rank(shape)
        if len(shape) < rank:
            raise LayoutError(f"the layout has {rank} axes, and the shape {show(shape)} has {len(shape)}")
        cut = len(shape) - rank
        return self._bind(shape[cut:]).stacked(shape[:cut])

    def _rank(self, shape: Shape) -> int:
        raise NotImplementedError

    def _bind(self, shape: Shape) -> SharedLayout:
        raise NotImplementedError


class _Cursor:
    """Hands out the coordinate bits of each axis, lowest first."""

    def __init__(self, rank: int) -> None:
        self._covered = [1] * rank

    def take(self, axis: int, count: int) -> list[Coordinate]:
        start = self._covered[axis]
        self._covered[axis] *= count
        return [unit(len(self._covered), axis, step) for step in powers_below(start * count, start)]

    def take_all(self, counts: Sequence[int], order: Sequence[int]) -> list[Coordinate]:
        return [basis for axis in order for basis in self.take(axis, counts[axis])]

    def rest(self, shape: Shape, order: Sequence[int]) -> list[Coordinate]:
        return self.take_all([max(1, n // done) for n, done in zip(linear_shape(shape), self._covered)], order)


def _check_powers(**named: int | Ints) -> None:
    for name, value in named.items():
        if not all(is_power_of_two(n) and n <= 1 << 20 for n in (value if isinstance(value, tuple) else (value,))):
            shown = show(value) if isinstance(value, tuple) else value
            raise LayoutError(f"`{name}` takes powers of two up to 2**20, and is {shown}")


def _check_order(order: Ints) -> None:
    if not order or sorted(order) != list(range(len(order))):
        raise LayoutError(f"`order` must name each axis once, and is {show(order)}")


def _check_bases(bases: Bases) -> None:
    if len({len(basis) for basis in bases}) > 1 or any(position < 0 for basis in bases for position in basis):
        raise LayoutError("the bases must all have one length, and no negative entry")


def _check_padding(padding: Padding) -> None:
    if any(len(pair) != 2 for pair in padding):
        raise LayoutError("`padding` is a list of [interval, pad] pairs")
    _check_powers(padding=tuple(number for pair in padding for number in pair))


@record
class Blocked(RegisterSpec):
    """Each thread holds a block, and lanes and then warps tile the blocks. `order` is fastest axis first."""

    size_per_thread: Ints
    threads_per_warp: Ints
    warps: Ints
    order: Ints

    def __post_init__(self) -> None:
        _check_powers(size_per_thread=self.size_per_thread, threads_per_warp=self.threads_per_warp, warps=self.warps)
        _check_order(self.order)
        if {len(self.size_per_thread), len(self.threads_per_warp), len(self.warps)} != {self.rank}:
            raise LayoutError("the four lists of `blocked` must have one length")

    @property
    def lanes(self) -> int:
        return prod(self.threads_per_warp)

    def check_lanes(self, lanes: int) -> None:
        if self.lanes != lanes:
            given = show(self.threads_per_warp)
            raise LayoutError(f"`threads_per_warp` {given} makes {self.lanes} lanes; a warp has {lanes}")

    @property
    def rank(self) -> int:
        return len(self.order)

    def _bases(self, shape: Shape) -> tuple[list[Coordinate], list[Coordinate]]:
        cursor = _Cursor(self.rank)
        register = cursor.take_all(self.size_per_thread, self.order)
        threads = cursor.take_all(self.threads_per_warp, self.order) + cursor.take_all(self.warps, self.order)
        return register + cursor.rest(shape, self.order), threads


@record
class Sliced(RegisterSpec):
    """The layout of `parent` after reducing axis `dim`, like Gluon's `SliceLayout`."""

    parent: RegisterSpec
    dim: int

    def __post_init__(self) -> None:
        if not 0 <= self.dim < self.parent.rank:
            raise LayoutError(f"`dim` is {self.dim}, and the parent has {self.parent.rank} axes")

    @property
    def lanes(self) -> int:
        return self.parent.lanes

    @property
    def rank(self) -> int:
        return self.parent.rank - 1

    @property
    def pattern(self) -> Shape:
        return self.parent.pattern[: self.dim] + self.parent.pattern[self.dim + 1 :]

    def _bind(self, shape: Shape) -> RegisterLayout:
        parent = self.parent
        extent = max(basis[self.dim] for basis in parent.all_bases) if isinstance(parent, Linear) else 0
        whole = (*shape[: self.dim], 1 << extent.bit_length(), *shape[self.dim :])
        return parent.bind(whole).reduced(self.dim)


@record
class MmaLayout(RegisterSpec):
    """The accumulator of `mma` (version 2) or `wgmma` (version 3)."""

    version: int
    warps: Ints
    instr_shape: Ints
    lanes = WARP_LANES

    def __post_init__(self) -> None:
        _check_powers(warps=self.warps)
        if self.version not in (2, 3) or self.rank not in (2, 3):
            raise LayoutError("`mma_layout` takes version 2 or 3, and two warp counts (or three, for a batch)")
        instruction = self.instr_shape[self.rank - 2 :]
        if self.version == 2 and instruction[:2] != (16, 8):
            raise LayoutError(f"version 2 has `instr_shape` [16, 8] or [1, 16, 8], not {show(self.instr_shape)}")
        if len(instruction) < 2 or instruction[0] != 16 or instruction[1] not in range(8, 257, 8):
            raise LayoutError("version 3 has `instr_shape` [16, n, k] or [1, 16, n, k], with n in 8s up to 256")

    @property
    def rank(self) -> int:
        return len(self.warps)

    @property
    def warp_order(self) -> Ints:
        return tuple(reversed(range(self.rank))) if self.version == 2 else (0, 1) if self.rank == 2 else (1, 2, 0)

    def _bases(self, shape: Shape) -> tuple[list[Coordinate], list[Coordinate]]:
        cursor, rows, columns = _Cursor(self.rank), self.rank - 2, self.rank - 1
        register = cursor.take(columns, 2)
        lane = cursor.take(columns, 4) + cursor.take(rows, 8)
        register += cursor.take(rows, 2) + cursor.take(columns, linear_part(self.instr_shape[columns]) // 8)
        warp = cursor.take_all(self.warps, self.warp_order)
        return register + cursor.rest(shape, range(columns, -1, -1)), lane + warp


class AmdAccumulator(RegisterSpec):
    warps: Ints

    @property
    def fragment(self) -> Fragment:
        raise NotImplementedError

    @property
    def lanes(self) -> int:
        return self.fragment.lanes

    @property
    def rank(self) -> int:
        return len(self.warps)

    @property
    def warp_order(self) -> Ints:
        return tuple(reversed(range(self.rank)))

    def in_batch(self, bases: Sequence[Coordinate]) -> list[Coordinate]:
        return [(*[0] * (self.rank - 2), *basis) for basis in bases]

    def _bases(self, shape: Shape) -> tuple[list[Coordinate], list[Coordinate]]:
        cursor, fragment = _Cursor(self.rank), self.fragment
        cursor.take_all([fragment.size] * self.rank, self.warp_order[:2])
        threads = self.in_batch(fragment.lane) + cursor.take_all(self.warps, self.warp_order)
        return self.in_batch(fragment.register) + cursor.rest(shape, self.warp_order), threads


@record
class MfmaLayout(AmdAccumulator):
    """The accumulator of `mma` on CDNA 3 (version 3) or CDNA 4 (version 4)."""

    version: int
    warps: Ints
    instr_shape: Ints
    transposed: bool = False
    element_bits: int = 32

    def __post_init__(self) -> None:
        _check_powers(warps=self.warps, instr_shape=self.instr_shape)
        if self.version not in (3, 4) or self.rank not in (2, 3):
            raise LayoutError("`mfma_layout` takes version 3 or 4, and two warp counts (or three, for a batch)")
        if len(self.instr_shape) not in (2, 3) or self.instr_shape[:2] not in ((16, 16), (32, 32)):
            raise LayoutError(f"`instr_shape` is [16, 16, k] or [32, 32, k], not {show(self.instr_shape)}")
        if self.element_bits not in (32, 64) or (self.element_bits, self.instr_shape[0]) == (64, 32):
            raise LayoutError("`element_bits` is 32, or 64 with an `instr_shape` of [16, 16, k]")

    @property
    def fragment(self) -> Fragment:
        plain = MFMA_F64 if self.element_bits == 64 else MFMA_16 if self.instr_shape[0] == 16 else MFMA_32
        return plain.flipped(self.transposed)


@record
class WmmaLayout(AmdAccumulator):
    """The accumulator of `mma` on RDNA 3 (version 1) or RDNA 4 (version 2)."""

    version: int
    warps: Ints
    transposed: bool = False

    def __post_init__(self) -> None:
        _check_powers(warps=self.warps)
        if self.version not in WMMA or self.rank not in (2, 3):
            raise LayoutError("`wmma_layout` takes version 1 or 2, and two warp counts (or three, for a batch)")

    @property
    def fragment(self) -> Fragment:
        return WMMA[self.version].flipped(self.transposed)


@record
class DotOperand(RegisterSpec):
    """Operand `index` (0 is A, 1 is B) of an MMA into `parent`. Each thread holds `k_width` neighbours along K."""

    parent: MmaLayout | AmdAccumulator
    index: int
    k_width: int

    def __post_init__(self) -> None:
        _check_powers(k_width=self.k_width)
        if self.index not in (0, 1):
            raise LayoutError(f"`index` is 0 or 1, not {self.index}")

    @property
    def lanes(self) -> int:
        return self.parent.lanes

    @property
    def rank(self) -> int:
        return self.parent.rank

    def _bases(self, shape: Shape) -> tuple[list[Coordinate], list[Coordinate]]:
        mn_axis, k_axis = self.rank - 2 + self.index, self.rank - 1 - self.index
        cursor, warps = _Cursor(self.rank), self.parent.warps
        register = cursor.take(k_axis, self.k_width)
        if isinstance(self.parent, MmaLayout):
            threads = cursor.take(k_axis, 4) + cursor.take(mn_axis, 8)
            register += cursor.take(mn_axis, 2 - self.index) + cursor.take(k_axis, 2)
        else:
            fragment = self.parent.fragment
            threads = cursor.take(mn_axis, fragment.size) + cursor.take(k_axis, fragment.shares)
            threads += [(0,) * self.rank] * fragment.repeats_operands
        for axis in self.parent.warp_order:
            threads += [(0,) * self.rank] * log2(warps[axis]) if axis == k_axis else cursor.take(axis, warps[axis])
        return register + cursor.rest(shape, (k_axis, mn_axis, *range(self.rank - 2))), threads


@record
class Linear(RegisterSpec):
    """A layout given by its bases: the coordinate of each register, lane and warp bit."""

    register: Bases
    lane: Bases
    warp: Bases

    def __post_init__(self) -> None:
        _check_bases(self.all_bases)

    @property
    def lanes(self) -> int:
        return 1 << len(self.lane)

    def check_lanes(self, lanes: int) -> None:
        if self.lanes != lanes:
            raise LayoutError(f"`lane` needs {log2(lanes)} bases, and has {len(self.lane)}")

    @property
    def all_bases(self) -> Bases:
        return self.register + self.lane + self.warp

    @property
    def rank(self) -> int:
        return len(self.lane[0])

    def _bases(self, shape: Shape) -> tuple[list[Coordinate], list[Coordinate]]:
        """As in Gluon, a smaller shape replicates and a larger one adds registers."""
        reach = [max(basis[axis] for basis in self.all_bases) for axis in range(self.rank)]
        more = [bit for bit in coordinate_bits(shape) if any(x > most for x, most in zip(bit, reach))]
        return [*self.register, *more], [*self.lane, *self.warp]


@record
class Swizzled(SharedSpec):
    """Row r has its groups of `vec` elements permuted by XOR with `r // per_phase % max_phase`."""

    vec: int
    per_phase: int
    max_phase: int
    order: Ints

    def __post_init__(self) -> None:
        _check_powers(vec=self.vec, per_phase=self.per_phase, max_phase=self.max_phase)
        _check_order(self.order)

    def _rank(self, shape: Shape) -> int:
        return len(self.order)

    def _bind(self, shape: Shape) -> SharedLayout:
        inner, rank = self.order[0], len(shape)
        atom, width = coordinate_bits(shape, [inner]), linear_part(shape[inner])
        for row in coordinate_bits(shape, self.order[1:2]):
            phase = max(row) // self.per_phase % self.max_phase
            atom.append(xor(row, unit(rank, inner, phase * self.vec % width)))
        return SharedLayout.of(shape, atom, self.order)


@record
class Nvmma(SharedSpec):
    """The swizzle that TMA writes and `wgmma` reads, over the last two axes. `transposed` makes columns contiguous."""

    swizzle_bytes: int
    element_bits: int
    transposed: bool = False

    def __post_init__(self) -> None:
        if self.swizzle_bytes not in (0, 32, 64, 128):
            raise LayoutError(f"`swizzle_bytes` is 0, 32, 64 or 128, not {self.swizzle_bytes}")
        if self.element_bits not in (8, 16, 32, 64):
            raise LayoutError(f"`element_bits` is 8, 16, 32 or 64, not {self.element_bits}")

    def _rank(self, shape: Shape) -> int:
        return 2 if self.swizzle_bytes else min(2, len(shape))

    def _bind(self, shape: Shape) -> SharedLayout:
        if len(shape) < 2:
            return SharedLayout.row_major(shape)
        inner, outer = (0, 1) if self.transposed else (1, 0)
        element_bytes, width_bytes = self.element_bits // 8, self.swizzle_bytes or CHUNK_BYTES
        if self.swizzle_bytes and shape[inner] * element_bytes % width_bytes:
            raise LayoutError(f"rows of {shape[inner] * element_bytes} bytes are not a multiple of {width_bytes}")
        if not all(map(is_power_of_two, shape)):
            if self.swizzle_bytes:
                return hardware_layout(shape, inner, outer, width_bytes, element_bytes)
            return SharedLayout.of(shape, (), (inner, outer))
        if self.swizzle_bytes:
            atom = hardware_atom(shape, inner, outer, width_bytes, element_bytes)
            atom += [bit for bit in coordinate_bits(shape, [outer])[3:] if max(bit) < _BOX_SIDE]
        else:
            atom = [bit for bit in coordinate_bits(shape, (inner, outer)) if max(bit) < _BOX_SIDE]
        return SharedLayout.of(shape, atom, (0, 1))


@record
class Padded(SharedSpec):
    """An unswizzled layout. For each [interval, pad] of `padding`, `pad` unused elements follow every `interval`."""

    padding: Padding
    order: Ints

    def __post_init__(self) -> None:
        _check_padding(self.padding)
        _check_order(self.order)

    def _rank(self, shape: Shape) -> int:
        return len(self.order)

    def _bind(self, shape: Shape) -> SharedLayout:
        return SharedLayout.of(shape, (), self.order, tuple(sorted(self.padding)))


@record
class SharedLinear(SharedSpec):
    """A layout given by the coordinate of each offset bit. That atom repeats along `order`, by default row-major."""

    offset: Bases
    order: Ints = ()
    padding: Padding = ()

    def __post_init__(self) -> None:
        _check_bases((*self.offset, self.order) if self.order else self.offset)
        _check_padding(self.padding)
        if self.order:
            _check_order(self.order)

    def _rank(self, shape: Shape) -> int:
        return len(self.offset[0] if self.offset else self.order or shape)

    def _bind(self, shape: Shape) -> SharedLayout:
        order = self.order or reversed(range(len(shape)))
        return SharedLayout.of(shape, self.offset, order, tuple(sorted(self.padding)))


@record
class TmemSpec(Spec):
    """A matrix in tensor memory, cut into blocks. `col_stride` is the distance between elements of a row."""

    block: Ints
    col_stride: int = 1

    def __post_init__(self) -> None:
        _check_powers(col_stride=self.col_stride)
        tall = len(self.block) == 2 and self.block[0] in (HALF_ROWS, FULL_ROWS) and self.block[1] > 0
        if not tall and self.block != SCALE_BLOCK:
            raise LayoutError(f"`block` is [128, n], [64, n] or, for block scales, [32, 4], not {show(self.block)}")

    def bind(self, shape: Shape, element_bytes: int) -> TmemLayout:
        return TmemLayout.of(shape, element_bytes, (self.block[0], self.block[1]), self.col_stride)


CONSTRUCTORS: dict[str, type[Spec]] = {
    "blocked": Blocked,
    "sliced": Sliced,
    "mma_layout": MmaLayout,
    "mfma_layout": MfmaLayout,
    "wmma_layout": WmmaLayout,
    "dot_operand": DotOperand,
    "linear": Linear,
    "swizzled": Swizzled,
    "nvmma": Nvmma,
    "padded": Padded,
    "shared_linear": SharedLinear,
    "tmem_layout": TmemSpec,
}
