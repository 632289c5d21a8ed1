import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.lang.errors import LaunchError
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.calls.scalars import checked_scalar, encoder
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BOOL, DTYPES, F16, F32, I8, I32, I64, U8, U64
from tilewright.semantic.ir.formulas import COMPARISONS, Formula, Takes
from tilewright.semantic.ir.size_expressions import Apply, evaluate, free_names

BINARY = [formula for formula in Formula if formula.arity == 2 and Takes.INTEGER in formula.takes]


@settings(max_examples=600)
@given(st.sampled_from(BINARY), st.sampled_from([I8, U8, I32, I64, U64]), st.data())
def test_the_launcher_computes_as_the_language_does(formula, dtype, data):
    low, high = dtype.limits
    a, b = (data.draw(st.integers(low, high) | st.sampled_from([low, high, 0, 1, 3])) for _ in range(2))
    result = BOOL if formula in COMPARISONS else dtype
    wanted = numerics.evaluate(formula, [np.asarray(x, dtype.numpy) for x in (a, b)], result).item()
    assert evaluate(Apply(formula, result, ("a", b)), {"a": (a, dtype)}) == wanted


def test_a_literal_rounds_to_the_dtype_beside_it():
    tenth = float(np.float32(0.1))
    assert evaluate(Apply(Formula.EQ, BOOL, ("x", 0.1)), {"x": (tenth, F32)}) is True
    assert evaluate(Apply(Formula.CAST, I64, (Apply(Formula.MUL, F32, ("x", 25)),)), {"x": (tenth, F32)}) == 2


def test_names_come_in_order_of_use():
    operands = Apply(Formula.MUL, I64, ("N", 2)), Apply(Formula.SUB, I64, ("M", "N"))
    assert free_names(Apply(Formula.ADD, I64, operands)) == ["N", "M"]


@settings(max_examples=400)
@given(st.sampled_from(list(DTYPES.values())), st.integers(-(1 << 65), 1 << 65) | st.integers(-300, 300) | st.floats())
def test_the_quick_encoding_of_a_scalar_is_the_checked_one(dtype, value):
    try:
        wanted = checked_scalar("x", value, dtype).tobytes()
    except LaunchError:
        with pytest.raises(LaunchError, match="`x`"):
            encoder("x", dtype)(value)
    else:
        assert encoder("x", dtype)(value) == wanted


@pytest.mark.parametrize("value", [np.int8(3), np.float64(3), ml_dtypes.bfloat16(3), np.array(3), 3])
def test_numpy_scalars_are_numbers(value):
    assert checked_scalar("x", value, F16) == 3


def test_a_bounded_table_drops_its_oldest_entry():
    table = BoundedCache(2)
    assert [table.add(key, item) for key, item in ["a1", "b2", "a3", "c4"]] == ["1", "2", "1", "4"]
    assert table == {"b": "2", "c": "4"}
