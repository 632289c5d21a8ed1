"""The simulator's short cuts, each against the plain definition."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.lang.source import Source, Span
from tilewright.semantic.ir import numerics, ops
from tilewright.semantic.ir.core import OPS, Op, Value
from tilewright.semantic.ir.dtypes import BOOL, DTYPES
from tilewright.semantic.ir.formulas import COMPARISONS, Formula
from tilewright.semantic.ir.types import Tile
from tilewright.simulator import format_message
from tilewright.simulator.checks.clocks import Timeline
from tilewright.simulator.checks.shadow import AccessRecord, Mode, Shadow
from tilewright.simulator.ops.scalars import scalar_step
from tilewright.simulator.steps import prepare

WHOLE = [dtype for dtype in DTYPES.values() if not dtype.is_float]


@pytest.mark.parametrize("kind", OPS, ids=lambda kind: kind.__name__)
def test_every_op_has_a_handler(kind):
    assert prepare.dispatch(kind) is not prepare.dispatch(Op)


def edge_values(dtype):
    low, high = dtype.limits
    candidates = {low, low + 1, -7, -2, -1, 0, 1, 2, 7, dtype.bits - 1, dtype.bits, 64, high - 1, high}
    return [False, True] if dtype is BOOL else sorted(x for x in candidates if low <= x <= high)


@pytest.mark.parametrize("dtype", WHOLE, ids=str)
def test_scalars_agree_with_numerics(dtype):
    compared = 0
    for formula in (formula for formula in Formula if formula.takes.allows(dtype)):
        dtypes = [BOOL, dtype, dtype] if formula is Formula.WHERE else [dtype] * formula.arity
        inputs = tuple(Value(Tile(x)) for x in dtypes)
        for result in WHOLE if formula is Formula.CAST else [BOOL if formula in COMPARISONS else dtype]:
            op = ops.Elementwise(formula, inputs, result, span=Span(Source("", ""), 0, 0))
            if (step := scalar_step(op)) is None:
                continue
            for numbers in product(*map(edge_values, dtypes)):
                agent = SimpleNamespace(values=dict(zip(inputs, numbers)))
                step(agent)
                wanted = numerics.evaluate(formula, list(map(numerics.from_number, numbers, dtypes)), result).item()
                assert repr(agent.values[op.result]) == repr(wanted), (formula, numbers)
                compared += 1
    assert compared > 50


class Elements:
    def __init__(self, chosen, cached):
        self.chosen, self.key = sorted(chosen), frozenset(chosen) if cached else None

    def labels(self, everything):
        return everything, np.array(self.chosen, np.int64)


def conflict(first, second):
    reads = (Mode.READ, Mode.ATOMIC_READ)
    return not (first in reads and second in reads) and not ("ATOMIC" in first.name and "ATOMIC" in second.name)


WINDOWS = st.one_of(
    st.sampled_from([range(40), range(20), range(20, 40), range(10, 30)]), st.sets(st.integers(0, 39), max_size=30)
)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(Mode), WINDOWS, st.booleans(), st.integers(0, 9))))
def test_the_shadow_agrees_with_comparing_every_pair_of_accesses(script):
    shadow, history, written = Shadow(40, written=False), [], set()
    timelines = [Timeline() for _ in range(3)]
    clocks = [dict.fromkeys(timelines, 0) for _ in timelines]
    for who, mode, chosen, cached, hears_the_others in script:
        if hears_the_others:
            clocks[who] = {timeline: max(clock[timeline] for clock in clocks) for timeline in timelines}
        clock, own = clocks[who], timelines[who]
        clock[own] += 1
        access = AccessRecord(own, clock[own], mode, None, Elements(chosen, cached))
        unordered = [x for x in history if clock[x.timeline] < x.tick and conflict(x.mode, mode)]
        rivals = [x for x in unordered if set(x.window.chosen) & set(chosen)]
        rival, was_written = shadow.record(access, clock)
        if rivals:
            assert rival in rivals
            return
        assert rival is None and was_written == written.issuperset(chosen)
        history.append(access)
        written.update(() if "READ" in mode.name else chosen)
    missed = shadow.unwritten()
    assert set() == set(range(40)) - written if missed is None else set(np.flatnonzero(~missed)) == written


def test_messages():
    items = ["x", np.asarray(2.5, DTYPES["bf16"].numpy), np.asarray(True), np.arange(3, dtype=np.int32)]
    assert format_message((1, 0, 0), None, 0, items) == "[block (1, 0, 0)] x 2.5 True [0 1 2]"
    assert format_message((0, 2, 0), "consumer", 1, [np.float32(0.1)]) == "[block (0, 2, 0), consumer 1] 0.1"
