"""The range analysis may be vague, but whatever it claims holds for every value that `numerics` can give."""

from functools import reduce
from math import gcd
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.semantic.analysis.ranges import Range, _apply
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BOOL, DTYPES, I64
from tilewright.semantic.ir.formulas import COMPARISONS, CONVERSIONS, Formula

WHOLE = [dtype for dtype in DTYPES.values() if not dtype.is_float]
FORMULAS = [formula for formula in Formula if formula.takes.allows(I64)]


def members(random, dtype):
    """A few values that share a factor, often near zero or a limit."""
    low, high = dtype.limits
    factor = random.choice([1, 1, 2, 3, 4, 12, 64])
    centre = random.choice([0, 0, 0, 8, 40, low, high, high // 2, min(high, 2**31), random.randint(low, high)])
    spread = random.choice([0, 1, 3, 50, 2**20])
    values = [(centre // factor + random.randint(-spread, spread)) * factor for _ in range(random.randint(1, 5))]
    return [value for value in values if low <= value <= high] or [0]


def range_of(values):
    return reduce(Range.join, map(Range.exactly, values))


def holds(claim, value):
    return claim.low <= value <= claim.high and gcd(claim.multiple, value) == claim.multiple


@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.name)
def test_a_transfer_function_is_sound(formula):
    random = Random(0)
    for _ in range(1500):
        dtype = random.choice([dtype for dtype in WHOLE if formula.takes.allows(dtype)])
        result = BOOL if formula in COMPARISONS else dtype
        if formula in CONVERSIONS:
            result = random.choice([x for x in WHOLE if x.bits == dtype.bits or formula is Formula.CAST])
        dtypes = [BOOL if formula is Formula.WHERE and i == 0 else dtype for i in range(formula.arity)]
        inputs = [members(random, each) for each in dtypes]
        claim = _apply(formula, list(map(range_of, inputs)), result)
        grids = np.meshgrid(*(np.array(values, each.numpy) for values, each in zip(inputs, dtypes)))
        found = numerics.evaluate(formula, grids, result).ravel().tolist()
        assert claim.fits(result) and all(holds(claim, value) for value in found), (dtype, result, inputs, claim)


@given(st.lists(st.integers(-(2**70), 2**70), min_size=1, max_size=4), st.sampled_from(WHOLE))
def test_joining_and_wrapping_keep_every_member(values, dtype):
    claim, (low, high) = range_of(values), dtype.limits
    assert all(holds(claim, value) and value % claim.alignment == 0 for value in values)
    assert all(holds(claim.wrapped(dtype), (value - low) % (high - low + 1) + low) for value in values)


def test_a_block_offset_is_known_to_be_narrow_and_aligned():
    blocks = _apply(Formula.CEIL_DIV, [Range(0, 2**30), Range.exactly(1024)], I64)
    at = _apply(Formula.MUL, [Range(0, blocks.high - 1), Range.exactly(1024)], I64)
    assert at == Range(0, 2**30 - 1024, 1024) and at.is_narrow
