"""The laws of GF(2) spans, register layouts and shared layouts."""

from functools import reduce
from itertools import product
from math import prod
from operator import xor

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from layouts.generated import coordinates, held, more_examples, register_layouts, shapes, shared_layouts

from tilewright.layouts import specs
from tilewright.layouts.gf2 import Subspace, combinations, combine
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import inverse_order, is_power_of_two, linear_part, powers_below

VECTORS = st.lists(st.integers(0, 63), max_size=7)
BUFFERS = shapes(most_bits=8).flatmap(shared_layouts)


def owned(layout, tile=None):
    return [set(row) for row in held(layout, tile).tolist()]


def indices(shape):
    return np.arange(prod(shape)).reshape(shape)


@st.composite
def same_size(draw, shape):
    factors = [m for n in shape if (m := n // linear_part(n)) > 1] + [2] * (linear_part(prod(shape)).bit_length() - 1)
    extents = [1] * draw(st.integers(1, 3))
    for factor in factors:
        extents[draw(st.integers(0, len(extents) - 1))] *= factor
    return tuple(extents)


@given(VECTORS)
def test_a_subspace_holds_exactly_the_sums(vectors):
    sums = {reduce(xor, picked, 0) for picked in product(*((0, vector) for vector in vectors))}
    space = Subspace(vectors)
    assert set(combinations(vectors)) == sums and 1 << space.rank == len(sums)
    assert {vector for vector in range(64) if vector in space} == sums
    assert all(combine(vectors, space.solve(vector)) == vector for vector in sums)
    assert set(combinations(space.reduced_basis())) == sums
    assert Subspace(sorted(sums, reverse=True)).reduced_basis() == space.reduced_basis()


@given(register_layouts())
def test_a_position_is_the_origin_xor_the_register(layout):
    origins = np.array([layout.origin(thread) for thread in range(32 * layout.warps)])
    assert np.array_equal(origins[:, None] ^ np.array(layout.held)[None], coordinates(layout))
    assert [layout.register_at[at] for at in layout.held] == list(range(layout.size))


@given(register_layouts())
def test_threads_without_replica_bits_hold_each_element_once(layout):
    owners = np.arange(32 * layout.warps) & layout.replica_bits == 0
    assert sorted(held(layout)[owners].ravel()) == list(range(prod(layout.shape)))


@given(register_layouts(), st.randoms(use_true_random=False))
def test_the_canonical_form_forgets_only_the_register_order(layout, random):
    bases = random.sample(layout.register, len(layout.register))
    mixed = [tuple(map(xor, basis, bases[0])) if i else basis for i, basis in enumerate(bases)]
    other = RegisterLayout.of(layout.shape, mixed + bases, layout.threads, layout.lanes)
    assert owned(other) == owned(layout) and other.canonical() == layout


@given(register_layouts())
def test_tidying_gives_a_tidy_layout_and_keeps_one(layout):
    permutation = layout.as_permutation()
    assert permutation.is_permutation and set(held(permutation).ravel()) == set(range(prod(layout.shape)))
    assert (permutation == layout) == layout.is_permutation


@given(register_layouts())
def test_a_layout_prints_as_a_spec_of_itself(layout):
    assert eval(str(layout), {"linear": linear}).bind(layout.shape) == layout


def linear(**bases):
    return specs.Linear(**{name: tuple(map(tuple, listed)) for name, listed in bases.items()})


@given(register_layouts(), st.data())
def test_permuting_moves_no_element(layout, data):
    order = data.draw(st.permutations(range(len(layout.shape))))
    moved = layout.permuted(order)
    assert owned(moved, indices(layout.shape).transpose(order)) == owned(layout)
    assert moved.permuted(inverse_order(order)) == layout


@more_examples(3)
@given(register_layouts(), st.data())
def test_reshaping_moves_no_element(layout, data):
    shape = data.draw(same_size(layout.shape))
    moved = layout.reshaped(shape)
    assert moved is not None or not is_power_of_two(prod(shape))
    if moved is not None:
        assert np.array_equal(held(moved), held(layout)) and moved.reshaped(layout.shape) == layout


@given(register_layouts(), st.data())
def test_each_thread_holds_what_it_reduces_to_and_broadcasts_from(layout, data):
    axis = data.draw(st.integers(0, len(layout.shape) - 1))
    lines = indices(layout.shape).take([0], axis)
    wanted = owned(layout, np.broadcast_to(lines, layout.shape))
    assert owned(layout.clipped(lines.shape), lines) == wanted
    assert owned(layout.reduced(axis), lines.squeeze(axis)) == wanted


@given(BUFFERS)
def test_a_buffer_gives_each_element_its_own_place(layout):
    offsets = layout.offsets()
    assert len(np.unique(offsets)) == offsets.size and (offsets.min(), offsets.max()) == (0, layout.size - 1)
    assert [layout.offset(at) for at in np.ndindex(layout.shape)] == offsets.ravel().tolist()


@given(BUFFERS)
def test_a_buffer_is_rebuilt_from_its_bases_and_from_its_text(layout):
    def shared_linear(offset, order, padding=()):
        return specs.SharedLinear(tuple(map(tuple, offset)), tuple(order), tuple(map(tuple, padding)))

    assert eval(str(layout), {"shared_linear": shared_linear}).bind(layout.shape) == layout
    if not layout.padding and is_power_of_two(prod(layout.shape)):
        assert [layout.offset(basis) for basis in layout.bases()] == powers_below(layout.size)
        assert specs.SharedLinear(tuple(layout.bases())).bind(layout.shape) == layout


@more_examples(3)
@given(BUFFERS, st.data())
def test_views_of_a_buffer_name_the_same_memory(layout, data):
    offsets = layout.offsets()
    shape = data.draw(same_size(layout.shape))
    if reshaped := layout.reshaped(shape):
        assert np.array_equal(reshaped.offsets(), offsets.reshape(shape))
    if slab := layout.trailing(data.draw(st.integers(1, len(layout.shape)))):
        for part in offsets.reshape(-1, *slab.shape):
            assert np.array_equal(part - part.flat[0], slab.offsets())


@given(BUFFERS, st.integers(1, 3))
def test_a_ring_repeats_its_slab(layout, stages):
    ring = layout.stacked((stages,))
    assert np.array_equal(ring.offsets()[0], layout.offsets()) and len(np.unique(ring.offsets())) == prod(ring.shape)


@more_examples(2)
@given(shapes(most_bits=8).flatmap(shared_layouts).filter(lambda layout: not layout.padding), st.data())
def test_the_granule_divides_every_step(layout, data):
    axis, multiple = data.draw(st.integers(0, len(layout.shape) - 1)), 1 << data.draw(st.integers(0, 5))
    steps = np.diff(np.moveaxis(layout.offsets(), axis, 0)[::multiple], axis=0)
    granule = layout.granule(axis, multiple)
    assert not (steps % granule).any() if granule else not steps.size
