"""Steps of a random kernel that compute on tiles. Each writes a line or a few."""

from dataclasses import replace
from math import prod

from fuzz import exact, operands, spellings
from fuzz.draft import DTYPES, FLOATS, FREE, INTEGERS, NUMBERS, Term, options, tied
from fuzz.operands import any_tile, partner, tile

_EITHER = ["({} + {})", "({} + {})", "({} - {})", "maximum({}, {})", "minimum({}, {})"]
_ON_INTEGERS = [*_EITHER, *(f"({{}} {sign} {{}})" for sign in ["*", "*", "//", "%", "&", "|", "^", "<<", ">>"])]
_ON_INTEGERS += ["cdiv({}, {})", "mulhi({}, {})", "({} << ({} & 7))", "({} >> ({} & 7))"]
_ON_FLOATS = [*_EITHER, "fmod({}, {})", "div_exact({0}, where({1} == 0, 1, {1}))", "maximum({0} * {1}, {1})"]
_FUNCTIONS = {
    "mixed": "fn mixed(a, b):\n    return a * b + a + b\n",
    "either": "fn either(a, b):\n    return a ^ b\n",
    "latest": "fn latest(a, b):\n    return where(b > 1, b, where(a > 1, a, b))\n",
    "affine": "fn affine(a, b, c, d):\n    return a * c, b * c + d\n",
    "least": "fn least(a, i, b, j):\n    first = (a < b) | ((a == b) & (i < j))\n"
    "    return where(first, a, b), where(first, i, j)\n",
    "segments": "fn segments(a, f, b, g):\n    return where(g, b, a + b), f | g\n",
}


def combined(d, x):
    """Of the dtype and shape of `x`."""
    if x.dtype not in NUMBERS or d.chance(0.15):
        layout, x, y, chosen = tied(x, partner(d, x), operands.mask(d, x.shape))
        return x.but(f"where({chosen}, {x}, {y})", layout=layout)
    layout, x, y = tied(x, partner(d, x))
    if x.dtype in FLOATS and d.chance(0.3):
        forms = [f"({x.tamed()} * {y.tamed()} + {x})", f"fma({x}, {y}, {x})", f"({x.tamed()} * 0.25 - {y})"]
        return x.but(d.pick(forms), layout=layout)
    y = operands.literal(d, x.dtype) if d.chance(0.1) and x.dtype in INTEGERS else y
    form = d.pick(_ON_FLOATS if x.dtype in FLOATS else _ON_INTEGERS)
    return x.but(form.format(*((x, y) if d.chance(0.7) else (y, x))), layout=layout)


def binary(d):
    d.define(combined(d, (d.chance(0.15) and d.recall(lambda x: not x.shape)) or any_tile(d)))


def mixed_dtypes(d):
    x = any_tile(d, NUMBERS)
    kin = [dtype for dtype in NUMBERS if dtype[0] == x.dtype[0] or dtype in ("f32", "f64")]
    layout, x, y = tied(x, partner(d, x, d.pick(kin)))
    dtype = max(x.dtype, y.dtype, key=lambda dtype: (dtype in FLOATS, exact.width(dtype)))
    d.define(x.but(f"({x} {d.pick('+-')} {y})", dtype=dtype, layout=layout))


def unary(d):
    x = any_tile(d, NUMBERS)
    names = ["floor", "ceil", "trunc", "round", "sqrt"] if x.dtype in FLOATS else ["~", "popcount", "clz", "ctz"]
    d.define(x.but(d.pick([*(f"{name}({x})" for name in (*names, "-", "abs", "sign")), f"clamp({x}, 2, 30)"])))


def approximate(d):
    """Of whole numbers from -3 to 3, and rounded so coarsely that the function's error cannot show."""
    x = any_tile(d, NUMBERS).tamed(d.pick(["f32", "f64"]))
    d.define(x.but(f"round({d.pick(['log1p(abs({}))', 'expm1({})', 'tanh_approx({})']).format(x)} * 16)"))


def compare(d):
    x = any_tile(d, [*NUMBERS, "bool"])
    layout, x, y = tied(x, partner(d, x))
    sign = d.pick([*exact.COMPARISONS, *"&|^" * 2 * (x.dtype == "bool")])
    d.define(x.but(f"({x} {sign} {y})", dtype="bool", layout=layout))


def cast(d):
    x = any_tile(d)
    if x.dtype in NUMBERS and d.chance(0.25):
        dtype = d.pick([each for each in DTYPES if exact.width(each) == exact.width(x.dtype) and each != "bool"])
        plain = f"where(({x} == 0) | ({x} != {x}), 1, {x})" if x.dtype in FLOATS else x
        d.define(x.but(f"bitcast({plain}, {dtype})", dtype=dtype))
    elif (modes := exact.roundings(x.dtype, dtype := d.pick(DTYPES))) and d.chance(0.4):
        d.define(x.but(f'({x}).to({dtype}, rounding="{d.pick(modes)}")', dtype=dtype))
    else:
        d.define(x.to(dtype))


def indices(d):
    shape = d.shape(1) if d.chance(0.5) else ()
    layout = d.layout(shape)
    start = (
        Term(f"arange({shape[0]}{options(layout=layout)})", "i32", shape, object() if layout else FREE)
        if shape
        else None
    )
    d.define(operands.index(d, 4, start, large=0.4))


def constant(d):
    dtype, shape = d.pick(DTYPES), d.shape()
    layout, value = d.layout(shape), d.pick([operands.literal(d, dtype), operands.index(d).to(dtype)])
    d.define(
        Term(f"full({dtype}{list(shape)}, {value}{options(layout=layout)})", dtype, shape, object() if layout else FREE)
    )


def convert(d):
    x = any_tile(d)
    d.define(replace(x, text=f"convert_layout({x}, {d.layout(x.shape, 1)})", layout=object()))


def reshape(d):
    x, rank = any_tile(d), d.random.randint(1, 3)
    shape = spellings.factored(d.random, prod(x.shape), rank)
    if d.fits(shape):
        d.define(x.moved(f"reshape({x}, {list(shape)})", shape))


def permute(d):
    x = any_tile(d, wanted=lambda shape: len(shape) > 1)
    order = d.random.sample(range(len(x.shape)), len(x.shape))
    d.define(x.moved(f"permute({x}, {order})", [x.shape[axis] for axis in order]))


def _along(d, x):
    axis = d.random.randrange(len(x.shape))
    return axis, lambda *extent: (*x.shape[:axis], *extent, *x.shape[axis + 1 :])


def broadcast(d):
    x = any_tile(d)
    axis, with_extent = _along(d, x)
    if d.fits(shape := with_extent(d.pick([2, 3, 4, 8]), x.shape[axis])):
        d.define(x.moved(f"broadcast_to({x}[{':, ' * axis}None], {list(shape)})", shape))


def cut(d):
    x = any_tile(d)
    axis, with_extent = _along(d, x)
    extent = x.shape[axis]
    size = d.pick([n for n in (1, 3, extent // 2, extent // 3, extent // 4, 3 * extent // 4) if 0 < n <= extent])
    start = d.random.randrange(0, extent - size + 1, d.pick([size, size, 1]))
    if d.fits(with_extent(size)):
        d.define(x.moved(f"{x}[{':, ' * axis}{start} +: {size}]", with_extent(size)))


def _part(d, x):
    """The indices of a row or a window along some axes, mostly inside the tile, and its shape."""
    indices, shape = [], []
    for extent in x.shape:
        size = d.pick([None, None, extent, extent, *(n for n in (1, 3, 4, extent // 2) if 0 < n <= extent)])
        if size == extent and d.chance(0.8):
            indices.append(":")
        else:
            known = d.random.randrange(0, extent - (size or 1) + 1, d.pick([1, size or 1]))
            start = d.pick([known, known, f"({operands.index(d)} % {extent + 2} - 1)", f"(pid + {operands.index(d)})"])
            indices.append(f"{start} +: {size}" if size else str(start))
        shape += [size] if size else []
    return ", ".join(indices), tuple(shape)


def read_part(d):
    x = any_tile(d)
    indices, shape = _part(d, x)
    if not shape or d.fits(shape):
        d.define(x.moved(f"{x}[{indices}]", shape))


def assign_part(d):
    x = any_tile(d)
    indices, shape = _part(d, x)
    if not shape or d.fits(shape):
        value = partner(d, Term("", x.dtype, shape)).detached()
        d.write(f"{d.define(x.but(x.text))}[{indices}] = {value}")


def flip(d):
    x = any_tile(d)
    d.define(replace(x, text=f"flip({x}{options(axis=_along(d, x)[0] if d.chance(0.8) else None)})"))


def shift(d):
    x = any_tile(d)
    axis = _along(d, x)[0]
    by = d.pick([1, -1, d.random.randint(-x.shape[axis], x.shape[axis])])
    layout, x, fill = tied(x, partner(d, x) if d.chance(0.7) else None)
    d.define(x.but(f"shift({x}, {by}{options(axis=axis, fill=fill)})", layout=layout))


def concat(d):
    x, kind = any_tile(d), d.pick(["concat", "concat", "join", "interleave"])
    axis, with_extent = _along(d, x)
    extents = [x.shape[axis] * n for n in (d.pick([[1], [1], [2], [1, 1], [1, 1, 1]]) if kind == "concat" else [1])]
    shape = (*x.shape, 2) if kind == "join" else with_extent(x.shape[axis] + sum(extents))
    if d.fits(shape):
        layout, *parts = tied(x, *(tile(d, x.dtype, with_extent(extent)) for extent in extents))
        listed = ", ".join(map(str, parts))
        text = (
            f"join({listed})"
            if kind == "join"
            else f"{kind}({f'({listed})' if kind == 'concat' else listed}, axis={axis})"
        )
        d.define(x.but(text, layout=layout).moved(text, shape))


def split(d):
    x = any_tile(d)
    axis, with_extent = _along(d, x)
    if x.shape[-1] == 2 and len(x.shape) > 1:
        d.define(*(x.moved(f"split({x})", x.shape[:-1]) for _ in range(2)))
    elif counts := [n for n in (2, 3) if x.shape[axis] % n == 0]:
        parts = d.pick(counts)
        d.define(
            *(x.moved(f"split({x}, {parts}, axis={axis})", with_extent(x.shape[axis] // parts)) for _ in range(parts))
        )


def unpack(d):
    x, (name, dtype) = any_tile(d, ["u8"]), d.pick([("int4", "i8"), ("fp4", "f16")])
    axis, with_extent = _along(d, x)
    if d.fits(shape := with_extent(2 * x.shape[axis])):
        d.define(x.moved(f"unpack_{name}({x}, axis={axis})", shape, dtype=dtype, small=False))


def gather(d):
    x = any_tile(d)
    axis, with_extent = _along(d, x)
    shape = with_extent(d.pick([x.shape[axis], x.shape[axis], 1, max(1, spellings.linear_part(x.shape[axis]) // 2)]))
    at = tile(d, d.pick(INTEGERS), shape)
    layout, x, at = tied(x, at.but(f"({at} % {min(x.shape[axis] + 1, 127)})"))
    d.define(replace(x, layout=layout).moved(f"gather({x}, {at}, axis={axis})", shape))


def histogram(d):
    x, bins = any_tile(d, INTEGERS), d.pick([1, 4, 12, 32, 64, 96])
    _, x, kept = tied(x.but(f"({x} % {bins + 3})") if d.chance(0.8) else x, operands.mask(d, x.shape, 0.5))
    layout = d.layout((bins,))
    d.define(
        Term(f"histogram({x}, {bins}{options(mask=kept, layout=layout)})", "i32", (bins,), object() if layout else FREE)
    )


def sort(d):
    x = any_tile(d, [*NUMBERS, "bool"])
    axis, with_extent = _along(d, x)
    k = d.pick([n for n in (1, 2, 3, 8, 12, 32) if n <= x.shape[axis]])
    named, kind = options(axis=axis, descending=d.chance(0.5)), d.pick(["sort", "argsort", "tuple", "topk", "indices"])
    if (steps := spellings.powers_below(spellings.linear_part(x.shape[axis]))) and d.chance(0.15):
        d.define(x.but(f"swap({x}, {axis}, {d.pick(steps)})", small=x.small))
    elif kind == "sort":
        d.define(x.but(f"sort({x}{named})", small=x.small))
    elif kind == "argsort":
        d.define(x.but(f"argsort({x}{named})", dtype="i32"))
    elif kind == "tuple":
        y = tile(d, d.pick(DTYPES), x.shape)
        d.define(x.but(f"sort(({x}, {y}){named})", small=x.small), y.moved("", x.shape))
    elif kind == "topk" and k == 2:  # It asserts that the result keeps its input's layout.
        rows = d.chip.lanes // 4
        x, layout = tile(d, x.dtype, (rows * d.warps, 32)), f"blocked([1, 4], [{rows}, 4], [{d.warps}, 1], [1, 0])"
        text = f"convert_layout(topk(convert_layout({x}, {layout}), 16, axis=1), {layout}, assert_trivial=True)"
        d.define(Term(text, x.dtype, (rows * d.warps, 16), object()))
    elif kind == "topk":
        d.define(x.moved(f"topk({x}, {k}{named})", with_extent(k)))
    else:
        best = x.moved(f"topk({x}, {k}{named}, indices=True)", with_extent(k))
        d.define(best, best.but("", dtype="i32"))


def _summable(x):
    """Also the dtype of the sum."""
    is_float = x.dtype in exact.FLOATS
    return x.tamed() if is_float else x, x.dtype if exact.width(x.dtype) >= 32 else "f32" if is_float else "i32"


def reduction(d):
    name = d.pick(["sum", "sum", "sum", "max", "min", "argmax", "argmin", "any", "all"])
    x = any_tile(d, DTYPES if name in ("sum", "any", "all") else NUMBERS)
    axis, with_extent = _along(d, x)
    given, dtype = (
        _summable(x) if name == "sum" else (x, {"m": x.dtype, "a": "i32" if "arg" in name else "bool"}[name[0]])
    )
    if name.startswith("arg") and d.chance(0.5):
        for each in d.random.sample([name, name[3:]], 2):
            kind = dtype if each == name else x.dtype
            d.define(x.moved(f"{each}({x}, axis={axis})", with_extent(), dtype=kind, small=False))
    elif d.chance(0.2):
        d.define(Term(f"{name}({given})", dtype))
    elif d.chance(0.3) and dtype != "bool":
        d.define(x.but(f"({given.to(dtype)} - {name}({given}, axis={axis}, keepdims=True))", dtype=dtype))
    else:
        d.define(x.moved(f"{name}({given}, axis={axis})", with_extent(), dtype=dtype, small=False))


def mean(d):
    x = any_tile(d, NUMBERS).tamed()
    axis, with_extent = _along(d, x)
    dtype = "f64" if x.dtype == "f64" else "f32"
    d.define(x.moved(f"mean({x}, axis={axis})", with_extent(), dtype=dtype, small=False))


def cumsum(d):
    x, dtype = _summable(any_tile(d))
    named = options(axis=_along(d, x)[0], reverse=d.chance(0.4), exclusive=d.chance(0.3) or None)
    d.define(x.but(f"cumsum({x}{named})", dtype=dtype))


def with_function(d):
    name = d.pick(list(_FUNCTIONS))
    x = any_tile(d, NUMBERS if name == "latest" else INTEGERS)
    axis, with_extent = _along(d, x)
    d.functions[name], inputs = _FUNCTIONS[name], [x]
    if second := {"affine": x.dtype, "least": d.pick(INTEGERS), "segments": "bool"}.get(name):
        y = tile(d, second if second != "bool" else "i32", x.shape)
        y = y.but(f"({y} % 8 == 0)", dtype="bool") if second == "bool" else y
        layout, *inputs = tied(x.but(f"({x} | 1)") if name == "affine" else x, y)
        inputs = [replace(each, layout=layout) for each in inputs]
    given = f"({', '.join(map(str, inputs))})"
    if name in ("mixed", "either", "least") and d.chance(0.6):
        d.define(*(y.moved(f"reduce({given}, {name}, axis={axis})", with_extent(), small=False) for y in inputs))
    else:
        firsts = f"({', '.join(operands.literal(d, y.dtype) for y in inputs)})" if d.chance(0.3) else None
        named = options(axis=axis, reverse=d.chance(0.4), exclusive=firsts and True, identity=firsts)
        text = f"scan({given}, {name}{named})"
        d.define(*(y.but(text) for y in inputs))


STEPS = {
    binary: 10,
    mixed_dtypes: 2,
    unary: 3,
    approximate: 1,
    compare: 2,
    cast: 4,
    indices: 4,
    constant: 1,
    convert: 7,
    reshape: 4,
    permute: 4,
    broadcast: 2,
    cut: 3,
    read_part: 3,
    assign_part: 3,
    flip: 2,
    shift: 3,
    concat: 3,
    split: 2,
    unpack: 1,
    gather: 2,
    histogram: 2,
    sort: 2,
    reduction: 7,
    mean: 1,
    cumsum: 2,
    with_function: 4,
}
