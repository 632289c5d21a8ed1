"""The range and divisibility of every integer value. They decide 32-bit arithmetic, vector widths and masks.

With `N` at most 2**30 and `at = program_id(0) * 1024` under `grid=cdiv(N, 1024)`, `at` is a multiple of 1024 from 0 to
2**30 - 1024. So it is computed in 32 bits, and a window that starts there is aligned.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from math import gcd, lcm, prod

from tilewright.lang.records import record
from tilewright.layouts.shapes import linear_part, next_power_of_two
from tilewright.semantic.analysis.specialization import SMALL, Specialization
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import I32, I64, DType
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.formulas import COMPARISONS, CONVERSIONS, Formula
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.size_expressions import NUM_SMS, Apply, Atom, Expression, fold
from tilewright.semantic.ir.types import Tile

_MOST_SMS = 1 << 16
_SMALL_STEP = 1 << 8
_COUNTER_BOUND = 1 << 58
"""A counter that moves by small steps would take weeks to get this far."""
_WIDEN_AFTER = 3
_WIDENING_THRESHOLD = 1 << 10
"""Widening tries this bound first, since a value that keeps growing may be the stage index of a ring buffer."""
_MOST_PASSES = 12
_MOST_FACTOR_DEPTH = 4


@record
class Range:
    low: int
    high: int
    multiple: int = 1
    """A known divisor of the value. It is 0 for a value that is always 0."""

    @staticmethod
    def of(dtype: DType) -> Range:
        return Range(*dtype.limits)

    @staticmethod
    def exactly(number: int) -> Range:
        return Range(number, number, abs(number))

    @property
    def constant(self) -> int | None:
        return self.low if self.low == self.high else None

    @property
    def alignment(self) -> int:
        """The largest power of two that is sure to divide the value."""
        return linear_part(self.multiple) or 1 << 62

    def fits(self, dtype: DType) -> bool:
        return dtype.limits[0] <= self.low and self.high <= dtype.limits[1]

    @property
    def is_narrow(self) -> bool:
        return self.fits(I32)

    def join(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high), gcd(self.multiple, other.multiple))

    def meet(self, other: Range) -> Range:
        return Range(max(self.low, other.low), min(self.high, other.high), lcm(self.multiple, other.multiple))

    def wrapped(self, dtype: DType) -> Range:
        if self.fits(dtype):
            return self if self.constant is None else Range.exactly(self.low)
        return Range(*dtype.limits, min(self.alignment, 1 << dtype.bits - 1))


class Ranges:
    """A tile's range covers all its elements. A `bool` is 0 or 1."""

    def __init__(self, program: Program, specialization: Specialization) -> None:
        self._program, self._specialization = program, specialization
        self._ranges: dict[Value, Range] = {}
        self._assumed: dict[Value, Range] = {}
        self._carried: dict[Value, tuple[Range, int]] = {}
        self._bounded: dict[Value, list[Value]] = {}
        self._provisional: set[Value] = set()
        """The values whose ranges may change in a later pass, since they depend on what a loop carries."""
        self._unsettled: dict[Region, list[Op]] = {}
        """The ops of each region that a later pass must visit again."""
        self._copies = 1
        for region in program.body.regions():
            self._gather_assumptions(region)
        self._seed()
        for passes in range(_MOST_PASSES + 1):
            self._changed, self._gave_up = False, passes == _MOST_PASSES
            self._visit(program.body)
            if not self._changed:
                break

    def __getitem__(self, value: Value) -> Range:
        return self._ranges.get(value) or Range.of(value.dtype)

    def _set(self, value: Value, found: Range) -> None:
        if isinstance(value.type, Tile) and not value.dtype.is_float:
            narrowed = found.meet(self._assumed[value]) if value in self._assumed else found
            self._ranges[value] = narrowed if narrowed.low <= narrowed.high else found

    def _seed(self) -> None:
        program, largest = self._program, SMALL if self._specialization.small else I64.limits[1]
        multiples = dict.fromkeys(program.dimensions, 1)
        for parameter in program.parameters:
            if parameter.value.is_scalar:
                self._set(parameter.value, Range.of(parameter.value.dtype))
            elif (known := self._specialization[parameter.name]).unit is not None:
                name = parameter.extents[known.unit]
                if isinstance(name, str) and name in multiples:
                    multiples[name] = max(multiples[name], known.extent_bytes // parameter.value.dtype.bytes)
        for name, value in program.dimensions.items():
            self._set(value, Range(0, largest, multiples[name]))
        # A launch checks the extents that are computed from the dimensions, too.
        for extent in {x for op in program.body.walk() for effect in effects_of(op) for x in effect.view.extents}:
            self._assumed[extent] = Range(0, largest).meet(self._assumed.get(extent, Range.of(I64)))
        self.grid = [max(1, min(self._on_host(side).high, largest)) for side in program.grid]

    def _on_host(self, expression: Expression) -> Range:
        def leaf(x: Atom) -> Range:
            if isinstance(x, str) and x in self._program.dimensions:
                return self[self._program.dimensions[x]]
            if isinstance(x, int):
                return Range.exactly(int(x))
            return Range(1, _MOST_SMS) if x == NUM_SMS else Range.of(I64)

        def apply(node: Apply[Atom], operands: Iterator[Range]) -> Range:
            is_tracked = node.dtype is I64 and node.formula not in CONVERSIONS
            return _apply(node.formula, list(operands), I64) if is_tracked else Range.of(I64)

        return fold(expression, leaf, apply)

    def _gather_assumptions(self, region: Region) -> None:
        """A region always runs to its end, so what it assumes of its own values holds wherever they are seen."""
        own = region.local_values()
        conditions = [op.condition for op in region.ops if isinstance(op, ops.Assume)]
        while conditions:
            match conditions.pop().producer:
                case ops.Elementwise(formula=Formula.AND, inputs=inputs):
                    conditions += inputs
                case ops.Elementwise(formula=formula, inputs=(left, right)) if formula in COMPARISONS:
                    for value, assumed in _assumed_ranges(formula, left, right):
                        if value in own:
                            self._assumed[value] = assumed.meet(self._assumed.get(value, Range.of(value.dtype)))

    def _visit(self, region: Region) -> None:
        if region in self._unsettled:
            for op in self._unsettled[region]:
                self._visit_op(op)
            return
        unsettled = self._unsettled[region] = []
        for op in region.ops:
            if op.regions or (op.results and not self._provisional.isdisjoint(op.operands)):
                unsettled.append(op)
                self._provisional.update(op.results)
                if isinstance(op, ops.Loop):
                    is_fixed = self._provisional.isdisjoint((op.start, op.stop, op.step))
                    self._provisional.update(op.body.arguments[is_fixed:])
            self._visit_op(op)

    def _visit_op(self, op: Op) -> None:
        if isinstance(op, ops.Loop):
            self._visit_loop(op)
            return
        if isinstance(op, ops.Specialize):
            for role in op.roles:
                self._copies = role.copies
                self._visit(role.body)
        else:
            for inner in op.regions:
                self._visit(inner)
        for i, value in enumerate(op.results):
            if isinstance(value.type, Tile) and not value.dtype.is_float:
                self._set(value, self._result(op, i) or Range.of(value.dtype))

    def _result(self, op: Op, i: int) -> Range | None:
        match op:
            case ops.Constant():
                return Range.exactly(int(op.value))
            case ops.Arange():
                return Range(0, op.extent - 1, int(op.extent > 1))
            case ops.Position():
                return self._position(op)
            case ops.Elementwise() if not any(value.dtype.is_float for value in op.inputs):
                found = _apply(op.formula, [self[value] for value in op.inputs], op.dtype)
                factors = self._bounded[op.result] = self._factors_above(op.result)
                high = max(found.low, 0, prod(self[x].high for x in factors) - 1) if factors else found.high
                return Range(found.low, min(found.high, high), found.multiple)
            case traits.Rearranges():
                return self[op.x]
            case ops.If():
                return self[op.then.results[i]].join(self[op.otherwise.results[i]])
        return None

    def _factors_above(self, value: Value) -> list[Value]:
        """Factors whose exact product is above the value, unless that is 0. It is empty where none are known.

        In `for i in range(A * B)`, `i // B` is below `A`. That holds even if `A * B` wraps, which only lowers it.
        """
        match value.producer:
            case ops.Elementwise(formula=Formula.MOD, inputs=(_, y)) if value.dtype is I64 and self[y].low >= 0:
                return self._factors(y)
            case ops.Elementwise(formula=Formula.FLOOR_DIV, inputs=(x, y)) if self._bounded.get(x):
                rest, divisors = Counter(self._bounded[x]), self._factors(y)
                rest.subtract(divisors)
                is_exact = divisors and prod(self[each].high for each in divisors) <= I64.limits[1]
                return list(rest.elements()) if is_exact and min(rest.values()) >= 0 else []
        return []

    def _factors(self, value: Value, depth: int = 0) -> list[Value]:
        """The value as a product of factors that are not negative, or an empty list."""
        match value.producer:
            case ops.Elementwise(formula=Formula.MUL, inputs=(x, y)) if depth < _MOST_FACTOR_DEPTH:
                if (left := self._factors(x, depth + 1)) and (right := self._factors(y, depth + 1)):
                    return left + right
        return [value] if self[value].low >= 0 else []

    def _position(self, op: ops.Position) -> Range:
        match op.quantity:
            case ops.Quantity.PROGRAM_ID:
                return Range(0, self.grid[op.axis] - 1)
            case ops.Quantity.NUM_PROGRAMS:
                return Range(1, self.grid[op.axis])
            case ops.Quantity.NUM_SMS:
                return Range(1, _MOST_SMS)
            case ops.Quantity.CLUSTER_RANK:
                return Range(0, self._program.cluster_size - 1)
            case ops.Quantity.ROLE_ID:
                return Range(0, self._copies - 1)

    def _visit_loop(self, op: ops.Loop) -> None:
        counts_up = self[op.start].low >= 0 and self[op.step].low >= 0
        self._bounded[op.counter] = self._factors(op.stop) if op.stop and counts_up else []
        self._set(op.counter, self._counter(op))
        carries = [tied for tied in op.ties() if not tied[1].dtype.is_float]
        guesses = {}
        for first, inside, following, _ in carries:
            known = self[first]
            if inside.dtype is I64 and (steps := _steps(following, inside, 0)) is not None:
                known = Range(known.low, known.high + _COUNTER_BOUND, gcd(known.multiple, steps)).wrapped(I64)
            elif self._gave_up:
                known = Range.of(inside.dtype)
            else:
                known = guesses[inside] = known.join(self._carried[inside][0]) if inside in self._carried else known
            self._set(inside, known)
        self._visit(op.body)
        for first, inside, following, result in carries:
            if inside in guesses and (joined := guesses[inside].join(self[following])) != guesses[inside]:
                self._widen(inside, guesses[inside], joined)
            self._set(result, self[first].join(self[following]))

    def _widen(self, value: Value, old: Range, new: Range) -> None:
        times = self._carried[value][1] + 1 if value in self._carried else 1
        if times >= _WIDEN_AFTER:
            low, high = value.dtype.limits
            high = _WIDENING_THRESHOLD if new.high <= _WIDENING_THRESHOLD < high else high
            new = Range(low if new.low < old.low else new.low, high if new.high > old.high else new.high, new.multiple)
        self._carried[value], self._changed = (new, times), True

    def _counter(self, op: ops.Loop) -> Range:
        start, step = self[op.start], self[op.step]
        multiple = gcd(start.multiple, step.multiple)
        if op.stop is None:
            small = 0 <= step.low <= step.high <= _SMALL_STEP
            return Range(start.low, start.high + _COUNTER_BOUND, multiple).wrapped(I64) if small else Range.of(I64)
        stop = self[op.stop]
        low = start.low if step.low >= 0 else min(start.low, stop.low + 1)
        high = start.high if step.high <= 0 else stop.high - 1 if step.low >= 0 else max(start.high, stop.high - 1)
        return Range(low, max(low, high - high % multiple if multiple else high), multiple)

    def always_runs(self, op: ops.Loop) -> bool:
        if op.stop is None:
            return True
        start, stop, step = self[op.start], self[op.stop], self[op.step]
        return (step.low > 0 and start.high < stop.low) or (step.high < 0 and start.low > stop.high)


def _steps(value: Value, base: Value, depth: int) -> int | None:
    """If the value is `base` plus small constants that are not negative, their greatest common divisor."""
    if value is base:
        return 0
    op, parts = value.producer, list[int | None]([None])
    if op is None or depth > 12:
        return None
    i = op.results.index(value)
    match op:
        case ops.Elementwise(formula=Formula.ADD, inputs=(left, right)):
            if constant_of(left) is not None:
                left, right = right, left
            if (step := constant_of(right)) is not None and 0 <= step <= _SMALL_STEP:
                parts = [int(step), _steps(left, base, depth + 1)]
        case ops.If():
            parts = [_steps(region.results[i], base, depth + 3) for region in op.regions]
        case ops.Loop():
            inner = _steps(op.body.results[i + 1], op.body.arguments[i + 1], depth + 2)
            parts = [inner, _steps(op.initial[i], base, depth + 2)]
    return None if None in parts else gcd(*filter(None, parts))


def _assumed_ranges(formula: Formula, left: Value, right: Value) -> list[tuple[Value, Range]]:
    if constant_of(right) is None:
        mirrored = {Formula.LT: Formula.GT, Formula.LE: Formula.GE, Formula.GT: Formula.LT, Formula.GE: Formula.LE}
        formula, left, right = mirrored.get(formula, formula), right, left
    if (number := constant_of(right)) is None or not left.dtype.is_integer:
        return []
    bound, (low, high) = int(number), left.dtype.limits
    match formula, left.producer:
        case Formula.EQ, ops.Elementwise(formula=Formula.MOD, inputs=(value, divisor)) if bound == 0:
            return [(value, Range(low, high, abs(int(constant_of(divisor) or 1))))]
        case Formula.EQ, _:
            return [(left, Range(bound, bound, abs(bound) or 1))]
        case Formula.LT | Formula.LE, _:
            return [(left, Range(low, bound - (formula is Formula.LT)))]
        case Formula.GT | Formula.GE, _:
            return [(left, Range(bound + (formula is Formula.GT), high))]
    return []


def _apply(formula: Formula, inputs: Sequence[Range], dtype: DType) -> Range:
    if formula in COMPARISONS:
        return _compare(formula, *inputs)
    if formula is Formula.CAST and dtype.bits == 1:
        return Range.of(dtype)
    return (_unwrapped(formula, inputs, dtype.bits) or Range.of(dtype)).wrapped(dtype)


def _compare(formula: Formula, a: Range, b: Range) -> Range:
    if formula in (Formula.GT, Formula.GE):
        a, b = b, a
    if formula in (Formula.EQ, Formula.NE):
        same, apart = a.low == a.high == b.low == b.high, a.high < b.low or b.high < a.low
        holds, fails = (same, apart) if formula is Formula.EQ else (apart, same)
    else:
        strict = formula in (Formula.LT, Formula.GT)
        holds, fails = a.high + strict <= b.low, a.low + strict > b.high
    return Range.exactly(int(holds)) if holds or fails else Range(0, 1)


def _unwrapped(formula: Formula, inputs: Sequence[Range], bits: int) -> Range | None:
    """The range of the formula's result, ignoring overflow."""
    a, b = inputs[0], inputs[-1]
    common, shift = gcd(a.multiple, b.multiple), b.constant if b.constant is not None and 0 <= b.low < bits else None
    match formula:
        case Formula.CAST:
            return a
        case Formula.ADD:
            return Range(a.low + b.low, a.high + b.high, common)
        case Formula.SUB:
            return Range(a.low - b.high, a.high - b.low, common)
        case Formula.NEG:
            return Range(-a.high, -a.low, a.multiple)
        case Formula.ABS:
            return Range(max(0, a.low, -a.high), max(a.high, -a.low), a.multiple)
        case Formula.MUL:
            corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return Range(min(corners), max(corners), a.multiple * b.multiple)
        case Formula.FLOOR_DIV | Formula.CEIL_DIV if b.low >= 0:
            return _quotient(a, b, up=formula is Formula.CEIL_DIV)
        case Formula.MOD if b.low >= 0:
            return Range(0, max(0, min(b.high - 1, a.high if a.low >= 0 else b.high)), common)
        case Formula.MAXIMUM:
            return Range(max(a.low, b.low), max(a.high, b.high), common)
        case Formula.MINIMUM:
            return Range(min(a.low, b.low), min(a.high, b.high), common)
        case Formula.WHERE:
            return inputs[1].join(b) if a.constant is None else inputs[1] if a.constant else b
        case Formula.AND if a.low >= 0 or b.low >= 0:
            high = min(x.high for x in (a, b) if x.low >= 0)
            return Range(min(a.low, b.low) if bits == 1 else 0, high, max(a.alignment, b.alignment))
        case Formula.OR | Formula.XOR if a.low >= 0 and b.low >= 0:
            low = max(a.low, b.low) if formula is Formula.OR else 0
            return Range(low, next_power_of_two(max(a.high, b.high) + 1) - 1, min(a.alignment, b.alignment))
        case Formula.SHIFT_LEFT if shift is not None:
            return Range(a.low << shift, a.high << shift, a.multiple << shift)
        case Formula.SHIFT_RIGHT if shift is not None:
            return _quotient(a, Range.exactly(1 << shift), up=False)
        case Formula.POPCOUNT | Formula.CLZ | Formula.CTZ:
            return Range(0, bits)
    return None


def _quotient(a: Range, b: Range, up: bool) -> Range:
    corners = [-(-x // y) if up else x // y for x in (a.low, a.high) for y in (max(1, b.low), max(1, b.high))]
    corners += [0] * (b.low == 0)
    exact = b.constant and a.multiple % b.low == 0
    return Range(min(corners), max(corners), a.multiple // b.low if exact else 1)
