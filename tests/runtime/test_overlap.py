import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.runtime.calls.overlap import check_overlaps, overlap, overlaps_itself
from tilewright.runtime.frameworks.arrays import NUMPY, ArrayInfo
from tilewright.semantic.ir.dtypes import F32, F64, I16, U8

WHOLE = np.zeros((1024, 1024), np.float32)


@st.composite
def memories(draw):
    dtype, axes = draw(st.sampled_from([U8, I16, F32, F64])), st.tuples(st.integers(0, 4), st.integers(-7, 7))
    found = draw(st.lists(axes, max_size=3))
    address = (1 << 40) + dtype.bytes * draw(st.integers(0, 12))
    return ArrayInfo.of(dtype, tuple(n for n, _ in found), tuple(stride for _, stride in found), address, 0)


def covered(memory):
    starts = (np.dot(index, memory.strides) for index in itertools.product(*map(range, memory.shape)))
    return [memory.address + int(start) * memory.dtype.bytes + i for start in starts for i in range(memory.dtype.bytes)]


@settings(max_examples=400)
@given(memories(), memories())
def test_overlap_agrees_with_brute_force(a, b):
    assert overlap(a, b) == bool(set(covered(a)) & set(covered(b)))


@settings(max_examples=400)
@given(memories().filter(lambda memory: not memory.is_empty))
def test_self_overlap_agrees_with_brute_force(memory):
    assert overlaps_itself(memory.shape, memory.strides) == (len(set(covered(memory))) < len(covered(memory)))


@pytest.mark.parametrize(
    "a, b, expected",
    [
        (WHOLE[:, :512], WHOLE[:, 512:], False),
        (WHOLE[:, ::2], WHOLE[:, 1::2], False),
        (WHOLE[::2], WHOLE[1::2].T, False),
        (WHOLE[::-1, :100], WHOLE[:, 100:][:, ::-3], False),
        (WHOLE[:, :513], WHOLE[:, 512:], True),
        (WHOLE, WHOLE.T, True),
    ],
)
def test_large_views_of_one_array(a, b, expected):
    assert overlap(NUMPY.memory("a", a), NUMPY.memory("b", b)) == expected


def test_same_views_are_noted_only_where_one_is_written():
    tensors = dict.fromkeys("abc", NUMPY.memory("a", WHOLE))
    assert check_overlaps(tensors, {"c"}) == {"b": "a", "c": "a"}
    assert check_overlaps(tensors, set()) == {}
