"""How warps move a tile to and from tensor memory (PTX manual, "Matrix fragments for shape .32x32b").

An instruction's shape fixes the address that each lane bit of a warp adds, and the first two warp bits must pick the
quarter of the lanes. Whatever else a layout spreads over warps moves the instruction's address. A thread's own
elements are gathered into words, and the words into the longest runs that one instruction moves.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from tilewright.lang.records import record
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Coordinate, LayoutError, coordinate_bits, log2, powers_below, show
from tilewright.layouts.tensor_memory import COLUMN_BYTES, HALF_QUARTER, LANE, QUARTER_LANES, TmemWindow

Cell = tuple[int, int]
"""A lane of tensor memory, and the index of a word within it."""
QUARTERS = 4
_MOST_WORDS = 64
"""The most words that one instruction moves. The hardware takes 128, but that needs too many adjacent registers."""


@record
class _Shape:
    lanes: tuple[Cell, ...]
    """What each lane bit of the warp adds. `16x32bx2` takes the last from an operand."""
    registers: tuple[Cell, ...]
    """What each bit of a register's number adds, within one repeat."""
    words: int
    """The width in words of one repetition of the shape, as counted by `.x1`, `.x2` and so on."""


_LOW_ROWS = ((1, 0), (2, 0), (4, 0))
_SHAPES = {
    "32x32b": _Shape((*_LOW_ROWS, (8, 0), (16, 0)), (), 1),
    "16x64b": _Shape(((8, 0), (0, 1), *_LOW_ROWS), (), 2),
    "16x128b": _Shape(((0, 1), (0, 2), *_LOW_ROWS), ((8, 0),), 4),
    "16x256b": _Shape(((0, 2), (0, 4), *_LOW_ROWS), ((0, 1), (8, 0)), 8),
    "16x32bx2": _Shape((*_LOW_ROWS, (8, 0)), (), 1),
}
SPLIT_N = "32x32b_splitn"
VARIANTS = ("32x32b", "16x256b", "16x128b", "16x64b", SPLIT_N)
"""What users can ask for. `32x32b` becomes `16x32bx2` where a block leaves half of each quarter unused."""

Word = tuple[int | None, ...]
"""The register that holds each element-sized part of 32 bits, the low ones first. None stands for padding."""


@record
class TmemAccess:
    shape: str
    packed: bool
    """Whether each word packs the low halves of two columns (`.pack::16b`)."""
    half_columns: int | None
    """For `16x32bx2`, how far the second 16 threads are from the first."""
    warp_addresses: tuple[int, ...]
    """What each warp bit adds to the address."""
    steps: tuple[tuple[int, int, tuple[Word, ...]], ...]
    """For each instruction: its address, its count of repeats, and its words."""

    @property
    def cost(self) -> int:
        """The 16-lane shapes move half as much in a cycle."""
        words = sum(len(words) for _, _, words in self.steps)
        return 4 * len(self.steps) + words // (8 if self.shape == "32x32b" else 4)


def _can_pack(window: TmemWindow) -> bool:
    return (window.layout.element_bytes, window.layout.col_stride) == (2, 2)


def register_layout(window: TmemWindow, warps: int, variant: str) -> RegisterLayout:
    """The register layout, the same as Gluon's, in which `warps` warps move the window with this variant."""
    if warps % QUARTERS:
        raise LayoutError(f"it takes a multiple of {QUARTERS} warps to reach all the lanes")
    if variant == "16x32bx2":
        raise LayoutError("`16x32bx2` cannot be asked for: `32x32b` uses it where a block has 64 rows")
    shape, nothing = _SHAPES[variant.removesuffix("_splitn")], (0, 0)
    bits = {int(window.addresses[bit]): bit for bit in coordinate_bits(window.shape)}
    columns = [bits[address] for address in sorted(bits) if address < LANE]
    in_word = sum(address < COLUMN_BYTES for address in bits) + (_can_pack(window) and bool(columns))
    register, columns = columns[:in_word], columns[in_word:]
    if 1 << len(columns) < shape.words:
        raise LayoutError(f"`{variant}` moves {shape.words} words of each row, and a row has {1 << len(columns)}")

    def basis(cell: Cell) -> Coordinate:
        return columns[log2(cell[1])] if cell[1] else bits.get(cell[0] * LANE, nothing)

    register, lane = register + list(map(basis, shape.registers)), list(map(basis, shape.lanes))
    warp, rest = [basis((QUARTER_LANES, 0)), basis((2 * QUARTER_LANES, 0))], columns[log2(shape.words) :]
    upper = [] if shape.words == 1 or basis((HALF_QUARTER, 0)) == nothing else [basis((HALF_QUARTER, 0))]
    if warps > QUARTERS:
        warp, upper = warp + upper, []
    spare = log2(warps) - len(warp)
    kept = max(0, len(rest) - spare)
    warp, rest = warp + [*rest[kept:], *[nothing] * spare][:spare], rest[:kept]
    if shape.words == 1 and lane[-1] == nothing and rest:
        lane[-1] = rest.pop()
    register += rest + upper
    if variant == SPLIT_N:
        _hold_both_halves(window, register, lane, warp)
    return RegisterLayout.of(window.shape, register, lane + warp, 1 << len(lane))


def _hold_both_halves(
    window: TmemWindow, register: list[Coordinate], lane: list[Coordinate], warp: list[Coordinate]
) -> None:
    """Swaps bases so that each thread holds matching elements of the left and right halves of the columns."""
    half = (0, window.shape[1] // 2)
    if half in register:
        return
    if not register and lane[-1] == half:
        register.append(half)
        lane[-1] = (0, 0)
        return
    holder = lane if half in lane else warp if half in warp[2:] else None
    if holder is None or window.layout.element_bytes << len(register) <= COLUMN_BYTES:
        raise LayoutError("no thread has a whole word of both halves of the columns")
    holder[holder.index(half)], register[-1] = register[-1], half


def workable_layouts(window: TmemWindow, warps: int) -> dict[str, RegisterLayout]:
    """The register layout of each variant that can move the window, in order of preference."""
    found = {}
    for variant in VARIANTS:
        try:
            plan_tmem_access(layout := register_layout(window, warps, variant).canonical(), window)
        except LayoutError:
            continue
        found[variant] = layout
    return found


@lru_cache(maxsize=1024)
def plan_tmem_access(layout: RegisterLayout, window: TmemWindow) -> TmemAccess:
    """Raises `LayoutError` if no instruction gives the threads these elements."""
    window.check_origin(COLUMN_BYTES)
    table = window.addresses
    quarters = [0, 0] if window.layout.is_replicated else [QUARTER_LANES * LANE, 2 * QUARTER_LANES * LANE]
    lanes, warps = ([int(table[basis]) for basis in bases] for bases in (layout.lane, layout.warp))
    if warps[:2] != quarters:
        raise LayoutError("warp `w` can reach only the 32 lanes from `32 * (w % 4)`")
    held = np.array(layout.held)
    mine = table[held[:, 0], held[:, 1]]
    origins = np.array([layout.origin(thread) for thread in range(layout.lanes * layout.warps)])
    everyone = held[None] ^ origins[:, None]
    adds_up = table[everyone[..., 0], everyone[..., 1]] == table[origins[:, 0], origins[:, 1]][:, None] + mine
    if not layout.is_permutation or not adds_up.all():
        raise LayoutError("the threads' elements are not all at the same offsets from their first")
    for name, shape in _SHAPES.items():
        for packed in (True, False)[not _can_pack(window) :]:
            word_bytes = COLUMN_BYTES << packed
            wanted, split = [lane * LANE + word * word_bytes for lane, word in shape.lanes], lanes[len(shape.lanes) :]
            free = 0 if name == "32x32b" else HALF_QUARTER * LANE
            moves = [*warps[2:], window.origin_bits]
            if lanes[: len(wanted)] != wanted or any(x & ~free >= LANE or x % COLUMN_BYTES for x in moves):
                continue
            if any(not 0 < x < LANE or x % COLUMN_BYTES for x in split):
                continue
            if steps := tuple(_steps(_words(mine.tolist(), window, word_bytes), shape, word_bytes, free)):
                warp_addresses = (QUARTER_LANES * LANE, 2 * QUARTER_LANES * LANE, *warps[2:])
                return TmemAccess(name, packed, split[0] // COLUMN_BYTES if split else None, warp_addresses, steps)
    raise LayoutError(f"no instruction gives the lanes of a warp the bases {show(layout.lane)} and whole words")


def _words(addresses: list[int], window: TmemWindow, word_bytes: int) -> dict[int, Word]:
    """A thread's words, keyed by address. Empty if it holds only part of a word, as a store would clobber the rest."""
    size, spacing = window.layout.element_bytes, word_bytes // COLUMN_BYTES
    words: dict[int, list[int | None]] = {}
    for register, address in enumerate(addresses):
        word = words.setdefault(address - address % word_bytes, [None] * (COLUMN_BYTES // size))
        word[address % word_bytes // spacing // size] = register
    is_whole = len(addresses) * window.layout.pitch_bytes == len(words) * word_bytes
    return {address: tuple(word) for address, word in words.items()} if is_whole else {}


def _steps(
    words: dict[int, Word], shape: _Shape, word_bytes: int, free: int
) -> Iterator[tuple[int, int, tuple[Word, ...]]]:
    """Yields the instructions of this shape that move exactly these words, or nothing if there are none."""
    repeat = [0]
    for lane, word in shape.registers:
        repeat += [address + lane * LANE + word * word_bytes for address in repeat]
    steps = []
    while words:
        first = min(words)
        runs = (
            [first + i * shape.words * word_bytes + address for i in range(count) for address in repeat]
            for count in reversed(powers_below(2 * _MOST_WORDS // len(repeat)))
        )
        run = next((run for run in runs if all(address in words for address in run)), None)
        if run is None or first & ~free >= LANE:
            return
        steps.append((first, len(run) // len(repeat), tuple(map(words.pop, run))))
    yield from steps
