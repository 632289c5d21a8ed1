"""The values of formulas and casts, against exact Python arithmetic."""

import math
from itertools import product

import numpy as np
import pytest
from backends import simulated
from cases.numbers import FOLDED
from fuzz import exact
from hypothesis import given
from hypothesis import strategies as st

from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BOOL, DTYPES
from tilewright.semantic.ir.formulas import Formula

FORMULAS = {formula.spelling: formula for formula in Formula}


def random_values(dtype, count, seed=0):
    """Any bit pattern, and as many small numbers."""
    random, kind = np.random.default_rng(seed), exact.NUMPY[dtype]
    patterns = random.integers(2 if dtype == "bool" else 256, size=count * kind.itemsize, dtype=np.uint8).view(kind)
    with np.errstate(invalid="ignore"):
        return exact.numbers_of(patterns) + [exact.cast(x, dtype) for x in random.normal(0, 20, count).tolist()]


def operand_rows(dtype, arity):
    rows = list(product(exact.edge_values(dtype), repeat=arity))[:: 1 if arity < 3 else 3]
    return rows + list(zip(*(random_values(dtype, 100, seed) for seed in range(arity))))


def check(formula, rows, dtype, result, rule):
    """On arrays, as the simulator asks, and on scalars, as folding does. `repr` tells -0.0 from 0.0."""
    columns = [np.array(column, exact.NUMPY[dtype]) for column in zip(*rows)]
    found = numerics.evaluate(formula, columns, DTYPES[result])
    assert found.dtype == exact.NUMPY[result]
    wrong = [(row, x, rule(*row)) for row, x in zip(rows, exact.numbers_of(found)) if repr(x) != repr(rule(*row))]
    assert not wrong, (formula, result, wrong[:4])
    for row in rows[::7]:
        scalar = numerics.evaluate(formula, [numerics.from_number(x, DTYPES[dtype]) for x in row], DTYPES[result])
        assert repr(numerics.to_number(scalar)) == repr(rule(*row)), (formula, result, row)


@pytest.mark.parametrize("dtype", [*exact.INTEGERS, *exact.ARITHMETIC_FLOATS])
def test_exact_formulas(dtype):
    table, rule = (
        (exact.ON_FLOATS, exact.on_floats) if dtype in exact.FLOATS else (exact.ON_INTEGERS, exact.on_integers)
    )
    for arity, names in table.items():
        rows = operand_rows(dtype, arity)
        for name in names:
            check(FORMULAS[name], rows, dtype, dtype, lambda *row, name=name: rule(name, dtype, *row))
    for name, compare in exact.COMPARISONS.items():
        check(FORMULAS[name], operand_rows(dtype, 2), dtype, "bool", compare)


def test_formulas_on_bool():
    rows = list(product([False, True], repeat=2))
    rules = {"&": min, "|": max, "^": lambda a, b: a != b, "minimum": min, "maximum": max, **exact.COMPARISONS}
    for name, rule in rules.items():
        check(FORMULAS[name], rows, "bool", "bool", rule)
    assert numerics.evaluate(Formula.INVERT, [np.array([False, True])], BOOL).tolist() == [True, False]


@pytest.mark.parametrize("source", exact.NUMPY)
def test_casts(source):
    rows = [(x,) for x in (*exact.edge_values(source), *exact.cast_traps(source), *random_values(source, 40))]
    for target in exact.NUMPY.keys() - {source}:
        check(Formula.CAST, rows, source, target, lambda x, target=target: exact.cast(x, target))


@pytest.mark.parametrize("dtype", exact.ARITHMETIC_FLOATS)
def test_fma_rounds_once_at_a_tie(dtype):
    """The product lies exactly between two floats, and the least addend decides."""
    eps, tiny = exact.edge_values(dtype)[7] - 1, exact.edge_values(dtype)[9]
    rows = [(1 + odd * eps, 1.5 * 1024, sign * tiny) for odd in (1, 3) for sign in (1, -1)]
    check(Formula.FMA, rows, dtype, dtype, lambda *row: exact.on_floats("fma", dtype, *row))


@given(st.sampled_from(list(exact.FLOATS)), st.integers(-(2**54), 2**54), st.integers(0, 1000), st.integers(-1, 1))
def test_an_int_of_any_size_rounds_once(dtype, top, shift, nudge):
    number = (top << shift) + nudge
    assert numerics.to_number(numerics.from_number(number, DTYPES[dtype])) == exact.rounded(number, dtype)


@pytest.mark.parametrize("dtype", exact.ARITHMETIC_FLOATS)
def test_approximate_functions_are_as_near_as_the_dtype_allows(dtype):
    rules = {name: getattr(math, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf")}
    values = [exact.rounded(x, dtype) for x in (1e-3, 0.3, 1, 2.5, 10)]
    for name, rule in {**rules, "rsqrt": lambda x: x**-0.5}.items():
        found = numerics.evaluate(FORMULAS[name], [np.array(values, exact.NUMPY[dtype])], DTYPES[dtype])
        assert exact.numbers_of(found) == pytest.approx([exact.rounded(rule(x), dtype) for x in values], rel=1e-15)


@pytest.mark.parametrize("case", FOLDED, ids=lambda case: case.name)
def test_folding_in_source_gives_the_same_values(case):
    case.check(simulated)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_power_is_the_same_for_a_scalar_exponent(shape):
    found = numerics.evaluate(Formula.POW, [np.array([-math.inf, -0.0]), np.full(shape, 0.5)], DTYPES["f64"])
    assert repr(found.tolist()) == "[inf, 0.0]"
