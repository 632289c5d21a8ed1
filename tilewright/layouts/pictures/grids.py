"""The content of a picture, shared by the text and SVG renderers: a label and a colour for each element."""

from __future__ import annotations

import colorsys
from dataclasses import dataclass
from math import prod

import numpy as np

from tilewright.layouts.banks import Banks
from tilewright.layouts.memory import CHUNK_BYTES, SharedLayout
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import LayoutError, Shape, linear_part
from tilewright.layouts.shared_access import first_wavefront
from tilewright.layouts.tensor_memory import COLUMN_BYTES, LANE, QUARTER_LANES, TmemLayout

_DEGREES = (212, 32, 135, 345, 265, 55, 178, 305)
HUES = len(_DEGREES)
_ROW_CELLS = 32
"""A tile with one axis is wrapped into rows of this many, or fewer if those would not be even."""


def colour(hue: int, shade: int) -> tuple[int, int, int]:
    """An RGB colour that is light enough to carry black text."""
    red, green, blue = colorsys.hls_to_rgb(_DEGREES[hue] / 360, (0.88, 0.77)[shade], 0.72)
    return round(255 * red), round(255 * green), round(255 * blue)


@dataclass(frozen=True)
class Grid:
    """Each array is a matrix of cells. The last axis of the shape runs across, and all the others run down."""

    shape: Shape
    numbers: tuple[np.ndarray, ...]
    """The parts of each label."""
    hues: np.ndarray
    shades: np.ndarray
    owners: np.ndarray
    """The thread, chunk or word that each cell belongs to. No border is drawn between cells with one owner."""
    legend: tuple[str, ...]
    key: tuple[str, ...]
    """What each hue stands for."""
    marked: np.ndarray | None = None

    def label(self, row: int, column: int) -> str:
        return ":".join(str(part[row, column]) for part in self.numbers)

    def row_name(self, row: int) -> str:
        if len(self.shape) < 2:
            return str(row * self.hues.shape[1])
        return ",".join(map(str, np.unravel_index(row, self.shape[:-1])))


def of_registers(layout: RegisterLayout, thread: int | None = None) -> Grid:
    shape, count = layout.shape, layout.lanes * layout.warps
    if thread is not None and not 0 <= thread < count:
        raise LayoutError(f"there is no thread {thread}; the layout has threads 0 to {count - 1}")
    held = np.array(layout.held, np.int64).reshape(layout.size, len(shape))

    def places(number: int) -> np.ndarray:
        return np.ravel_multi_index(tuple((held ^ layout.origin(number)).T), shape) if shape else np.zeros(1, int)

    threads, registers = np.zeros((2, prod(shape)), np.int64)
    for number in range(count):
        if not number & layout.replica_bits:
            at = places(number)
            threads[at], registers[at] = number, np.arange(layout.size)
    legend = [f"Each cell is thread:register. There are {count} threads, and each holds {layout.size}."]
    if copies := [1 << i for i in range(len(layout.threads)) if layout.replica_bits >> i & 1]:
        bits = f"any sum of {', '.join(map(str, copies))}" if copies[1:] else copies[0]
        legend.append(f"{1 << len(copies)} threads hold each element: the one shown, and that plus {bits}.")
        if not layout.is_permutation:
            legend[-1] = f"{1 << len(copies)} threads hold each element, and the first is shown."
    marked = None
    if thread is not None:
        marked = np.zeros(prod(shape), bool)
        marked[places(thread)] = True
        legend.append(
            f"Marked: what thread {thread} holds (lane {thread % layout.lanes} of warp {thread // layout.lanes})."
        )
    lanes, warps = threads % layout.lanes, threads // layout.lanes
    if warps.any():
        hues, key = warps % HUES, [_series("warp", hue, layout.warps) for hue in range(min(HUES, layout.warps))]
    else:
        hues, key = _in_groups("lanes", lanes, layout.lanes)
    return _grid(shape, (threads, registers), hues, _checkered(threads, shape), threads, legend, key, marked)


def of_shared(layout: SharedLayout, element_bytes: int, banks: Banks, access: RegisterLayout | None = None) -> Grid:
    addresses, marked = layout.offsets() * element_bytes, None
    numbers = addresses // banks.width_bytes % banks.count
    legend = [f"Each cell is the bank of a{'n' * (element_bytes == 1)} {8 * element_bytes}-bit element."]
    if access:
        lanes, elements = first_wavefront(access, layout, element_bytes, banks)
        marked = np.zeros(layout.shape, bool)
        marked[tuple(np.array(elements).T)] = True
        ways = banks.ways(addresses[marked].tolist())
        verdict = f"{ways}-way conflicts" if ways > 1 else "no conflict"
        firsts, lasts = ([x for x in lanes if x + step not in lanes] for step in (-1, 1))
        runs = ", ".join(f"{first}-{last}" for first, last in zip(firsts, lasts))
        legend.append(f"Marked: what lanes {runs} ask for at once, with {verdict}.")
    hues, key = _in_groups("banks", numbers, banks.count)
    return _grid(layout.shape, (numbers,), hues, np.ones_like(hues), addresses // CHUNK_BYTES, legend, key, marked)


def of_tensor_memory(layout: TmemLayout) -> Grid:
    addresses = layout.addresses()
    lanes, columns = addresses // LANE, addresses % LANE // COLUMN_BYTES
    legend = [f"Each cell is lane:column of tensor memory. The buffer takes {layout.columns} columns."]
    if layout.is_replicated:
        legend.append("Each quarter of the lanes holds a copy, and the first is shown.")
    key = [f"lanes {QUARTER_LANES * i}-{QUARTER_LANES * (i + 1) - 1} (warp {i})" for i in range(4)]
    cells = addresses // COLUMN_BYTES
    return _grid(layout.shape, (lanes, columns), lanes // QUARTER_LANES, lanes % 2, cells, legend, key, None)


def _in_groups(noun: str, numbers: np.ndarray, count: int) -> tuple[np.ndarray, list[str]]:
    """Splits `count` lanes or banks evenly among the hues. Returns the hue of each number, and the key."""
    size = max(1, count // HUES)
    return numbers // size, [f"{noun} {first}-{first + size - 1}" for first in range(0, count, size)]


def _series(noun: str, first: int, count: int) -> str:
    return f"{noun} {first}" if first + HUES >= count else f"{noun}s {first}, {first + HUES}.."


def _matrix(array: np.ndarray, shape: Shape) -> np.ndarray:
    if len(shape) > 1:
        return array.reshape(-1, shape[-1])
    size = prod(shape)
    return array.reshape(-1, size if size <= _ROW_CELLS else min(_ROW_CELLS, max(linear_part(size), 1)))


def _checkered(owners: np.ndarray, shape: Shape) -> np.ndarray:
    """A shade for each cell. It flips where the owner changes along the first row or column, so neighbours differ."""
    cells = _matrix(owners, shape)
    down, across = (np.cumsum(np.diff(line, prepend=line[0]) != 0) for line in (cells[:, 0], cells[0]))
    return (down[:, None] + across) % 2


def _grid(
    shape: Shape,
    numbers: tuple[np.ndarray, ...],
    hues: np.ndarray,
    shades: np.ndarray,
    owners: np.ndarray,
    legend: list[str],
    key: list[str],
    marked: np.ndarray | None,
) -> Grid:
    hues, shades, owners, *parts = (_matrix(array, shape) for array in (hues, shades, owners, *numbers))
    marks = None if marked is None else _matrix(marked, shape)
    return Grid(shape, tuple(parts), hues, shades, owners, tuple(legend), tuple(key), marks)
