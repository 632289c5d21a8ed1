"""Cases for what the Ascend back end writes in a way of its own. The simulator, on the source as written, is right."""

from itertools import product

import numpy as np
from backends import as_written
from cases import Case

from tilewright.semantic.ir.dtypes import DTYPES

INTEGERS = ("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64")
FLOATS = ("f16", "bf16", "f32")
_COMPARISONS = ["a < b", "a <= b", "a > b", "a >= b", "a == b", "a != b", "maximum(a, b)", "minimum(a, b)"]
_NUMBERS = [*_COMPARISONS, "a + b", "a - b", "a * b", "-a", "abs(a)", "where(a < b, a, b)"]
_BITS = ["a & b", "a | b", "a ^ b", "~a"]
_INTEGERS = ["a << b", "a >> b", "popcount(a)", "clz(a)", "ctz(a)", "next_pow2(a)"]
_DIVISIONS = ["a // b", "a % b", "cdiv(a, b)"]
_EXACT = ["a / b", "floor(a)", "ceil(a)", "trunc(a)", "round(a)", "sqrt(a)"]
_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf", "rsqrt", "tanh_approx")


def simulated(name, source, inputs, **tolerances):
    def reference(**arguments):
        return as_written(case, arguments)

    return (case := Case(name, source, inputs, reference, **tolerances))


def hard_values(name):
    dtype = DTYPES[name]
    if dtype.is_float:
        values = [0, -0.0, 0.3, -0.5, 1, 1.5, -2.5, 3, 127.5, -129, 256, 1e-4, 6e4, 2**23 - 0.5, 2**31, -(2.0**63)]
        with np.errstate(over="ignore"):
            return np.array([*values, 1e-30, 2.0**32, np.inf, -np.inf, np.nan]).astype(dtype.numpy)
    low, high = dtype.limits
    ties = [(1 << n) + (1 << n - 8) + 1 for n in (24, 30, 40, 62)]  # Rounded twice, these would be ties in `bf16`.
    values = [0, 1, 2, 3, 7, -1, -7, dtype.bits - 1, dtype.bits, 200, 40000, 2**24 + 1, low, low + 1, high, *ties]
    return np.array([x for x in values if low <= x <= high], dtype.numpy)


def _formulas(name, expressions, title, scalar, **tolerances):
    """Each expression, with its dtype, on every pair of hard values."""
    results = ", ".join(f"r{i}: {dtype}[N]" for i, (_, dtype) in enumerate(expressions))
    at = "program_id(0)" if scalar else "program_id(0) * 64 +: 64"
    lines = [
        f"kernel k(x: &{name}[N], y: &{name}[N]) -> ({results}):",
        f"launch grid={'N' if scalar else 'cdiv(N, 64)'}",
    ]
    lines += [f"a, b = load(x[{at}]), load(y[{at}])"]
    lines += [f"store(r{i}[{at}], {text})" for i, (text, _) in enumerate(expressions)]
    x, y = (each.ravel()[:: 5 if scalar else 1].copy() for each in np.meshgrid(*[hard_values(name)] * 2))
    title = f"{title}-{name}-{'scalars' if scalar else 'tiles'}"
    return simulated(title, "\n    ".join(lines) + "\n", lambda random: {"x": x.copy(), "y": y.copy()}, **tolerances)


def _formula_cases(name, scalar):
    def typed(texts):
        return [(text, "bool" if text in _COMPARISONS[:6] else name) for text in texts]

    others = [x for x in ("bool", *INTEGERS, *FLOATS) if "u64" not in (x, name) or not {x, name} & set(FLOATS)]
    casts = [(f"a.to({x})", x) for x in others] + [(f"a.to({x}).to({name})", name) for x in others]
    if name != "bool" and DTYPES[name].bits < 64:
        casts += [(f'a.to({x}, rounding="{way}")', x) for x, way in product(FLOATS, ("zero", "down", "up"))]
    yield _formulas(name, casts, "casts", scalar)
    if name in FLOATS:
        yield _formulas(name, typed(_NUMBERS + _EXACT), "exact", scalar)
        functions = typed([*(f"{function}(a)" for function in _FUNCTIONS), "pow(a, b)", "fma(a, b, a)"])
        yield _formulas(name, functions, "functions", scalar, rtol=2.0 ** (2 - DTYPES[name].mantissa_bits))
    elif name == "bool":
        yield _formulas(name, typed(_COMPARISONS + _BITS + ["where(a, a, b)"]), "exact", scalar)
    else:
        wide = ["mulhi(a, b)"] * (DTYPES[name].bits < 64) + _DIVISIONS * (name != "u64")
        yield _formulas(name, typed(_NUMBERS + _BITS + _INTEGERS + wide), "exact", scalar)


def _small_integers(random, shape, dtype="f32"):
    return random.integers(-4, 5, shape).astype(DTYPES[dtype].numpy)


def _on_matrix(name, body, result="f32[M, N] = 9", shape=(13, 21), **scalars):
    declared = "".join(f", {scalar}: i64" for scalar in scalars)
    lines = "".join(f"    {line}\n" for line in body)
    source = f"kernel k(x: &f32[M, N]{declared}) -> (y: {result}):\n{lines}"
    return simulated(name, source, lambda random: {"x": _small_integers(random, shape), **scalars})


_WINDOWS = {
    "box": ["store(y[j +: 8, i +: 16], load(x[i +: 8, j +: 16], other=5) + 1)"],
    "turned": ["store(y.T[i +: 16, j +: 8], load(x.T[j +: 16, i +: 8], other=5))"],
    "column": ["store(y[i +: 16, j], load(x[j, i +: 16], other=5) + load(x[j +: 16, i]))"],
    "element": ["store(y[1, 2], load(x[i, j], other=5))", "store(y[i, j], 7)"],
    "narrowed": ["store(y[1:9, j:i + 9][0 +: 16, 0 +: 16], load(x[i:j + 8, 2:][0 +: 16, -1 +: 16], other=5))"],
    "tile-as-other": ["store(y[0 +: 8, 0 +: 16], load(x[i +: 8, j +: 16], other=load(x[0 +: 8, 0 +: 16]) * 9))"],
    "masks": [
        "v = load(x[i +: 8, j +: 16], mask=arange(16)[None, :] != 3, other=5) + load(x[0 +: 8, 0 +: 16], mask=i > 0)",
        "store(y[j +: 8, i +: 16], v, mask=v > 0)",
        "store(y[12, 0 +: 8], 1, mask=j > 0)",
    ],
}
_ORIGINS = ((0, 0), (7, 9), (-3, 2), (4, -17), (40, 1), (2**63 - 1, -(2**63)))
_RANGES = ((0, 7, 2), (7, -2, -3), (3, 3, 1), (0, 5, 0), (2**63 - 4, 2**63 - 1, 2), (-(2**63), 2**63 - 1, 2**62))
_LOOP = [
    "total, count = zeros(f32[32]), 0",
    "for at in range(start, stop, step):",
    "    total, count = total + load(x[at % 13, 0 +: 32]), count + 1",
    "for at in range(start, stop, step):",
    "    if at % 3 == 1:",
    "        break",
    "    total = total * 2",
    "store(y[0, 0 +: 32], total)",
    "store(y[1, 0], count.to(f32))",
]
_A, _B = "load(a[0 +: 32, k +: 32])", "load(b[k +: 32, 0 +: 32])"
_PRODUCTS = {
    "plain": [f"acc = dot({_A}, {_B}, acc)"],
    "turned": [f"acc = dot({_B}.T, {_A}.T, acc)"],
    "twice": [f"acc = dot({_A}, {_B}, dot({_A}, {_B}, acc))"],
    "skipping": ["if k > 0:", f"    acc = dot({_A}, {_B}, acc)"],
    "leaving": [f"acc = dot({_A}, {_B}, acc)", "if k > 0:", "    break"],
    "nested": ["for j in range(k // 32):", f"    acc = dot({_A}, {_B}, acc)"],
    "chosen": [f"acc = dot({_A} if k > 0 else load(a[1 +: 32, 0 +: 32]), {_B}, acc)"],
    "sliced": [f"acc = dot(load(a[0 +: 64, k +: 32])[0:32, :], {_B}, acc)"],
    "sliced-and-scaled": [f"acc = dot(load(a[0 +: 64, k +: 64])[8:40, 8:40] * 1, {_B}, acc)"],
    "padded-with-ones": [f"acc = dot(load(a[0 +: 32, k +: 32], other=1), {_B[:-1]}, other=1), acc)"],
    "padded-at-the-start": [f"acc = dot(load(a[-3 +: 32, k - 5 +: 32]), {_B}, acc)"],
    "batch": [
        "left, right = load(a[0 +: 64, k +: 32]), load(b[k +: 64, 0 +: 32])",
        "acc += sum(dot(left.reshape([2, 32, 32]), right.reshape([2, 32, 32])), axis=0)",
    ],
}


def _product(name, body, dtype="f16", depth=75):
    """The padded rows and columns of the product are stored too."""
    total = "i32" if dtype == "i8" else "f32"
    lines = [
        f"kernel k(a: &{dtype}[M, K], b: &{dtype}[K, N]) -> (c: {total}[32, 32]):",
        f"acc = zeros({total}[32, 32])",
    ]
    lines += ["for k in range(0, K, 32):", *(f"    {line}" for line in body), "store(c, acc)"]

    def inputs(random):
        return {"a": _small_integers(random, (19, depth), dtype), "b": _small_integers(random, (depth, 27), dtype)}

    return simulated(f"dot-{name}-{dtype}-{depth}", "\n    ".join(lines) + "\n", inputs)


_AA = "dot(load(a[0]), load(a[1]))"
_AROUND_PRODUCTS = {
    "loaded-index": ["store(c[0], dot(load(a[load(t[n])]), load(a[1])))"],
    "index-in-a-tile": ["store(c[0], dot(load(a[load(t[0 +: 8])[n]]), load(a[1])))"],
    "written-index": ["store(t[0], n)", "store(c[0], dot(load(a[load(t[0])]), load(a[1])))"],
    "float-condition": ["if load(a[0, 0, n]).to(f16) > -9:", f"    store(c[0], {_AA})"],
    "slice": [f"store(c[0, 0:16, 0:16], {_AA}[8:24, 8:24])"],
    "row": [f"store(c[0, 1], {_AA}[3])"],
    "before-the-edge": [f"store(c[0, -3 +: 32, -n +: 32], {_AA})"],
    "strided": [f"store(c[:, :, 1], {_AA})"],
    "batch": ["store(c[0 +: 2], dot(load(a[n +: 2]), load(a[0 +: 2])))"],
    "to-bytes": [f"store(bytes, {_AA}.to(i8))"],
    "operand-summed": ["v = load(a[n +: 1, 0 +: 32, :][0])", "store(c[0], dot(v.T, v) + sum(v, axis=0)[None, :])"],
    "product-carried": [
        "x = load(a[0]).to(f32)",
        "for i in range(n - 1):",
        "    x = dot(x, x)",
        "store(c[0], x.to(i32))",
    ],
    "while": [
        "acc, i = zeros(i32[32, 32]), 0",
        "while i < n:",
        "    acc, i = dot(load(a[i]), load(a[1]), acc), i + 1",
        "store(c[0], acc)",
    ],
}


def _around_product(name, body):
    header = "kernel k(a: &i8[E, 32, 32], t: &mut i32[L], n: i32) -> (c: i32[32, 32, 32] = 0, bytes: i8[32, 32] = 0):"

    def inputs(random):
        return {"a": _small_integers(random, (3, 32, 32), "i8") * np.int8(9), "t": np.int32([0, 1, 2, 1]), "n": 2}

    return simulated(f"around-dot-{name}", "\n    ".join([header, *body]) + "\n", inputs)


def _reductions(name):
    texts = [
        "max(v, axis=0)",
        "min(v, axis=0)",
        "argmax(v, axis=0)",
        "any(v != v[1][None, :], axis=0)",
        "sum(v, axis=0)",
    ]
    total = "f32" if name in FLOATS else name if DTYPES[name].bits >= 32 else "i32"
    results = ", ".join(f"r{i}: {x}[32]" for i, x in enumerate((name, name, "i32", "bool", total)))
    stores = "".join(f"    store(r{i}, {text})\n" for i, text in enumerate(texts))
    source = f"kernel k(x: &{name}[6, 32]) -> ({results}):\n    v = load(x)\n{stores}"
    values = hard_values(name)[: 9 if name in FLOATS else None]
    return simulated(f"reductions-{name}", source, lambda random: {"x": random.choice(values, (6, 32))}, rtol=1e-6)


_ALL = ("bool", *INTEGERS, *FLOATS)
FORMULAS = [case for name, scalar in product(_ALL, (False, True)) for case in _formula_cases(name, scalar)]
PRODUCTS = [_product(name, body) for name, body in _PRODUCTS.items()]
PRODUCTS += [_product("plain", _PRODUCTS["plain"], *x) for x in (("f16", 0), ("bf16", 40), ("f32", 40), ("i8", 40))]
AROUND_PRODUCTS = [_around_product(name, body) for name, body in _AROUND_PRODUCTS.items()]
CASES = [
    *FORMULAS,
    *PRODUCTS,
    *AROUND_PRODUCTS,
    _on_matrix(
        "before-the-tensor", ["store(y[-8 +: 8, 0 +: 8], 1)", "store(y[0 +: 8, 0], load(x[-8 +: 8, 0], other=3))"]
    ),
    _on_matrix("negative-zeros", ["store(y[0, 0], 1 / sum(abs(load(x[0, 0 +: 8])) * -0.0))"]),
    *map(_reductions, _ALL),
    *(_on_matrix(f"{name}-at-{i}-{j}", body, i=i, j=j) for name, body in _WINDOWS.items() for i, j in _ORIGINS),
    *(_on_matrix(f"range-{a}-{b}-{c}", _LOOP, start=a, stop=b, step=c) for a, b, c in _RANGES),
]
