"""Size expressions as C statements, which compute the same values as `size_expressions.evaluate`.

`cdiv(M, 128)` becomes one variable for each operand and one for the result. The C compiler's front end therefore never
sees a constant operand, and cannot warn about one, such as a division by zero.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tilewright.lang.errors import Error
from tilewright.runtime.aot.export.c_syntax import is_narrow, literal, type_of
from tilewright.semantic.ir.dtypes import BOOL, DType
from tilewright.semantic.ir.formulas import COMPARISONS, Formula
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.size_expressions import Apply, Atom, Expression, fold, operand_dtype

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
        """Declares a variable of `dtype` that holds the expression, and returns its name."""
        return self._declare(fold(expression, self._leaf, self._apply), dtype)

    def _declare(self, term: str | Number, dtype: DType) -> str:
        """A term is C text, or a literal that is yet to be spelled in a dtype."""
        return self.variable(type_of(dtype), term if isinstance(term, str) else literal(term, dtype))

    def _leaf(self, x: Atom) -> str | Number:
        return self._names[x][0] if isinstance(x, str) else x

    def _dtype(self, x: Expression) -> DType | None:
        return x.dtype if isinstance(x, Apply) else self._names[x][1] if isinstance(x, str) else None

    def _apply(self, node: Apply[Atom], operands: Iterator[str | Number]) -> str:
        formula, dtype, common = node.formula, node.dtype, operand_dtype(node, map(self._dtype, node.operands))
        dtypes = [BOOL if formula is Formula.WHERE else common, common, common]
        names = dict(zip("abc", map(self._declare, operands, dtypes)))
        if formula is Formula.WHERE or not (is_narrow(common) or is_narrow(dtype)):
            if formula is Formula.CAST:
                return f"({type_of(dtype)})({_cast(names['a'], common, dtype)})"
            if form := (_FLOAT if common.is_float else _SIGNED if common.is_signed else _UNSIGNED).get(formula):
                text = form.format(**names, bits=common.bits, mask=f"UINT64_C({(1 << common.bits) - 1})")
                return f"({type_of(dtype)})({text})"
        raise Error(
            f"a launcher in C cannot evaluate `{formula.spelling}` for `{dtype if is_narrow(dtype) else common}`, "
            "which an extent, a fill, a `require` or the grid uses; pass that value as a scalar argument"
        )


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
