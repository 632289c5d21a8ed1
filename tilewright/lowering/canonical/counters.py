"""Strength reduction of `//` and `%` of a loop's counter, which are slow where the divisor is not a constant.

                                            q, r = 0, 0
    for i in range(n):                      for i in range(n):
        use(i // d, i % d)                      use(q, r)
                                                q, r = (q + 1, 0) if r + 1 == d else (q, r + 1)

A quotient advances like a counter, so `i // d // e` takes a second pair, as the digits of an odometer do.
"""

from __future__ import annotations

from tilewright.lang.records import record
from tilewright.lowering.builder import Builder
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.analysis.ranges import Range
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value, reachable
from tilewright.semantic.ir.dataflow import dependencies
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of, formula_of

_DIVISIONS = (Formula.FLOOR_DIV, Formula.MOD)
_LARGEST_DIVISOR = 1 << 62
"""The sum of two remainders cannot wrap."""


@record
class _Progress:
    """A value's first value, and what each iteration adds to it: a loop-invariant `step`, and 1 more where `carry`."""

    first: Value
    step: Value
    carry: Value


def carry_quotients(analyses: Analyses, remarks: list[Remark]) -> bool:
    """Rewrites only innermost loops, as in any other the carried values would take registers from the loop inside."""
    body, changed = analyses.program.body, False
    roots = (value for op in body.walk() if not op.pure for value in op.controls)
    live = reachable(roots, dependencies(body, with_controls=True))
    for region in list(body.regions()):
        for loop in [op for op in region.ops if isinstance(op, ops.Loop) and op.is_innermost and _divides(op)]:
            odometer, at = _Odometer(loop, analyses, remarks), region.ops.index(loop)
            if odometer.rewrite(live):
                region.ops[at:at], changed = odometer.before.ops, True
    return changed


def _divides(loop: ops.Loop) -> bool:
    return any(formula_of(op) in _DIVISIONS and constant_of(op.operands[1]) is None for op in loop.body.walk())


class _Odometer:
    def __init__(self, loop: ops.Loop, analyses: Analyses, remarks: list[Remark]) -> None:
        self._loop, self._ranges, self._varying, self._remarks = loop, analyses.ranges, analyses.varying, remarks
        self.before, self._tail = Builder(loop.span), Builder(loop.span)
        self._copies: dict[Value, Value] = {}
        self._known: dict[Value, Range] = {}
        self._inside = set(loop.body.walk())
        by_one = constant_of(loop.step) == 1  # As a carry, that step needs no division of its own.
        step = self.before.constant(0) if by_one else loop.step
        self._progress = {loop.counter: _Progress(loop.start, step, self.before.constant(by_one, BOOL))}
        self._pairs: dict[tuple[Value, Value], tuple[Value, Value, _Progress]] = {}

    def rewrite(self, live: set[Value]) -> bool:
        body, renamed = self._loop.body, dict[Value, Value]()
        # The ranges in a branch that has an `assume` may not hold in the iterations that skip it.
        has_local_ranges = any(isinstance(op, ops.Assume) for op in self._inside.difference(body.ops))
        for op in body.ops if has_local_ranges else body.walk():
            if not isinstance(op, ops.Elementwise) or op.result not in live or op.result.is_tile:
                continue
            if op.formula is Formula.ADD:
                self._follow_sum(op)
            elif op.formula in _DIVISIONS and op.inputs[0] in self._progress and (new := self._divide(op)):
                renamed[op.result], new.name = new, op.result.name
                self._known[new] = self._ranges[op.result]
        if renamed:
            body.ops = [*self._assumptions(), *body.ops, *self._tail.ops]
            body.substitute(renamed)
        return bool(renamed)

    def _follow_sum(self, op: ops.Elementwise) -> None:
        for x, y in (op.inputs, op.inputs[::-1]):
            if x in self._progress and y not in self._varying:
                a, b, old = self._ranges[x], self._ranges[y], self._progress[x]
                if Range(a.low + b.low, a.high + b.high).fits(I64):
                    first = self.before.apply(Formula.ADD, old.first, self._hoisted(y))
                    self._progress[op.result] = _Progress(first, old.step, old.carry)

    def _divide(self, op: ops.Elementwise) -> Value | None:
        (x, y), known = op.inputs, self._ranges[op.inputs[1]]
        if known.constant is not None:
            return None
        is_written = op.span != self._loop.span  # A persistent block divides too, to find its program ids.
        if y in self._varying or known.low < 0 or known.high > _LARGEST_DIVISOR:
            text = "each iteration divides: the divisor changes in the loop, or may be negative or huge"
            self._remarks += [Remark(op.span, text)] * is_written
            return None
        text = "the quotient and the remainder are carried through the loop, with no division"
        self._remarks += [Remark(op.span, text, Rewrite.CARRIED_QUOTIENT)] * is_written
        if (x, y) not in self._pairs:
            self._pairs[x, y] = self._carry_pair(self._progress[x], self._hoisted(y))
            self._known[self._pairs[x, y][1]] = Range(0, known.high - 1)
        quotient, rest, progress = self._pairs[x, y]
        if op.formula is Formula.MOD:
            return rest
        self._progress[op.result] = progress
        return quotient

    def _carry_pair(self, x: _Progress, divisor: Value) -> tuple[Value, Value, _Progress]:
        """Returns the quotient, the remainder and how the quotient advances. For a divisor of 0, both stay 0."""
        loop, before, tail = self._loop, self.before, self._tail
        firsts = [before.apply(formula, x.first, divisor) for formula in _DIVISIONS]
        steps = [x.step if constant_of(x.step) == 0 else before.apply(f, x.step, divisor) for f in _DIVISIONS]
        limit, quotient, rest = before.apply(Formula.MAXIMUM, divisor, 1), *(Value(divisor.type) for _ in range(2))
        carry = tail.apply(Formula.AND, x.carry, before.apply(Formula.GT, divisor, 0))
        total = tail.apply(Formula.ADD, tail.apply(Formula.ADD, rest, steps[1]), tail.cast(carry, I64))
        wraps = tail.apply(Formula.GE, total, limit)
        advanced = tail.apply(Formula.ADD, tail.apply(Formula.ADD, quotient, steps[0]), tail.cast(wraps, I64))
        loop.carry(firsts[0], quotient, advanced)
        loop.carry(firsts[1], rest, tail.apply(Formula.WHERE, wraps, tail.apply(Formula.SUB, total, limit), total))
        return quotient, rest, _Progress(firsts[0], steps[0], wraps)

    def _hoisted(self, value: Value) -> Value:
        """A loop-invariant value, computed before the loop."""
        body = [op for op in self._loop.body.walk() if self._copies.keys().isdisjoint(op.results)]
        needed = reachable([value], {result: op.operands for op in body for result in op.results})
        for op in body:
            if needed.intersection(op.results):
                self.before.add(op.clone(self._copies))
        return self._copies.get(value, value)

    def _assumptions(self) -> list[Op]:
        """Range analysis cannot bound a carried value as well as it did the division."""
        build = Builder(self._loop.span)
        for value, known in self._known.items():
            build.assume(build.apply(Formula.GE, value, known.low))
            build.assume(build.apply(Formula.LE, value, known.high))
            if 1 < known.alignment <= known.high:
                build.assume(build.apply(Formula.EQ, build.apply(Formula.MOD, value, known.alignment), 0))
        return build.ops
