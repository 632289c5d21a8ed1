"""Hypothesis strategies for shapes, layouts and windows, and what a layout means, worked out element by element."""

from itertools import product
from math import prod

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from tilewright.layouts import specs
from tilewright.layouts.banks import Banks
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import coordinate_bits, linear_part, next_power_of_two, xor
from tilewright.layouts.shared_access import Window

LANES = st.sampled_from([32, 32, 64])
BANKS = st.sampled_from([Banks(32, 4), Banks(32, 4), Banks(64, 4), Banks(16, 4), Banks(32, 8)])
NVIDIA_BANKS = Banks(32, 4)
WARPS = st.sampled_from([1, 2, 4, 8])
ELEMENT_BYTES = st.sampled_from([1, 2, 4, 8])


def more_examples(factor):
    return settings(max_examples=settings().max_examples * factor)


@st.composite
def shapes(draw, rank=None, most_bits=10):
    rank = rank or draw(st.integers(1, 3))
    extents = [1] * rank
    for axis in draw(st.lists(st.integers(0, rank - 1), min_size=draw(st.integers(0, most_bits)), max_size=most_bits)):
        extents[axis] *= 2
    odd = [draw(st.sampled_from([1, 1, 1, 3, 5])) for _ in extents]
    return tuple(n * m for n, m in zip(extents, odd if prod(odd) <= 15 else [3] + [1] * rank))


@st.composite
def register_layouts(draw, shape=None, warps=None, permutation=None, lanes=32):
    """Any order of bits, or row-major ones with a few moved, so that vectors and matrices are common."""
    shape, warps = shape or draw(shapes()), warps or draw(WARPS)
    bits = coordinate_bits(shape, draw(st.permutations(range(len(shape)))))
    if draw(st.booleans()):
        bits = draw(st.permutations(bits))
    vector, count = draw(st.integers(0, min(4, len(bits)))), (lanes * warps).bit_length() - 1
    register, rest = list(bits[:vector]), list(bits[vector:])
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        rest.insert(draw(st.integers(0, count)), (0,) * len(shape))
    rest += [(0,) * len(shape)] * (count - len(rest))
    bases = rest + register
    if not (draw(st.booleans()) if permutation is None else permutation):
        indices = st.integers(0, len(bases) - 1)
        for i, j in draw(st.lists(st.tuples(indices, indices), min_size=1, max_size=3)):
            bases[i] = bases[i] if i == j else xor(bases[i], bases[j])
    return RegisterLayout.of(shape, bases[count:], bases[:count], lanes).canonical()


def layouts_of_any_width(**options):
    return LANES.flatmap(lambda lanes: register_layouts(lanes=lanes, **options))


@st.composite
def layout_pairs(draw):
    """Unrelated layouts, or ones that differ by a few swaps, so that every route is common."""
    shape, warps, lanes = draw(shapes()), draw(WARPS), draw(LANES)
    source = draw(register_layouts(shape, warps, lanes=lanes))
    if draw(st.booleans()):
        return source, draw(register_layouts(shape, warps, lanes=lanes))
    bases, count = [*source.register, *source.threads], len(source.register)
    indices = st.integers(0, count + len(source.lane) - 1)
    for i, j, mix in draw(st.lists(st.tuples(indices, indices, st.booleans()), max_size=3)):
        bases[i], bases[j] = xor(bases[i], bases[j]) if mix and i != j else bases[j], bases[j if mix else i]
    return source, RegisterLayout.of(shape, bases[:count], bases[count:], lanes).canonical()


@st.composite
def shared_layouts(draw, shape, element_bytes=2):
    order = tuple(draw(st.permutations(range(len(shape)))) if draw(st.booleans()) else range(len(shape))[::-1])
    powers, kind = st.sampled_from([1, 2, 4, 8, 16]), draw(st.sampled_from(["swizzled", "padded", "nvmma", "linear"]))
    if kind == "swizzled":
        return specs.Swizzled(draw(powers), draw(powers), draw(powers), order).bind(shape)
    if kind == "padded":
        pairs = st.tuples(st.sampled_from([4, 16, 32, 64]), powers)
        return specs.Padded(tuple(draw(st.lists(pairs, max_size=2))), order).bind(shape)
    if kind == "nvmma" and len(shape) > 1:
        transposed = draw(st.booleans())
        widths = [width for width in (128, 64, 32) if shape[-1 - transposed] * element_bytes % width == 0]
        return specs.Nvmma(draw(st.sampled_from([*widths, 0])), 8 * element_bytes, transposed).bind(shape)
    atom = coordinate_bits(shape, order)
    atom = atom[: draw(st.integers(0, len(atom)))]
    for _ in range(draw(st.integers(0, 3)) if len(atom) > 1 else 0):
        i, j = draw(st.permutations(range(len(atom))))[:2]
        atom[i], atom[j] = (xor(atom[i], atom[j]), atom[j]) if draw(st.booleans()) else (atom[j], atom[i])
    return SharedLayout.of(shape, atom, order)


@st.composite
def windows(draw, shape, element_bytes, layouts=shared_layouts):
    """A box of this shape in a buffer that may be larger, transposed or a ring; and an origin that it allows."""
    axes = list(draw(st.permutations(range(len(shape)))) if draw(st.booleans()) else range(len(shape)))
    extents = [draw(st.sampled_from([n, n, 2 * n, 3 * linear_part(n) * 2])) for n in (shape[axis] for axis in axes)]
    if draw(st.booleans()):
        at = draw(st.sampled_from([0, 0, len(axes)]))
        axes.insert(at, None)
        extents.insert(at, draw(st.integers(2, 3)))
    origin, multiples = [], []
    for axis, extent in zip(axes, extents):
        top = next_power_of_two(extent)
        multiples.append(max(1, top >> draw(st.sampled_from([0, 1, 1, 2, 3, 4, 10]))))
        origin.append(draw(st.sampled_from(range(0, extent - (1 if axis is None else shape[axis]) + 1, multiples[-1]))))
    layout = draw(layouts(tuple(extents), element_bytes))
    return Window(layout, element_bytes, shape, tuple(axes), tuple(multiples)), tuple(origin)


def span(bases, rank):
    """The coordinate of every index, as an array."""
    total = np.zeros((1, rank), np.int64)
    for basis in bases:
        total = np.concatenate([total, total ^ np.array(basis, np.int64)])
    return total


def coordinates(layout, threads=None):
    """Indexed by thread, register and axis."""
    rank = len(layout.shape)
    repeats = np.array(list(product(*(range(0, n, n & -n) for n in layout.shape))), np.int64)
    linear = span(threads or layout.threads, rank)[:, None] ^ span(layout.register, rank)[None]
    return (repeats[None, :, None] + linear[:, None]).reshape(len(linear), len(repeats) * linear.shape[1], rank)


def held(layout, tile=None):
    """Each thread's registers, for a tile that by default holds row-major indices."""
    tile = np.arange(prod(layout.shape)).reshape(layout.shape) if tile is None else tile
    at = coordinates(layout)
    return np.broadcast_to(tile[tuple(np.moveaxis(at, -1, 0))], at.shape[:2])


def window_offsets(window, origin):
    """The byte offset of each element of the box."""
    positions = np.indices(window.shape)
    at = tuple(start + (0 if axis is None else positions[axis]) for start, axis in zip(origin, window.axes))
    return window.layout.offsets()[at] * window.element_bytes
