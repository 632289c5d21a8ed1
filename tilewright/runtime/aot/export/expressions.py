"""The launcher's expressions as C statements, with the values that `runtime.evaluation` gives them.

`("CEIL_DIV", "i64", "M", 128)` becomes one variable for each operand and one for the result. No operand is ever a
constant to the C compiler's front end, so none can draw a warning such as for a division by zero.
"""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.lang.errors import Error
from tilewright.runtime.aot.export.spelling import is_narrow, literal, type_of
from tilewright.semantic.ir.dtypes import BOOL, DTYPES, F64, I64, U64, DType
from tilewright.semantic.ir.formulas import COMPARISONS, CONVERSIONS, Formula
from tilewright.semantic.ir.size_expressions import Expression

_ANY = {
    **{formula: f"{{a}} {formula.spelling} {{b}}" for formula in COMPARISONS},
    Formula.WHERE: "{a} ? {b} : {c}",
}
_INTEGER = _ANY | {
    Formula.ADD: "(uint64_t){a} + (uint64_t){b}",
    Formula.SUB: "(uint64_t){a} - (uint64_t){b}",
    Formula.MUL: "(uint64_t){a} * (uint64_t){b}",
    Formula.NEG: "0 - (uint64_t){a}",
    Formula.MINIMUM: "{a} < {b} ? {a} : {b}",
    Formula.MAXIMUM: "{a} > {b} ? {a} : {b}",
    Formula.AND: "{a} & {b}",
    Formula.OR: "{a} | {b}",
    Formula.XOR: "{a} ^ {b}",
    Formula.INVERT: "{a} ^ {mask}",
    Formula.SHIFT_LEFT: "(uint64_t){b} < {bits} ? (uint64_t){a} << {b} : 0",
    Formula.NEXT_POW2: "{a} <= 1 ? 1 : tw_next_pow2({a})",
    Formula.POPCOUNT: "__builtin_popcountll({a} & {mask})",
    Formula.CLZ: "{a} ? __builtin_clzll({a} & {mask}) - (64 - {bits}) : {bits}",
    Formula.CTZ: "{a} ? __builtin_ctzll({a}) : {bits}",
}
_SIGNED = _INTEGER | {
    Formula.ABS: "{a} < 0 ? 0 - (uint64_t){a} : (uint64_t){a}",
    Formula.FLOOR_DIV: "tw_floor_div({a}, {b})",
    Formula.CEIL_DIV: "tw_floor_div({a}, {b}) + (tw_mod({a}, {b}) != 0)",
    Formula.MOD: "tw_mod({a}, {b})",
    Formula.SHIFT_RIGHT: "{a} >> ((uint64_t){b} < {bits} ? {b} : {bits} - 1)",
}
_UNSIGNED = _INTEGER | {
    Formula.ABS: "{a}",
    Formula.FLOOR_DIV: "{b} ? {a} / {b} : 0",
    Formula.CEIL_DIV: "{b} ? {a} / {b} + ({a} % {b} != 0) : 0",
    Formula.MOD: "{b} ? {a} % {b} : 0",
    Formula.SHIFT_RIGHT: "{b} < {bits} ? {a} >> {b} : 0",
}
_FLOAT = _ANY | {
    Formula.ADD: "{a} + {b}",
    Formula.SUB: "{a} - {b}",
    Formula.MUL: "{a} * {b}",
    Formula.DIV: "{a} / {b}",
    Formula.NEG: "-{a}",
    Formula.ABS: "__builtin_fabs({a})",
    Formula.MINIMUM: "{a} != {a} || {a} < {b} || ({a} == {b} && __builtin_signbit({a})) ? {a} : {b}",
    Formula.MAXIMUM: "{a} != {a} || {a} > {b} || ({a} == {b} && __builtin_signbit({b})) ? {a} : {b}",
}


class Statements:
    """The body of a C function. `names` gives the C expression and the dtype of each dimension and scalar."""

    def __init__(self, names: Mapping[str, tuple[str, DType]]) -> None:
        self.lines: list[str] = []
        self._names, self._count = names, 0

    def add(self, *lines: str) -> None:
        self.lines += lines

    def variable(self, kind: str, value: str) -> str:
        self._count += 1
        self.add(f"{kind} tw_{self._count} = {value};")
        return f"tw_{self._count}"

    def value(self, expression: Expression, dtype: DType) -> str:
        """A new variable of the dtype."""
        if isinstance(expression, str):
            return self.variable(type_of(dtype), self._names[expression][0])
        if isinstance(expression, tuple):
            return self.variable(type_of(dtype), f"({type_of(DTYPES[expression[1]])})({self._formula(expression)})")
        return self.variable(type_of(dtype), literal(expression, dtype))

    def _dtype(self, expression: Expression) -> DType | None:
        if isinstance(expression, str):
            return self._names[expression][1]
        return DTYPES[expression[1]] if isinstance(expression, tuple) else None

    def _formula(self, expression: tuple) -> str:
        formula, dtype, operands = Formula[expression[0]], DTYPES[expression[1]], expression[2:]
        common = dtype
        if formula in COMPARISONS | CONVERSIONS:
            common = next(filter(None, map(self._dtype, operands)), None) or _widest(operands[0])
        kinds = [BOOL, common, common] if formula is Formula.WHERE else [common] * len(operands)
        names = dict(zip("abc", map(self.value, operands, kinds)))
        if formula is Formula.WHERE or not (is_narrow(common) or is_narrow(dtype)):
            if formula is Formula.CAST:
                return _cast(names["a"], common, dtype)
            if form := (_FLOAT if common.is_float else _SIGNED if common.is_signed else _UNSIGNED).get(formula):
                return form.format(**names, bits=common.bits, mask=f"UINT64_C({(1 << common.bits) - 1})")
        raise Error(
            f"a launcher in C cannot work out `{formula.spelling}` for `{dtype if is_narrow(dtype) else common}`, "
            "which an extent, a fill, a `require` or the grid uses; pass that value as a scalar argument"
        )


def _widest(number: object) -> DType:
    if isinstance(number, bool | float):
        return BOOL if isinstance(number, bool) else F64
    return U64 if isinstance(number, int) and number > I64.limits[1] else I64


def _cast(a: str, source: DType, dtype: DType) -> str:
    if dtype is BOOL:
        return f"{a} != 0"
    if not (source.is_float and dtype.is_integer):
        return a
    (low, high), kind = dtype.limits, type_of(dtype)
    least, most = (f"({kind}){literal(limit, dtype)}" for limit in (low, high))
    return (
        f"{a} != {a} ? 0 : {a} <= {float(low).hex()} ? {least} : {a} >= {float(high + 1).hex()} ? {most} : ({kind}){a}"
    )
