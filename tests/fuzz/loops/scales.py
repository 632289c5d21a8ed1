"""A random kernel of `dot`s with block scales. Scales stay near 1, so that every sum is still exact."""

from cases.block_scales import FORMATS

from fuzz.loops.accesses import operand, output, perhaps_side_effect
from fuzz.loops.control import perhaps_branch, perhaps_leave
from fuzz.loops.draft import Draft, Window
from fuzz.loops.kernels import LoopKernel, prologue

_SCALED = ["mxfp8", "mxfp4", "nvfp4"]
_GRIDS = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (2, 2, 1), (3, 1, 2), (5, 1, 1)]


class ScalesDraft(Draft):
    """Most have the tiles that Blackwell's block-scaled MMAs take."""

    def _choose_tiles(self):
        self.target = self.pick(["sm_100a"] * 4 + ["sm_90a"] * 2 + ["sm_80", "sm_120"])
        self.dtype, self.warps = "bf16", self.pick([4, 4, 8])
        self.bm, self.bn = self.pick([(128, 128)] * 6 + [(128, 256), (256, 128), (64, 128), (16, 64), (96, 48)])
        self.bk = self.pick([128] * 4 + [256] * 4 + [32, 64, 96])
        self.oddness = self.pick([0, 0, 0.3, 1])

    def _sizes(self, large):
        gm, gn, z = self.pick(_GRIDS)
        gm, gn = (gm * 12, gn * 12) if large else (gm, gn)
        k = max(32, self.pick([1, 2, 2, 3, 4]) * self.bk - self.pick([0, 0, 0, 32, 64]))
        m, n = self._ragged(gm * self.bm), self._ragged(gn * self.bn)
        return {"M": m, "N": n, "K": k, "Z": z, "GM": -(-m // self.bm), "GN": -(-n // self.bn)}


def _formats(d):
    if d.chance(0.6):
        return [d.pick(_SCALED)] * 2
    first = d.pick(_SCALED)
    second = d.pick([*_SCALED, "bf16", "bf16", "f8e4m3", *["f16"] * (first == "nvfp4")])
    return d.pick([[first, second], [second, first]])


def _load(d, dtype, rows, k, shared_by, values):
    """A tile with K along its rows, each of whose elements serves that many numbers."""
    divided = f" // {shared_by}" * (shared_by > 1)
    windows, transposed = [rows, Window(k + divided, d.bk // shared_by, "K" + divided)], d.chance(0.15)
    windows, storage = windows[::-1] if transposed else windows, d.pick([None, "padded", "padded", "dense"])
    tensor = d.tensor("x", dtype, [x.extent for x in windows], storage, values=values)
    name, indices = d.name("t"), ", ".join(f"{x.start} +: {x.size}" for x in windows)
    d.write(f"{name} = load({tensor}[{indices}]){'.T' * transposed}")
    return name


def _operand(d, kind, rows, k):
    """The variables of the elements and of their scales."""
    element, scale, block = FORMATS[kind]
    tile = _load(d, element, rows, k, *((2, (0, 255)) if element == "u8" else (1, (-2, 2))))
    start = "0" if d.odd(0.1) else k
    return tile, scale and _load(d, scale, rows, start, block, (126, 128) if scale == "u8" else (-2, 2))


def _product(d, acc, k):
    (a, a_scale), (b, b_scale) = (_operand(d, kind, rows, k) for kind, rows in zip(_formats(d), (d.rows, d.columns)))
    scales = ", ".join(f"{name}={x}" for name, x in (("a_scale", a_scale), ("b_scale", b_scale)) if x)
    total = d.pick([f"-{acc}", f"{acc} * 2", f"{acc} * {_column(d)}"]) if d.chance(0.12) else acc
    forms = [f"dot({a}, {b}.T, {total}, {scales})"] * 3 + [f"{total} + dot({a}, {b}.T, {scales})"]
    d.write(f"{acc} = {d.pick(forms)}")


def _column(d):
    return f"f32(lane % 3 - {d.pick([0, 1])})[:, None]"


def _plain_product(d, acc, k):
    depth = Window(k, min(d.bk, 64), "K")
    d.write(f"{acc} = dot({operand(d, d.rows, depth)}, {operand(d, depth, d.columns)}, {acc})")


def _loop(d):
    k, stop = d.name("k"), d.pick(["K"] * 6 + ["0", f"K + {d.bk}", f"minimum(K, (pm + pn) * {d.bk})"])
    hints = f", stages={d.pick([1, 2, 3])}" if d.chance(0.15) else ", unroll=2" * d.odd(0.1)
    with d.block(f"for {k} in range(0, {stop}, {d.bk}{hints}):", f"{k} // {d.bk}"):
        for write in d.pick([[_product]] * 5 + [[_product, _product]] * 2 + [[_product, _plain_product]]):
            perhaps_leave(d, 0.15)
            with perhaps_branch(d, 0.3):
                write(d, d.pick(d.accumulators), k)
        perhaps_side_effect(d, d.accumulators[0])


def _epilogue(d, acc):
    def bias():
        return f"load({d.tensor('x', 'f32', ['N'], 'dense')}[col +: {d.bn}])[None, :]"

    forms = [lambda: f"({acc} + {bias()})", lambda: f"maximum({acc}, 0)", lambda: f"({acc} * {_column(d)})"]
    output(d, d.pick(forms)() if d.chance(0.5) else acc)


def scales_kernel(seed, large=False):
    """The source is the same with a `large` grid."""
    d = ScalesDraft(seed, large)
    prologue(d)
    for _ in range(2 if d.bm * d.bn <= 128 * 128 and d.chance(0.2) else 1):
        d.accumulators.append(acc := d.name("acc"))
        d.write(f"{acc} = full(f32[{d.bm}, {d.bn}], {d.pick([0, 0, 0, 3])})")
    for _ in range(d.pick([1, 1, 1, 1, 2])):
        with perhaps_branch(d, 0.15):
            _loop(d)
    if d.chance(0.1):
        _product(d, d.accumulators[0], "0")
    for acc in d.accumulators:
        _epilogue(d, acc)
    return LoopKernel(seed, d.source(), d)
