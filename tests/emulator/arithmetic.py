"""The ops of the `arith` and `llvm` dialects whose result depends on their operands alone.

Each entry of `PURE` takes a decoded op and returns a function of arrays.
"""

import math
import operator
from functools import partial

import numpy as np

from emulator import floats
from emulator.faults import Fault, require
from emulator.values import SIGNED, bits_of, columns, poisoned, side_by_side, signed


def _either(of_bits, of_predicates):
    return lambda op: of_predicates if op.types[0].kind == "b" else of_bits


def _same(function):
    return lambda op: function


def _also_of_vectors(function):
    def of_vectors(*vectors):
        return [function(*elements) for elements in zip(*vectors, strict=True)]

    return lambda op: of_vectors if isinstance(op.types[0], tuple) else function


def _divide(a, b, is_signed, remainder):
    require(b != 0, "undefined", "division by zero")
    if not is_signed:
        return a % b if remainder else a // b
    a, b = signed(a), signed(b)
    require((a != np.iinfo(a.dtype).min) | (b != -1), "undefined", "the least integer is divided by -1")
    rest = np.fmod(a, b)
    return bits_of(rest if remainder else (a - rest) // b)


def _shift(function):
    return _same(lambda a, b: poisoned(function(a, b), b >= 8 * a.itemsize))


def _compare_integers(op):
    name = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")[op.attribute("predicate").value]
    compare = getattr(operator, name[-2:])
    return (lambda a, b: compare(signed(a), signed(b))) if name[0] == "s" else compare


def _compare_floats(op):
    names = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"
    name = names.split()[op.attribute("predicate").value]
    if name == "uno":
        return lambda a, b: np.isnan(a) | np.isnan(b)
    require(hasattr(operator, name[1:]), "unmodelled", f"the comparison {name}")
    compare = getattr(operator, name[1:])
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), name[0] == "u", compare(a, b))


def _truncate(op):
    return (lambda x: (x & 1).astype(bool)) if op.types[0].kind == "b" else lambda x: x.astype(op.types[0])


def _bitcast(op):
    def cast(x):
        if isinstance(x, list):
            require(all(part is not None for part in x), "undefined", "a vector is used with poison in it")
            x = side_by_side(x)
        if isinstance(op.types[0], tuple):
            return columns(x.view(op.types[0][1]).reshape(len(x), -1))
        return x.view(op.types[0]).reshape(-1)

    return cast


def _insert(vector, x, position):
    return [x if i == position[0] else old for i, old in enumerate(vector)]


def _extract(vector, position):
    require(position < len(vector), "undefined", "an element past the end of a vector is taken")
    return vector[position[0]] if (position == position[0]).all() else np.choose(position, vector)


def leading_zeros(x):
    shift = 1
    while shift < 8 * x.itemsize:
        x, shift = x | x >> shift, 2 * shift
    return np.bitwise_count(~x).astype(x.dtype)


def _count_zeros(count):
    def build(op):
        zero_is_poison = bool(op.attribute("is_zero_poison").value)
        return lambda x: poisoned(count(x), (x == 0) & zero_is_poison)

    return build


def _intrinsic(op):
    functions = {
        "floor": np.floor,
        "ceil": np.ceil,
        "trunc": np.trunc,
        "roundeven": np.rint,
        "sqrt": np.sqrt,
        "arithmetic.fence": lambda x: x,
        "copysign": np.copysign,
        "ldexp": lambda x, power: np.ldexp(x, signed(power)),
        "ctpop": lambda x: np.bitwise_count(x).astype(x.dtype),
        "fptosi.sat": lambda x: bits_of(floats.saturated(x, SIGNED[op.types[0].itemsize])),
        "fptoui.sat": lambda x: floats.saturated(x, op.types[0]),
    }
    name = op.attribute("intrin").value.removeprefix("llvm.")
    require(name in functions, "unmodelled", f"the intrinsic {name}")
    return functions[name]


_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "fmod")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "asin", "acos", "atan", "atan2", "pow")},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _call(op):
    """libdevice is within a few units in the last place of these."""
    callee, dtype = op.attribute("callee").value, op.types[0]
    for name, function in _LIBDEVICE.items():
        if callee == f"__nv_{name}" + {4: "f", 8: ""}.get(dtype.itemsize, "?"):
            return lambda *inputs: function(*(x.astype(np.float64) for x in inputs)).astype(dtype)  # noqa: B023
    raise Fault("unmodelled", f"libdevice has no {callee} for {dtype}")


PURE = {
    "arith.addi": _either(np.add, np.logical_xor),
    "arith.subi": _either(np.subtract, np.logical_xor),
    "arith.muli": _same(np.multiply),
    "arith.andi": _same(np.bitwise_and),
    "arith.ori": _same(np.bitwise_or),
    "arith.xori": _same(np.bitwise_xor),
    "arith.divui": _same(partial(_divide, is_signed=False, remainder=False)),
    "arith.remui": _same(partial(_divide, is_signed=False, remainder=True)),
    "arith.divsi": _same(partial(_divide, is_signed=True, remainder=False)),
    "arith.remsi": _same(partial(_divide, is_signed=True, remainder=True)),
    "arith.shli": _shift(np.left_shift),
    "arith.shrui": _shift(np.right_shift),
    "arith.shrsi": _shift(lambda a, b: bits_of(signed(a) >> signed(b))),
    "arith.cmpi": _compare_integers,
    "arith.select": _same(np.where),
    "arith.trunci": _truncate,
    "arith.extui": lambda op: lambda x: x.astype(op.types[0]),
    "arith.extsi": lambda op: lambda x: signed(x).astype(op.types[0]),
    "arith.addf": _also_of_vectors(np.add),
    "arith.subf": _also_of_vectors(np.subtract),
    "arith.mulf": _also_of_vectors(np.multiply),
    "arith.divf": _same(np.divide),
    "arith.negf": _same(np.negative),
    "arith.maximumf": _same(partial(floats.extreme, greatest=True)),
    "arith.minimumf": _same(partial(floats.extreme, greatest=False)),
    "arith.cmpf": _compare_floats,
    "arith.extf": lambda op: lambda x: floats.rounded(x, op.types[0]),
    "arith.truncf": lambda op: lambda x: floats.rounded(x, op.types[0]),
    "arith.uitofp": lambda op: lambda x: floats.rounded(x, op.types[0]),
    "arith.sitofp": lambda op: lambda x: floats.rounded(signed(x), op.types[0]),
    "arith.bitcast": _bitcast,
    "llvm.bitcast": _bitcast,
    "llvm.ptrtoint": lambda op: lambda x: x.astype(op.types[0]),
    "llvm.insertelement": _same(_insert),
    "llvm.extractelement": _same(_extract),
    "llvm.extractvalue": lambda op: operator.itemgetter(*op.attribute("position")),
    "llvm.intr.fma": _also_of_vectors(floats.fma),
    "llvm.intr.fabs": _same(np.abs),
    "llvm.intr.ctlz": _count_zeros(leading_zeros),
    "llvm.intr.cttz": _count_zeros(lambda x: np.bitwise_count(~x & (x - 1)).astype(x.dtype)),
    "llvm.call_intrinsic": _intrinsic,
    "llvm.call": _call,
}
