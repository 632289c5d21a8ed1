"""The four kinds of loop. Each takes the draft, and updates its accumulators or stores a result of its own."""

from fuzz.loops.accesses import operand, output, perhaps_alias, perhaps_side_effect
from fuzz.loops.control import condition, looked_up, loop, perhaps_branch, perhaps_leave
from fuzz.loops.draft import Window


def dot(d, a, b, acc=None):
    precision = ', precision="tf32"' if d.dtype == "f32" and d.seed % 4 else ""
    return f"dot({a}, {b}{f', {acc}' if acc else ''}{precision})"


def _small(d, tile):
    """As an operand whose products stay exact."""
    return f"{d.dtype}(clamp({tile}, -2, 2))"


def _mask(d, k, width):
    """Compares the counter, plus tiles, with a bound, so that some iterations may be peeled to run without it.

    In half the kernels, a square mask takes its rows and its columns from one `arange`, whose terms must not cancel.
    """
    rows, columns = ("lane", "lane") if width == d.bm and d.seed % 2 else (f"arange({d.bm})", f"arange({width})")
    keys, queries = d.pick([f"({k} + {columns})[None, :]", f"{k} + {columns}[None, :]"]), f"(row + {rows})[:, None]"
    shift = d.pick([0, 0, 1, -1, 17, -40])
    forms = [
        f"{keys} < K",
        f"{keys} < K + {shift}",
        f"{keys} <= {queries}",
        f"{queries} + {shift} > {keys}",
        f"{queries} - ({keys}) >= {shift}",
        f"{queries} - ({keys}) < 70",
        f"{k} - {columns}[None, :] < {d.scalar('i32', d.pick([0, 33, 100]))}",
        f"i32({k}) + {columns}[None, :] <= i32(K) - 3",
    ]
    return d.pick(forms) if d.chance(0.7) else f"({d.pick(forms)}) {d.pick('&|')} ({d.pick(forms)})"


def matmul(d):
    """Adds one to three `dot`s an iteration, for the producer, its rings, and MMAs that stay in flight.

    The `dot`s may share operands. One may be loaded before the loop, or be carried over from the last iteration.
    """
    accs, first = d.accumulators, Window("0", d.bk, "K")
    invariant = d.chance(0.15) and operand(d, d.rows, first)
    carried = d.odd(0.15) and operand(d, first, d.columns)
    cursor = d.odd(0.15) and d.name("at")
    if cursor:
        d.write(f"{cursor} = i64(0)")
    with loop(d, d.bk) as k:
        perhaps_leave(d, 0.15)
        depth, a, b = _depth(d, k, cursor), invariant, None
        for _ in range(d.pick([1, 1, 1, 2, 2, 3])):
            acc = d.pick(accs)
            a = a if a and d.chance(0.7 if a == invariant else 0.4) else operand(d, d.rows, depth)
            if d.odd(0.08):
                b = _either_operand(d, depth)
            outer = d.depth
            with perhaps_branch(d, 0.15):
                right = b if b and d.chance(0.5) else operand(d, depth, d.columns)
                if d.bm == d.bn and d.chance(0.1):
                    right = f"{a}.T"
                _accumulate(d, acc, a, carried or right, k)
                if carried:
                    d.write(f"{carried} = {right}")
                if d.depth == outer:  # What a branch loads is out of scope after it.
                    b = right
            perhaps_leave(d, 0.08)
        perhaps_side_effect(d, d.pick(accs))
        if len(accs) > 1 and d.odd(0.1):
            d.write(f"{accs[0]}, {accs[1]} = {accs[1]}, {accs[0]}")


def _depth(d, k, cursor):
    """Where an iteration reads along K: at the counter, at a variable that the loop carries, or where a table says."""
    if cursor:
        d.write(f"{cursor} = ({cursor} + {d.pick([d.bk, 16, f'{looked_up(d, 0, 3)} * 16'])}) % 256")
        return Window(cursor, d.bk, "K")
    if d.seed % 8 == 6:  # The counter in digits of a run-time base, as a convolution splits it.
        base = f"(Z * {d.bk})"
        k = f"({k} // {base} // M * M + {k} // {base} % M) * {base} + {k} % {base}"
    return Window(f"{looked_up(d, -1, 3)} * {d.bk}" if d.odd(0.1) else k, d.bk, "K")


def _either_operand(d, depth):
    """A right operand that is one of two loads."""
    with d.block(f"if {condition(d)}:"):
        name = d.name("t")
        d.write(f"{name} = {operand(d, depth, d.columns)}")
    with d.block("else:"):
        d.write(f"{name} = {operand(d, depth, d.columns)}")
    return name


def _accumulate(d, acc, a, b, k):
    forms = [dot(d, a, b, acc)] * 5 + [f"{acc} + {dot(d, a, b)}"]
    if d.chance(0.15):
        forms = [f"{acc} + where({_mask(d, k, d.bn)}, {dot(d, a, b)}, 0)"]
    d.write(f"{acc} = {d.pick(forms)}")


def _keys_per_iteration(d):
    return d.pick([32, 64, 64, 96, min(d.bm, 128)])


def chained(d):
    """Attention's two `dot`s with exact arithmetic between them, for overlap and for the peeling of masks.

    The arithmetic may read the accumulator, which the last iteration's second MMA could still be writing.
    """
    (acc, *others), width, head = d.accumulators, _keys_per_iteration(d), Window("0", d.bk, str(d.bk))
    reloads_queries, seen = d.chance(0.2), d.name("seen")
    queries = None if reloads_queries else operand(d, d.rows, head)
    d.write(f"{seen} = zeros({d.acc_dtype}[{d.bm}])")
    with loop(d, width) as k:
        perhaps_leave(d, 0.15)
        along = Window(k, width, "K")
        queries = queries or operand(d, d.rows, Window(k, d.bk, "K"))
        keys = operand(d, head, along)
        values = f"{keys}.T" if d.bk == d.bn and d.chance(0.4) else d.chance(0.3) and operand(d, along, d.columns)
        p = _weights(d, dot(d, queries, keys), along, seen)
        perhaps_leave(d, 0.08)
        with perhaps_branch(d, 0.1):
            values = values or operand(d, along, d.columns)
            start = d.pick([acc, acc, f"-{acc}", f"{acc} + clamp({seen}, -1, 1)[:, None]", None])
            d.write(f"{acc} = {dot(d, p, values, start)}")
        for other in others:
            if d.chance(0.4):
                d.write(f"{other} = {d.pick([f'{other} + {acc}', dot(d, p, operand(d, along, d.columns), other)])}")
        perhaps_side_effect(d, acc)
    d.write(f"{acc} = {acc} + clamp({seen}, -999, 999)[:, None]")


def _weights(d, product, along, seen):
    """An exact stand-in for a softmax, with `seen` for its running statistic of each row."""
    (k, width, _), acc, s = along, d.accumulators[0], d.name("s")
    d.write(f"{s} = {product}")
    if d.chance(0.5):
        d.write(f"{s} = where({_mask(d, k, width)}, {s}, {d.pick([0, 1])})")
    if d.chance(0.3):
        d.write(f"{s} = {s} + {d.pick([f'{seen}[:, None] * 0 + 1', f'{d.acc_dtype}({k} // {width})'])}")
    if d.chance(0.15):
        d.write(f"{s} = {s} - max({acc}, axis=1)[:, None]")
    d.write(f"{seen} = {d.pick([f'{seen} + max({s}, axis=1)', f'sum({s}, axis=1)', f'{seen} + min({acc}, axis=1)'])}")
    p = d.name("p")
    d.write(f"{p} = {_small(d, s)}")
    return p


def softmax(d, scales_twice=False):
    """Attention with an online softmax, whose scale may be negative, zero, tiny or infinite.

    With `scales_twice` the exponential has a product of its own, which no maximum takes, so the scale can fold into it.
    """
    if d.dtype not in ("f16", "bf16"):
        chained(d)
        return
    width, head = _keys_per_iteration(d), Window("0", d.bk, str(d.bk))
    top, total, out, s, new, p = map(d.name, ["top", "total", "out", "s", "new", "p"])
    scale = d.pick([0.125, 0.125, 1.0, -0.25, -2.0, 0.0, 30.0, 1e-30, float("inf")])
    scale = d.scalar("f32", scale) if d.chance(0.6) else repr(scale)
    queries = operand(d, d.rows, head)
    d.write(f"{top} = full(f32[{d.bm}], {d.pick(['-inf', '-inf', '-1e30', '0'])})")
    d.write(f"{total}, {out} = zeros(f32[{d.bm}]), zeros(f32[{d.bm}, {d.bn}])")
    with loop(d, width) as k:
        perhaps_leave(d, 0.1)
        along = Window(k, width, "K")
        product = dot(d, queries, operand(d, head, along))
        if scales_twice:
            d.write(f"{s}_raw = {product}")
            product = f"{s}_raw"
        scaled = d.pick([f"{product} * {scale}", f"{scale} * {product}"])
        d.write(f"{s} = {scaled}")
        for _ in range(d.pick([0, 1, 1, 2])):
            d.write(f"{s} = where({_mask(d, k, width)}, {s}, -inf)")
        d.write(f"{new} = maximum({top}, max({s}, axis=1))")
        d.write(f"{new}_safe = {d.pick([new, f'where({new} == -inf, 0, {new})'])}")
        weights = f"exp({scaled if scales_twice else s} - {new}_safe[:, None])"
        weights = f"where({s} == -inf, 0, {weights})" if scales_twice else weights
        d.write(f"{p}, {p}_decay = {weights}, exp({top} - {new}_safe)")
        d.write(f"{top}, {total} = {new}, {total} * {p}_decay + sum({p}, axis=1)")
        values = operand(d, along, d.columns)
        d.write(f"{out} = dot({d.dtype}({p}), {values}, {out} * {p}_decay[:, None])")
    output(d, f"{out} / maximum({total}, 1)[:, None]", exact=False)


def feedback(d):
    """Multiplies by what the block itself stored, perhaps under another name, so that the load must not run ahead."""
    acc, window = d.accumulators[0], f"[block, 0 +: {d.bm}, 0 +: {d.bn}]"
    written = d.tensor("y", d.dtype, ["Z * GM * GN", d.bm, d.bn], written=True)
    read = perhaps_alias(d, written)
    store, when = f"store({written}{window}, {_small(d, acc)})", d.pick(["before the loop", "first", "last"])
    if when == "before the loop":
        d.write(store)
    with loop(d, d.bn) as k:
        if when == "first":
            d.write(store)
        d.write(f"{acc} = {dot(d, f'load({read}{window})', operand(d, Window(k, d.bn, 'K'), d.columns), acc)}")
        if when == "last":
            d.write(store)
