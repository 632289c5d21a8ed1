"""A random matmul with small tiles and a grid of several waves, so that a block may take two neighbours at once."""

from fuzz.loops import forms
from fuzz.loops.accesses import operand, output, perhaps_alias
from fuzz.loops.control import condition, looked_up, loop, perhaps_branch, position
from fuzz.loops.draft import Draft, Window
from fuzz.loops.kernels import LoopKernel, prologue
from tilewright.lowering.schedule.caution import Caution

_GRIDS = [(2, 4, 1), (4, 2, 1), (3, 2, 1), (2, 3, 1), (2, 2, 2), (4, 4, 1), (2, 1, 3), (1, 2, 3)]
_STRETCH = 5
"""With it, each of those grids takes an even number of waves on 132 SMs, as it does on the simulator's 4."""


class NeighboursDraft(Draft):
    def _choose_tiles(self):
        self.target, self.warps = "sm_90a", self.pick([8, 8, 8, 16])
        self.dtype = self.pick(["f16", "bf16"] * 5 + ["i8", "f32"])
        self.bm, self.bn = self.pick([(128, 128), (128, 64), (128, 32), (64, 64), (128, 96), (256, 32)])
        self.bk = 64 if self.dtype == "i8" else self.pick([16, 32, 32, 64])
        self.oddness = self.pick([0, 0.2, 0.2, 0.5])

    def _sizes(self, large):
        gm, gn, z = self.pick(_GRIDS)
        gm, gn = (gm * _STRETCH, gn * _STRETCH) if large else (gm, gn)
        k = self._ragged(self.pick([1, 2, 3, 5, 10]) * self.bk)
        m, n = self._ragged(gm * self.bm), self._ragged(gn * self.bn)
        return {"M": m, "N": n, "K": k, "Z": z, "GM": gm, "GN": gn}


def _between_loops(d, acc):
    """Work that both tiles share, that each does for itself, or that only one of them does."""
    match d.pick(["bias", "rows", "residual", "reduce", "branch", "count", "trace", "store"]):
        case "bias":
            d.write(f"{acc} += load({d.tensor('x', d.acc_dtype, ['N'], 'dense')}[col +: {d.bn}])[None, :]")
        case "rows":
            d.write(f"{acc} += load({d.tensor('x', d.acc_dtype, ['M'], 'dense')}[row +: {d.bm}])[:, None]")
        case "residual":
            d.write(f"{acc} += {operand(d, d.rows, d.columns, d.acc_dtype)}")
        case "reduce":
            d.write(f"{acc} = {acc} - max({acc}, {d.pick([0, 1])}, keepdims=True)")
        case "branch":
            with d.block(f"if {condition(d)}:"):
                d.write(f"{acc} = -{acc}")
        case "count":
            with d.block(f"for {d.name('i')} in range({d.pick(['2', 'pm', 'pn', looked_up(d, 0, 3)])}):"):
                d.write(f"{acc} += 1")
        case "trace":  # A block reads back what it has written, and still sees the user's grid.
            y = d.tensor("y", "i64", ["Z * GM * GN"], "dense", written=True)
            d.write(f"store({y}[block], {position(d)} + num_programs({d.pick([0, 1, 2])}))")
            d.write(f"{acc} += {d.acc_dtype}(load({perhaps_alias(d, y)}[block]))")
        case "store":
            output(d, acc)


def _loops(d, acc):
    with perhaps_branch(d, 0.5):
        forms.matmul(d)
    if d.chance(0.15):
        depth = Window("0", d.bk, "K")
        d.write(f"{acc} = {forms.dot(d, operand(d, d.rows, depth), operand(d, depth, d.columns), acc)}")
    for _ in range(d.pick([0, 1, 1, 2])):
        _between_loops(d, acc)


def _routed(d, acc):
    """As in a mixture of experts: the rows of the left operand are looked up, and so are numbers for each row."""
    table, rows = d.tensor("rows", "i32", ["M"], "dense", values=(-2, "M + 1")), d.name("rows")
    d.write(f"{rows} = load({table}[row +: {d.bm}])")

    def add_looked_up():
        values = d.tensor("x", d.pick([d.acc_dtype] * 4 + ["i64", "i8"]), ["M"], d.pick(["dense", "strided", "offset"]))
        at, other = d.pick([rows, rows, f"{rows} // 2", "M - 1 - lane - pn"]), d.pick([""] * 5 + [", other=1"])
        with perhaps_branch(d, 0.5):
            d.write(f"{acc} += {d.acc_dtype}(load({values}[{at}]{other}))[:, None]")

    if d.chance(0.3):
        add_looked_up()
    with loop(d, d.bk) as k:
        left = f"load({d.tensor('x', d.dtype, ['M', 'K'], 'padded')}[{rows}, {k} +: {d.bk}])"
        d.write(f"{acc} = {forms.dot(d, left, operand(d, Window(k, d.bk, 'K'), d.columns), acc)}")
    for _ in range(d.pick([1, 1, 2])):
        add_looked_up()


def neighbours_kernel(seed, large=False):
    """The source is the same with a `large` grid."""
    d = NeighboursDraft(seed, large)
    prologue(d)
    for _ in range(2 if d.bm * d.bn <= 128 * 64 and d.chance(0.3) else 1):
        d.accumulators.append(acc := d.name("acc"))
        d.write(f"{acc} = full({d.acc_dtype}[{d.bm}, {d.bn}], {d.pick([0, 0, 3])})")
    match "routed" if seed % 8 == 7 else d.pick(["one", "one", "one", "two", "nest", "either"]):
        case "routed":
            _routed(d, acc)
        case "one":
            _loops(d, acc)
        case "two":
            _loops(d, acc)
            _loops(d, acc)
        case "nest":
            with d.block(f"for {(j := d.name('j'))} in range({d.pick(['2', 'pm % 3', 'z + 1'])}):", j):
                _loops(d, acc)
        case "either":
            with d.block(f"if {d.pick(['pm', 'pn', 'z'])} % 2 == 0:"):
                _loops(d, acc)
            with d.block("else:"):
                _between_loops(d, acc)
    for acc in d.accumulators:
        with perhaps_branch(d, 0.5):
            output(d, acc)
    return LoopKernel(seed, d.source(), d, Caution.ONE_TILE if seed % 50 == 49 else Caution.NONE)
