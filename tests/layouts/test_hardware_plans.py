"""TMA boxes, `wgmma` descriptors and matrix fragments, against the addressing that the PTX manual gives."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts.generated import (
    ELEMENT_BYTES,
    WARPS,
    coordinates,
    held,
    more_examples,
    shared_layouts,
    window_offsets,
    windows,
)

from tilewright.layouts.instructions.nvidia import fragments
from tilewright.layouts.instructions.nvidia.descriptors import plan_bulk_copy, plan_matrix_operand
from tilewright.layouts.memory import hardware_layout
from tilewright.layouts.shapes import LayoutError
from tilewright.layouts.shared_access import Window

LANE = np.arange(32)


def swizzled(address, width):
    return address ^ (address >> 7 & width // 16 - 1) << 4


def start_of(plain, origin):
    return sum(plain.distance(dimension, position) for dimension, position in enumerate(origin))


@st.composite
def likely_layouts(draw, shape, size):
    """Mostly ones that the hardware can use."""
    inner, outer = draw(st.permutations(sorted(range(len(shape)), key=shape.__getitem__)[-2:]))
    widths = [width for width in (128, 64, 32, 16) if shape[inner] * size % width == 0]
    if widths and draw(st.integers(0, 3)):
        return hardware_layout(shape, inner, outer, draw(st.sampled_from(widths)), size)
    return draw(shared_layouts(shape, size))


def check_bulk_copy(plan, window, origin):
    size, width, offsets = window.element_bytes, plan.memory.width_bytes, window_offsets(window, origin)
    row_bytes, found = plan.box[plan.order[0]] * size, np.full(window.shape, -1)
    assert max(plan.box) <= 256 and row_bytes % 16 == 0 and width in (16, row_bytes)
    dense = np.arange(np.prod(plan.box)).reshape([plan.box[axis] for axis in plan.order[::-1]]) * size
    dense = dense.transpose(np.argsort(plan.order[::-1]))
    for corner in plan.corners:
        start = start_of(plan.memory, origin) + plan.memory.offset_bytes(corner)
        assert start % 128 == 0
        found[tuple(slice(at, at + side) for at, side in zip(corner, plan.box))] = swizzled(start + dense, width)
    assert np.array_equal(found, offsets)


@more_examples(6)
@given(st.sampled_from([1, 4, 8, 24, 64, 320]), st.sampled_from([8, 16, 48, 64, 128]), ELEMENT_BYTES, st.data())
def test_tma_boxes_fill_the_window_or_are_refused(rows, columns, size, data):
    window, origin = data.draw(windows((rows, columns), size, likely_layouts))
    for inner in (0, 1):
        try:
            plan = plan_bulk_copy(window, inner)
        except LayoutError:
            continue
        check_bulk_copy(plan, window, origin)


@pytest.mark.parametrize("width, size, inner", list(product([32, 64, 128], [1, 2, 4, 8], [1, 2])))
def test_tma_fills_a_stage_of_a_hardware_ring(width, size, inner):
    for shape in ((128, 128), (176, 384) if inner == 2 else (384, 176)):
        window = Window(
            hardware_layout((3, *shape), inner, 3 - inner, width, size), size, shape, (None, 0, 1), (1, 512, 512)
        )
        check_bulk_copy(plan_bulk_copy(window, inner - 1), window, (2, 0, 0))


def read_through(descriptor, start, transposed, extent, size):
    """The addresses of one instruction's operand, by row (or column) and K: the manual's canonical layouts."""
    width = (16, 128, 64, 32)[descriptor >> 62]
    leading, stride = (descriptor >> 16 & 0x3FFF) << 4, (descriptor >> 32 & 0x3FFF) << 4
    kept, k = np.indices((extent, 32 // size))
    if transposed:
        across, down = (stride, leading) if width == 16 else (leading, stride)
        offset = kept * size % width + kept * size // width * across + k % 8 * width + k // 8 * down
    else:
        offset = kept % 8 * width + kept // 8 * stride + k * size % width + k * size // width * leading
    return swizzled(start + offset, width)


def check_operand(plan, window, origin, summed, extent):
    size, offsets = window.element_bytes, np.moveaxis(window_offsets(window, origin), summed, 1)
    for first, k in product(range(0, offsets.shape[0], extent), range(0, offsets.shape[1], 32 // size)):
        start = start_of(plan.memory, origin) + plan.memory.offset_bytes((first, k) if summed else (k, first))
        found = read_through(plan.descriptor, start, plan.transposed, extent, size)
        assert start % 16 == 0 and np.array_equal(found, offsets[first : first + extent, k : k + 32 // size])


@more_examples(10)
@given(st.sampled_from([8, 16, 24, 48, 64, 96]), st.sampled_from([1, 2, 2, 4]), st.integers(0, 1), st.data())
def test_descriptors_reach_the_window_or_are_refused(extent, size, summed, data):
    kept, depth = extent * data.draw(st.sampled_from([1, 2, 4])), 32 // size * data.draw(st.sampled_from([1, 2, 3, 4]))
    window, origin = data.draw(windows((kept, depth) if summed else (depth, kept), size, likely_layouts))
    try:
        plan = plan_matrix_operand(window, summed, extent)
    except LayoutError:
        return
    check_operand(plan, window, origin, summed, extent)


@pytest.mark.parametrize("width, summed", list(product([16, 32, 64, 128], [0, 1])))
def test_descriptors_reach_a_stage_of_a_hardware_ring(width, summed):
    for size, transposed, extent in [(1, 0, 64), (2, 0, 24), (2, 0, 192), (2, 1, 64), (2, 1, 192), (4, 0, 8)]:
        shape, inner = (192, 128) if summed else (128, 192), 1 + (summed ^ transposed)
        window = Window(
            hardware_layout((3, *shape), inner, 3 - inner, width, size), size, shape, (None, 0, 1), (1, 256, 256)
        )
        plan = plan_matrix_operand(window, summed, extent)
        assert plan.transposed == transposed
        check_operand(plan, window, (1, 0, 0), summed, extent)


@pytest.mark.parametrize(("width", "extent"), [(128, 72), (128, 80), (128, 144), (64, 48), (32, 24)])
def test_a_transposed_operand_may_end_inside_a_swizzle_pattern_only_if_asked(width, extent):
    window = Window(hardware_layout((3, 32, 192), 2, 1, width, 2), 2, (32, extent), (None, 0, 1), (1, 256, 256))
    check_operand(plan_matrix_operand(window, 0, extent, may_end_inside=True), window, (1, 0, 0), 0, extent)
    with pytest.raises(LayoutError, match="not evenly spaced"):
        plan_matrix_operand(window, 0, extent)


def accumulator_fragment(width):
    """The row and column of each lane's registers."""
    i = np.arange(width // 2)
    return np.stack(
        np.broadcast_arrays(LANE[:, None] // 4 + i // 2 % 2 * 8, LANE[:, None] % 4 * 2 + i % 2 + i // 4 * 8), -1
    )


def operand_fragment(words, values, index, size):
    """One instruction's A, or its B transposed, from the registers of a warp."""
    per_word, matrix = 4 // size, np.zeros((8 if index else 16, 32 // size), np.int64)
    for i, word in enumerate(words):
        down, along = (0, i) if index else (i % 2, i // 2)
        for j, register in enumerate(word):
            matrix[LANE // 4 + 8 * down, (4 * along + LANE % 4) * per_word + j] = values[:, register]
    return matrix


@given(st.sampled_from([16, 32, 48]), st.sampled_from([8, 24, 32]), WARPS, st.sampled_from([1, 2, 4]), st.data())
def test_mma_fragments_multiply_to_the_product(rows, columns, warps, size, data):
    wider = data.draw(st.sampled_from([1, 2]))
    depth = 32 // size * wider * data.draw(st.sampled_from([1, 3]))
    accumulator = data.draw(st.sampled_from(fragments.warp_accumulators((rows, columns), warps)))
    assert fragments.is_accumulator(accumulator, warpgroup=False)
    tiles = [np.random.default_rng(0).integers(100, size=shape) for shape in ((rows, depth), (depth, columns))]
    layouts = [fragments.operand_layout(accumulator, index, depth, 4 // size * wider) for index in (0, 1)]
    values = [held(layout, tile).reshape(warps, 32, -1) for layout, tile in zip(layouts, tiles)]
    found, fragment = np.zeros((warps, 32, accumulator.size), np.int64), accumulator_fragment(8)
    for warp, (corner, registers) in product(range(warps), fragments.plan_tiling(accumulator, warpgroup=False).parts):
        for step in zip(*(fragments.operand_words(layouts[index], index, corner[index], size) for index in (0, 1))):
            a, b = (operand_fragment(step[index], values[index][warp], index, size) for index in (0, 1))
            found[warp][:, registers] += (a @ b.T)[fragment[..., 0], fragment[..., 1]]
    assert np.array_equal(found.reshape(32 * warps, -1), held(accumulator, tiles[0] @ tiles[1]))


@given(
    st.sampled_from([64, 128, 192]),
    st.sampled_from([8, 24, 40, 64, 176, 512]),
    st.sampled_from([4, 8, 16]),
    st.booleans(),
)
def test_wgmma_parts_are_whole_instructions_that_cover_the_accumulator(rows, columns, warps, integers):
    accumulator = fragments.warpgroup_accumulator((rows, columns), warps)
    tiling, at = fragments.plan_tiling(accumulator, True, integers), coordinates(accumulator)
    assert fragments.is_accumulator(accumulator, warpgroup=True)
    assert tiling.width <= 256 and (tiling.width % 16 == 0 or tiling.width <= 24 or not integers)
    assert sorted(register for _, registers in tiling.parts for register in registers) == list(range(accumulator.size))
    instruction = np.concatenate([accumulator_fragment(tiling.width) + (16 * warp, 0) for warp in range(4)])
    for group, (corner, registers) in product(at.reshape(warps // 4, 128, -1, 2), tiling.parts):
        assert np.array_equal(group[:, registers], instruction + corner + group[0, 0])
