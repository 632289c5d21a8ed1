"""Loads of operands and stores of results, in the forms that decide how the compiler may copy them."""

from fuzz.loops.control import condition, position

_EXP_TOLERANCE = 0.04


def operand(d, rows, columns, dtype=None, plain=False):
    """Loads a tile at two `Window`s, perhaps from a transposed or batched tensor, and returns its variable.

    Unless it is `plain`, the load may be shifted, gathered, bounded, masked or followed by arithmetic.
    """

    def odd(probability):
        return not plain and d.odd(probability)

    dtype, transposed = dtype or d.dtype, d.chance(0.4)
    windows, batched = [columns, rows] if transposed else [rows, columns], d.chance(0.3)
    view, batch = _input(d, dtype, ("Z",) * batched + tuple(x.extent for x in windows)), ["z"] * batched
    if odd(0.15):  # The window starts outside the tensor, or is misaligned for TMA.
        side = d.pick([0, 1])
        start = f"{windows[side].start} + {d.pick([-16, -8, -1, 1, 2, 8, 'pn'])}"
        windows[side] = windows[side]._replace(start=start)
    indices = [f"{x.start} +: {x.size}" for x in windows]
    if odd(0.2):
        side = d.pick([0, 0, 0, 1])
        indices[side] = _gather(d, windows[side])
    elif odd(0.15) or (not plain and d.narrows(0.7)):  # Its bounds may be tighter than the tensor's, or looser.
        bounds = [f"{d.pick([0, 0, 8, 16])}:{x.extent} - {d.pick([0, 1, 8, 'pm'])} + 16" for x in windows]
        view, batch = f"{view}[{', '.join(batch + bounds)}]", []
    options = f", mask={_load_mask(d, windows)}" if odd(0.2) else ""
    options += f", other={d.pick([1, -1, 0])}" if odd(0.08) else ""
    tile = f"load({view}[{', '.join(batch + indices)}]{options})" + ".T" * transposed
    if dtype != "f8e4m3" and odd(0.15):
        tile = d.pick([f"{tile} + 1", f"-{tile}", f"maximum({tile}, 0)"])
    name = d.name("t")
    d.write(f"{name} = {tile}")
    return name


def _input(d, dtype, shape):
    """A new tensor, one that is read already, or such a one under a second name."""
    known = [name for name, x in d.tensors.items() if name[0] == "x" and (x.dtype, x.shape) == (dtype, shape)]
    name = d.pick(known) if known and d.chance(0.4) else d.tensor("x", dtype, shape)
    return d.tensor("x", dtype, shape, same_as=known[0]) if known and d.chance(0.15) else name


def _gather(d, window):
    """Indices from a table, some of them out of bounds, or the window's own from the far end."""
    start, size, extent = window
    table = d.tensor("rows", "i32", [extent], "dense", values=(-2, f"{extent} + 1"))
    looked_up, computed = f"load({table}[{start} +: {size}])", f"{extent} - 1 - ({start}) - arange({size})"
    indices = d.pick([looked_up] * 2 + [f"({computed}) * 2 // (Z + 1)" if d.seed % 2 else computed])
    if indices is looked_up and d.seed % 2:  # A gather of another shape shares them.
        d.write(f"{(name := f'{table}_at')} = {indices}")
        return f"{name} + load({table}[{name}]) % 2"
    return indices


def _load_mask(d, windows):
    """One that varies along an axis, or one truth value for the whole tile."""
    side = d.pick([0, 1])
    start, size, extent = windows[side]
    along = f"({start} + arange({size})){['[:, None]', '[None, :]'][side]}"
    test = d.pick([f"< {extent} - {d.pick([0, 5, 16, 40])}", "% 3 != 0", ">= 8"])
    return d.pick([f"{along} {test}"] * 3 + [condition(d)])


def output(d, value, exact=True):
    """Stores to the block's own window of a new tensor. A mask, or a load of that tensor, rules out a TMA store."""
    dtype = d.pick([d.acc_dtype] * 2 + ["f16", "bf16"] * (d.acc_dtype == "f32" and exact))
    value = f"f16(clamp({value}, -60000, 60000))" if dtype == "f16" else f"{dtype}({value})"
    shape, indices, mask = ["M", "N"], [f"row +: {d.bm}", f"pn * {d.bn} +: {d.bn}"], ""
    if d.chance(0.2):
        shape, indices, value = shape[::-1], indices[::-1], f"{value}.T"
    elif d.odd(0.2):
        mask = f", mask=(row + arange({d.bm}))[:, None] % 3 != 1"
    y = d.tensor("y", dtype, ["Z", *shape], written=True, tolerance=0 if exact else _EXP_TOLERANCE)
    window = f"[z, {', '.join(indices)}]"
    if exact and dtype == d.acc_dtype and not d.narrows(1) and d.odd(0.2):
        value += f" + load({perhaps_alias(d, y)}{window})"
    if d.narrows(0.7):
        bounds = [f"{d.pick([0, 0, -8, 16])}:{extent} - {d.pick([-3, 0, 5, 'pm * 8'])}" for extent in shape]
        y, window = f"{y}[z, {', '.join(bounds)}]", f"[{', '.join(indices)}]"
    d.write(f"store({y}{window}, {value}{mask})")


def perhaps_alias(d, name):
    """The tensor, or a read-only parameter that is passed the same array."""
    return d.tensor("r", d.tensors[name].dtype, d.tensors[name].shape, same_as=name) if d.chance(0.5) else name


def perhaps_side_effect(d, acc):
    """Something in a loop that needs the accumulator to be finished, or that must happen exactly once an iteration."""
    if not d.odd(0.3):
        return
    match d.pick(["store", "atomic", "count", "scale", "trace"]):
        case "store":
            output(d, acc)
        case "atomic":
            y = d.tensor("y", d.acc_dtype, [d.bm, d.bn], written=True)
            d.write(f"atomic_add({y}[0 +: {d.bm}, 0 +: {d.bn}], clamp({acc}, -3, 3))")
        case "count":
            d.write(f"atomic_add({d.tensor('y', 'i32', [4], written=True)}[({position(d)}) % 4], 1)")
        case "scale":
            d.write(f"{acc} = {d.pick([f'-{acc}', f'{acc} + 1', f'maximum({acc}, -9)'])}")
        case "trace":  # A persistent block must still see the user's grid.
            y = d.tensor("y", "i64", ["Z * GM * GN"], "dense", written=True)
            d.write(f"store({y}[block], load({y}[block]) + {position(d)} + num_programs({d.pick([0, 1, 2])}))")
