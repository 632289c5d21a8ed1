"""How a tile in registers is read from or written to a window of shared memory, and at what cost."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from functools import lru_cache, reduce
from itertools import takewhile
from math import gcd
from operator import or_

from tilewright.lang.records import record
from tilewright.layouts.banks import Banks
from tilewright.layouts.gf2 import combinations, combine
from tilewright.layouts.instructions.nvidia.fragments import WARP_LANES
from tilewright.layouts.memory import CHUNK_BYTES, SharedLayout
from tilewright.layouts.registers import REGISTER_BYTES, Bases, RegisterLayout
from tilewright.layouts.shapes import Coordinate, Shape, log2, next_power_of_two, powers_below, unit, xor

_MATRIX_BYTES = 8 * CHUNK_BYTES
"""`ldmatrix` moves eight rows of 16 bytes in each wavefront (PTX manual, "ldmatrix")."""


@record
class Window:
    """A box-shaped part of a buffer. Its origin is a run-time value, of which only the alignment is known."""

    layout: SharedLayout
    element_bytes: int
    shape: Shape
    axes: tuple[int | None, ...]
    """For each axis of the buffer, the axis of the box that runs along it, or None if a scalar indexes it."""
    multiples: tuple[int, ...]
    """For each axis of the buffer, a power of two that divides the origin."""

    @staticmethod
    def whole(layout: SharedLayout, element_bytes: int) -> Window:
        multiples = tuple(map(next_power_of_two, layout.shape))
        return Window(layout, element_bytes, layout.shape, tuple(range(len(layout.shape))), multiples)

    def in_buffer(self, coordinate: Coordinate) -> Coordinate:
        return tuple(0 if axis is None else coordinate[axis] for axis in self.axes)

    def offset_bytes(self, coordinate: Coordinate) -> int:
        """Where an element lies when the origin is zero."""
        return self.layout.offset(self.in_buffer(coordinate)) * self.element_bytes

    def is_aligned(self, dimension: int) -> bool:
        """Whether adding the origin along a buffer axis never carries into or out of the swizzle atom's bits."""
        axis = self.axes[dimension]
        return axis is None or self.multiples[dimension] >= min(self.shape[axis], self.layout.atom_shape[dimension])


class Instruction(Enum):
    VECTOR = "vector"
    MATRIX = "matrix"
    """`ldmatrix` or `stmatrix`."""
    TRANSPOSED_MATRIX = "transposed matrix"
    BROADCAST = "broadcast"
    """Four neighbouring lanes load the same vector, and each keeps one byte of every word: lane 0 the first."""


@record
class SharedAccess:
    instruction: Instruction
    group: Bases
    """The register bases that one instruction moves, in the order of its operands."""
    lanes: Bases
    """The lane bases of the addresses that the lanes supply. For `ldmatrix`, they differ from those of the data."""
    count: int
    """Instructions per thread."""
    conflicts: int
    """How many times bank conflicts make each wavefront replay: 0 is conflict-free, and 7 is an eight-way conflict."""
    wavefronts: int
    """The wavefronts of one instruction, replays included."""

    @property
    def cost(self) -> int:
        return self.count * (1 + self.wavefronts)

    def width_bytes(self, element_bytes: int) -> int:
        """What one instruction moves for each thread, with any bytes that the thread drops."""
        return (REGISTER_BYTES if self.instruction is Instruction.BROADCAST else element_bytes) << len(self.group)

    def part_of(self, vector: Bases) -> Bases:
        """The first bases of a vector, as far as one instruction moves them in that order."""
        return tuple(ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(vector, self.group)))

    def groups(self, layout: RegisterLayout) -> list[list[int]]:
        return register_groups(layout, self.group)


def register_groups(layout: RegisterLayout, group: Sequence[Coordinate]) -> list[list[int]]:
    """All the registers, split into the sets that differ only by the given register bases."""
    steps = [layout.unpack(vector) for vector in combinations(map(layout.pack, group))]
    groups, seen = [], set[int]()
    for register, first in enumerate(layout.held):
        if register not in seen:
            groups.append([layout.register_at[xor(first, step)] for step in steps])
            seen.update(groups[-1])
    return groups


@lru_cache(maxsize=4096)
def plan_shared_access(
    layout: RegisterLayout, window: Window, banks: Banks, matrices: bool, broadcasts: bool = False
) -> SharedAccess:
    """The cheapest plan. `matrices` allows `ldmatrix` or `stmatrix`, which need every lane to take part.

    `broadcasts` lets a thread read its neighbours' elements with its own, so it is only for a load with no mask.
    """
    plans = [_vectors(layout, window, banks)]
    if broadcasts and window.element_bytes == 1 and (plan := _broadcasts(layout, window, banks)):
        plans.append(plan)
    fits_chip = banks.has_ldmatrix and layout.lanes == WARP_LANES and banks.line_bytes == _MATRIX_BYTES
    if matrices and fits_chip and layout.is_permutation and window.element_bytes <= REGISTER_BYTES:
        plans += filter(None, (_matrices(layout, window, banks, transposed) for transposed in (False, True)))
    return min(plans, key=lambda plan: plan.cost)


def bank_conflicts(layout: RegisterLayout, shared: SharedLayout, element_bytes: int, banks: Banks) -> int:
    """The bank conflicts of plain `ld.shared` and `st.shared`, with the widest possible vector."""
    return _vectors(layout, Window.whole(shared, element_bytes), banks).conflicts


def first_wavefront(
    layout: RegisterLayout, shared: SharedLayout, element_bytes: int, banks: Banks
) -> tuple[list[int], list[Coordinate]]:
    """For a plain vector access: the lanes that the first wavefront serves, and the elements that they read."""
    plan = _vectors(layout, Window.whole(shared, element_bytes), banks)
    masks = banks.lane_masks(plan.width_bytes(element_bytes), layout.lanes)
    vectors = combinations(map(layout.pack, (*plan.group, *lane_steps(layout, masks))))
    return sorted(combinations(masks)), list(map(layout.unpack, vectors))


def lane_steps(layout: RegisterLayout, masks: Sequence[int]) -> list[Coordinate]:
    """For each mask, how the coordinates of two lanes differ if their numbers differ by it."""
    lanes = [layout.pack(basis) for basis in layout.lane]
    return [layout.unpack(combine(lanes, mask)) for mask in masks]


def _is_run(layout: RegisterLayout, window: Window, run: Sequence[Coordinate]) -> bool:
    """Whether these bases address consecutive, aligned elements, for every value of the other bases and the origin."""
    count, shared = 1 << len(run), window.layout
    if [window.offset_bytes(basis) for basis in run] != [window.element_bytes << i for i in range(len(run))]:
        return False
    others = [basis for basis in layout.register + layout.threads if basis not in run]
    if len(others) + len(run) < len(layout.register + layout.threads):
        return False  # A basis of the run occurs twice in the layout.
    granule = gcd(*(number for pair in shared.padding for number in pair))
    for dimension, axis in enumerate(window.axes):
        used = 0 if axis is None else reduce(or_, (basis[axis] for basis in run), 0)
        reach = next_power_of_two(used + 1)
        if window.multiples[dimension] < reach or (axis is not None and any(b[axis] & used for b in others)):
            return False
        skipped = [unit(len(shared.shape), dimension, step) for step in powers_below(reach) if not step & used]
        granule = gcd(granule, shared.granule(dimension, reach), *(sum(shared.split_offset(at)) for at in skipped))
    return granule % count == 0


def _longest_run(layout: RegisterLayout, window: Window, first: Bases = ()) -> Bases:
    """The register bases that continue a run of the `first` bases, as far as a vector goes."""
    at_offset = {window.offset_bytes(basis): basis for basis in layout.register}
    group: list[Coordinate] = []
    for offset in powers_below(CHUNK_BYTES, window.element_bytes << len(first)):
        if offset not in at_offset:
            break
        group.append(at_offset[offset])
    while group and not _is_run(layout, window, [*first, *group]):
        group.pop()
    return tuple(group)


def _vectors(layout: RegisterLayout, window: Window, banks: Banks) -> SharedAccess:
    group = _longest_run(layout, window)
    width = max(banks.width_bytes, window.element_bytes << len(group))
    masks = banks.lane_masks(width, layout.lanes)
    conflicts = _conflicts(layout, window, banks, lane_steps(layout, masks), width)
    count = layout.size >> len(group)
    wavefronts = (layout.lanes >> len(masks)) * (1 + conflicts)
    return SharedAccess(Instruction.VECTOR, group, layout.lane, count, conflicts, wavefronts)


def _broadcasts(layout: RegisterLayout, window: Window, banks: Banks) -> SharedAccess | None:
    """Plans a load of bytes where four lanes share each word, as they do in an MMA operand of packed 4-bit numbers."""
    quad = layout.lane[:2]
    if not layout.is_permutation or not (group := _longest_run(layout, window, quad)):
        return None
    addressed, width = (*[(0,) * len(layout.shape)] * len(quad), *layout.lane[2:]), REGISTER_BYTES << len(group)
    # Where neighbouring lanes give one address, NVIDIA's wavefront serves twice as many of them.
    lanes = min(layout.lanes, (1 + banks.has_ldmatrix) * banks.line_bytes // width)
    conflicts = _conflicts(layout, window, banks, addressed[: log2(lanes)], width)
    wavefronts = layout.lanes // lanes * (1 + conflicts)
    return SharedAccess(Instruction.BROADCAST, group, addressed, layout.size >> len(group), conflicts, wavefronts)


def _matrices(layout: RegisterLayout, window: Window, banks: Banks, transposed: bool) -> SharedAccess | None:
    """Plans `ldmatrix` or `stmatrix`. A matrix is eight rows of 16 bytes, and one 32-bit word in each lane."""
    if transposed:
        if window.element_bytes != 2 or not layout.register or not _is_run(layout, window, layout.lane[2:]):
            return None
        # Matrix instructions want each word to hold neighbours along the axis that the first lanes continue.
        neighbours = [basis for basis in layout.register if tuple(2 * x for x in basis) == layout.lane[0]]
        choices = [*neighbours, layout.register[0], min(layout.register, key=window.offset_bytes)]
        word = [
            min(choices, key=lambda basis: _conflicts(layout, window, banks, [basis, *layout.lane[:2]], CHUNK_BYTES))
        ]
        row, rows = list(layout.lane[2:]), [*word, *layout.lane[:2]]
    else:
        at_offset = {window.offset_bytes(basis): basis for basis in layout.register}
        word = [at_offset.get(offset, ()) for offset in powers_below(REGISTER_BYTES, window.element_bytes)]
        row, rows = [*word, *layout.lane[:2]], list(layout.lane[2:])
    if () in word or not _is_run(layout, window, row):
        return None
    # The lowest bit of each axis in turn is the order of the operands of `mma`, so no register has to be moved.
    spare = [basis for basis in layout.register if basis not in word]
    lowest = [next((basis for basis in spare if basis[axis]), None) for axis in range(len(layout.shape))]
    matrices = list(dict.fromkeys(filter(None, (*lowest, *spare))))[:2]
    lanes = (*rows, *matrices, *[(0,) * len(layout.shape)] * (2 - len(matrices)))
    conflicts = _conflicts(layout, window, banks, rows, CHUNK_BYTES)
    kind, group = Instruction.TRANSPOSED_MATRIX if transposed else Instruction.MATRIX, (*word, *matrices)
    return SharedAccess(kind, group, lanes, layout.size >> len(group), conflicts, (1 + conflicts) << len(matrices))


def _conflicts(
    layout: RegisterLayout, window: Window, banks: Banks, lanes: Sequence[Coordinate], width_bytes: int
) -> int:
    """The bank conflicts of one wavefront, in which each of the lanes accesses `width_bytes`."""
    starts = {window.offset_bytes(layout.unpack(vector)) for vector in combinations(map(layout.pack, lanes))}
    return banks.ways(start + i for start in starts for i in range(0, width_bytes, banks.width_bytes)) - 1
