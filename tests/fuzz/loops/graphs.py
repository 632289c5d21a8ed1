"""The body of a loop as a random data-flow graph.

It grows from its roots: a state gains a `dot`, whose operands are loads, states or other `dot`s, and so on. So nothing
is dead. Operands are clamped, factors are -1, 0 or 1, and terms are bounded, so every sum stays exact.
"""

from fuzz.loops.accesses import operand
from fuzz.loops.control import condition, position


def update(d, state):
    """Adds a `dot` to a state, in one of its spellings."""
    shape = d.states[state]
    left, right = _operands(d, shape)
    product = _dot(d, left, right)
    plain = [lambda: f"= {_dot(d, left, right, state)}"] * 2 + [lambda: f"+= {product}"]
    forms = [
        lambda: f"= {state} * {factor(d, shape)} + {product}",
        lambda: f"= {product} + {factor(d, shape)} * {state}",
        lambda: f"= {_dot(d, left, right, f'{state} * {factor(d, shape)}')}",
        lambda: f"+= {product} * {factor(d, shape)}",
        lambda: f"= {_dot(d, left, right, f'clamp({d.pick(d.shaped(d.states, shape))}, -99, 99)')}",
        lambda: f"= {d.pick([product, f'{state} - {product}'])}",
    ]
    d.write(f"{state} {d.pick(forms if d.busy(0.6) else plain)()}")
    if d.busy(0.15):
        d.write(f"{state} = {pointwise(d, state, shape)}")


def _dot(d, left, right, acc=None):
    return f"dot({left}, {right}{f', {acc}' if acc else ''}{d.precision})"


def _operands(d, shape):
    d.dots_left -= 1
    depth = d.pick([d.step] * 3 + [d.bk] * 2 + [d.bm] * (d.bm <= 128 and d.busyness > 0))
    return _operand(d, (shape[0], depth), is_left=True), _operand(d, (depth, shape[1]), is_left=False)


def _operand(d, shape, is_left):
    if d.dots_left > 0 and (d.chance(d.chaining) if is_left else d.busy(0.2)):
        value = _small(d, _product(d, shape) if shape[0] >= 64 and not d.busy(0.2) else f"{_product(d, shape[::-1])}.T")
    elif (known := d.shaped(d.operands, shape)) and (d.chance(0.35) if is_left else d.busy(0.35)):
        return d.pick(known)
    elif (known := d.shaped(d.states | d.products, shape)) and d.busy(0.35):
        value = _small(d, d.pick(known))
    elif d.chance(0.1 + d.chaining / 2 if is_left else 0.05):
        with d.before_the_loop():
            value = loaded(d, shape) if d.chance(0.8) else d.let(_small(d, loaded(d, shape, d.acc_dtype)))
    elif d.dtype in ("f16", "bf16") and (d.busy(0.08) or (d.is_quantized and not is_left)):
        value = _dequantized(d, shape)
    else:
        value = loaded(d, shape)
    name = _delayed(d, value, d.dtype, shape) if d.busy(0.06) else d.let(value)
    d.operands[name] = shape
    return name


def _small(d, tile):
    return f"{d.dtype}(clamp({tile}, -2, 2))"


def _product(d, shape):
    """A `dot` that starts afresh in each iteration, and the arithmetic on it."""
    left, right = _operands(d, shape)
    start = d.pick([*d.shaped(d.states | d.products, shape), f"full({d.acc_dtype}{list(shape)}, 1)"])
    name = d.let(_dot(d, left, right, f"clamp({start}, -9, 9)" if d.busy(0.15) else None))
    for _ in range(d.pick([0, 1, 1, 2, 2])):
        name = d.let(pointwise(d, name, shape))
    d.products[name] = shape
    return name


def _delayed(d, value, dtype, shape):
    """What the value was one or two iterations ago."""
    with d.before_the_loop():
        held = [d.let(f"full({dtype}{list(shape)}, {i + 1})") for i in range(d.pick([1, 2]))]
    name = d.name("t")
    d.write(f"{', '.join([name, *held])} = {', '.join([*held, value])}")
    return name


def loaded(d, shape, dtype=None):
    rows, columns = d.windows(shape)
    if not d.chance(0.1):
        return operand(d, rows, columns, dtype, plain=dtype is not None)
    x = d.tensor("x", dtype or d.dtype, [rows.extent, "Z", columns.extent], "padded")
    window = f"{rows.start} +: {rows.size}, z +: 1, {columns.start} +: {columns.size}"
    return d.let(f"load({x}[{window}]).reshape{shape}")


def _dequantized(d, shape):
    if d.chance(0.5):
        value = f"{d.dtype}({loaded(d, shape, 'i8')})"
    else:
        windows, axis = d.windows(shape), d.pick([0, 1])
        packed = d.tensor("q", "u8", [x.extent for x in windows], values=(0, 255))
        at = [
            f"({x.start}) // 2 +: {x.size // 2}" if i == axis else f"{x.start} +: {x.size}"
            for i, x in enumerate(windows)
        ]
        value = f"unpack_int4(load({packed}[{', '.join(at)}]), {d.dtype}, {axis})"
    return f"{value} * {d.dtype}({factor(d, shape)})" if d.chance(0.6) else value


def pointwise(d, tile, shape):
    axis, others = int(not d.busy(0.4)), d.shaped(d.states | d.products, shape) or [tile]
    forms = [
        *[lambda: f"{tile} {d.pick('*+')} {factor(d, shape)}"] * 3,
        *[lambda: f"where({_mask(d, shape)}, {tile}, {d.pick([0, 1])})"] * 5,
        lambda: f"{tile} + {loaded(d, shape, d.acc_dtype)}",
        lambda: f"{tile} - clamp({d.pick(others)}, -3, 3)",
        lambda: f"{tile} - {_spread(_statistic(d, tile, shape, axis), 1 - axis)}",
        lambda: f"{tile} + clamp({_delayed(d, d.pick(others), d.acc_dtype, shape)}, -3, 3)",
    ]
    return d.pick(forms if d.along else forms[:3])()


def _statistic(d, tile, shape, axis):
    """Like the running maximum of a softmax."""
    with d.before_the_loop():
        name = d.let(f"zeros({d.acc_dtype}[{shape[1 - axis]}])")
    d.write(f"{name} = {d.acc_dtype}(i32({name} + {d.pick(['max', 'min'])}({tile}, axis={axis})) % 3)")
    return name


def _spread(vector, axis):
    return vector + ["[:, None]", "[None, :]"][axis]


def _mask(d, shape):
    """True throughout until some iteration, from some iteration on, or between two."""

    def comparison():
        axis, times = d.pick([0, 1, 1]), d.pick([1, 1, 1, 2, 3, -1, -2])
        at = d.along.start if times == 1 else f"{d.along.start} * {times}"
        moving = _spread(f"({at} {d.pick('++-')} arange({shape[axis]}))", axis)
        fixed = d.pick(["K", "K - 40", d.step, "pn * 24", _spread(f"(row + arange({shape[1 - axis]}))", 1 - axis)])
        bound = f"{'-' * (times < 0)}({fixed}) + {d.pick([0, 0, 1, -1, 17])}"
        return f"{moving} {d.pick(['<', '<=', '>', '>='])} {bound}"

    return comparison() if d.chance(0.6) else f"({comparison()}) {d.pick('&&|')} ({comparison()})"


def factor(d, shape):
    """A scale, bias or gate of -1, 0 or 1: a scalar, or a row or column that broadcasts to the shape."""
    if d.along and d.chance(0.2):
        with d.before_the_loop():
            return factor(d, shape)
    if d.chance(0.25):
        index = f"({d.along.start}) // {d.step}" if d.along and d.chance(0.8) else position(d)
        return d.let(_side_load(d, index, "16"))
    start, size, extent = d.windows([shape[axis := d.pick([0, 1])]])[0]
    if d.along and d.busy(0.1):
        return _spread(_echo(d, size), axis)
    mask = f", mask=arange({size}) % 5 != 0" if d.odd(0.2) else ""
    return _spread(d.let(_side_load(d, f"{start} +: {size}", extent, mask)), axis)


def _side_load(d, index, extent, options=""):
    for _ in range(d.pick([0, 0, 0, 0, 1, 1, 2])):
        index = f"load({d.tensor('table', 'i32', [extent], 'dense', values=(-1, extent))}[{index}])"
    shape, index = d.pick([([extent], index), (["Z", extent], f"z, {index}"), ([extent, "Z"], f"{index}, z")])
    dtype = d.pick([d.acc_dtype, "i8" if d.dtype == "i8" else "f16"])
    options += ", other=1" * d.chance(0.15)
    return f"{d.acc_dtype}(load({d.tensor('g', dtype, shape, values=(-1, 1))}[{index}]{options}))"


def _echo(d, size):
    """What an earlier iteration stored, so that the load must not run ahead."""
    y = d.tensor("y", d.acc_dtype, ["Z * GM * GN", size], written=True, values=(-1, 1))
    name = d.let(f"load({y}[block, 0 +: {size}])")
    d.write(f"store({y}[block, 0 +: {size}], {d.acc_dtype}((i32({name}) + 2) % 3 - 1))")
    return name


def side_effect(d):
    """A store whose windows are disjoint, overlap or coincide between iterations, or a relaxed atomic."""
    tile, (rows, columns) = d.pick(list((d.states | d.products).items()))
    if d.chance(0.25):
        y = d.tensor("y", d.acc_dtype, [rows, columns], written=True)
        d.write(f"atomic_add({y}[0 +: {rows}, 0 +: {columns}], clamp({tile}, -3, 3))")
        return
    k, dtype = d.along.start, d.pick([d.acc_dtype, d.dtype])
    start = d.pick([k, k, k, f"{k} * 2", f"{k} // 2", f"{k} + 8", f"K - {k}", "0"])
    shape, at = ["K", columns], [f"{start} +: {rows}", f"0 +: {columns}"]
    if d.chance(0.5):
        shape, at = [rows, "K"], [f"0 +: {rows}", f"{start} +: {columns}"]
    y = d.tensor("y", dtype, ["Z * GM * GN", *shape], written=True)
    store = f"store({y}[block, {', '.join(at)}], {dtype}(clamp({tile}, -15, 15)))"
    if d.chance(0.15):
        with d.block(f"if {condition(d)}:"):
            d.write(store)
    else:
        d.write(store)
