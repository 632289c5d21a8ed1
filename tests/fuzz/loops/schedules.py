"""A random kernel for the loop scheduler: a few states, one to three loops that update them, and their stores."""

from contextlib import contextmanager, nullcontext

from fuzz.loops import graphs
from fuzz.loops.accesses import output
from fuzz.loops.control import condition, looked_up, perhaps_leave
from fuzz.loops.draft import Draft, Window
from fuzz.loops.kernels import LoopKernel, prologue
from tilewright.lowering.schedule.caution import Caution
from tilewright.targets import TARGETS

_ROWS_BY_WARPS = {4: [64, 64, 64, 128], 8: [128, 128, 128, 64], 16: [256, 256, 128]}
_GRIDS = [(1, 1, 1), (2, 1, 1), (3, 1, 1), (2, 2, 1), (5, 1, 1), (1, 3, 2), (3, 1, 3), (2, 5, 1), (1, 2, 5), (13, 1, 1)]
_LARGE_GRIDS = [(19, 7, 1), (9, 6, 5), (16, 5, 4), (7, 11, 7), (40, 10, 1)]
"""Each has more tiles than an H100 has multiprocessors."""


class GraphDraft(Draft):
    """Its tiles are known by their shapes alone, so that axes of one size may stand for each other."""

    def __init__(self, seed, large):
        super().__init__(seed, large)
        self.precision = {"f32": ', precision="tf32"', "f8e4m3": self.pick(["", *[', precision="fast"'] * 3])}
        self.precision = self.precision.get(self.dtype, "")
        self.busyness, self.chaining = self.pick([0, 0, 0.3, 1, 1]), self.pick([0, 0.6, 0.9]) * (not self.is_quantized)
        self.states, self.products, self.operands = {}, {}, {}
        """The shapes of what loops carry, and of the results and operands of this iteration's `dot`s."""
        self.along, self.preheader, self.dots_left = None, [], 0

    def _choose_tiles(self):
        self.target = self.pick(["sm_90a"] * 10 + ["sm_80", "sm_100a"])
        self.dtype = self.pick(["f16"] * 5 + ["bf16"] * 5 + ["f8e4m3", "f8e4m3", "i8", "f32"])
        self.warps = self.pick([4, 4, 4, 8, 8, 8, 16])
        self.bm = self.pick(_ROWS_BY_WARPS[self.warps])
        self.bn = self.pick([32, 64, 64, 128] if self.bm <= 16 * self.warps and self.warps < 16 else [32, 64])
        self.bk, self.step = self.pick([32, 64, 64]), self.pick([32, 64, 64])
        self.oddness, self.is_quantized = self.pick([0, 0, 0, 0.3]), self.chance(0.12)
        if self.is_quantized:  # A shape whose operands can be swapped.
            self.dtype, self.bm, self.bn = self.pick(["f16", "bf16"]), self.pick([16, 32, 64, 64]), 16 * self.warps

    def _sizes(self, large):
        gm, gn, z = (self.pick(_GRIDS), self.pick(_LARGE_GRIDS))[large]
        k = self._ragged(self.pick([1, 2, 3, 3, 4, 5, 9]) * self.step)
        m, n = self._ragged(gm * self.bm), self._ragged(gn * self.bn)
        return {"M": m, "N": n, "K": k, "Z": z, "GM": -(-m // self.bm), "GN": -(-n // self.bn)}

    def busy(self, probability):
        """The chance of arithmetic around a `dot`. Some kernels have little, and so reach the boldest schedules."""
        return self.chance(probability * self.busyness)

    def let(self, value):
        self.write(f"{(name := self.name('t'))} = {value}")
        return name

    def shaped(self, tiles, shape):
        """Those that have the shape, if need be by a transpose."""
        found = [name for name, x in tiles.items() if x == shape]
        return found * 2 + [f"{name}.T" for name, x in tiles.items() if x == shape[::-1]]

    def windows(self, shape):
        """A different one for each axis. In a loop, one of them usually follows the counter."""
        found = []
        for size in shape:
            fixed = [x for x in (self.rows, self.columns) if x.size == size and x not in found]
            found.append(self.pick(fixed or [Window("0", size, str(size))]))
        if self.along and self.chance(0.9):
            axis = self.pick([i for i, size in enumerate(shape) if size == self.step] or range(len(shape)))
            found[axis] = self.along._replace(size=shape[axis])
        return found

    @contextmanager
    def before_the_loop(self):
        inside = self.lines, self.depth, self.along, self.iterations
        self.lines, self.depth, self.along, self.iterations = self.preheader, 0, None, []
        yield
        self.lines, self.depth, self.along, self.iterations = inside


def _bounds(d):
    """Usually all of K. Else a few iterations, or a count that grows or shrinks along an axis of the grid."""
    axis = d.pick([0, 1, 2])
    at, side = d.axes[axis], f"num_programs({axis})"
    causal = [
        ("0", f"minimum(K, ({at} + 1) * {d.step})"),
        ("0", f"cdiv(K * ({at} + 1), {side})"),
        ("0", f"K - K * {at} // {side}"),
        (f"{at} % 4 * {d.step}", "K"),
    ]
    few = [("0", d.pick([str, lambda x: d.scalar("i32", x)])(n * d.step)) for n in range(3)]
    return d.pick([("0", "K")] * 8 + causal + causal[:2] + few + [("0", f"{looked_up(d, 0, 3)} * {d.step}")])


@contextmanager
def _loop(d, k, stages):
    """`k` is the counter, a multiple of it, or an offset that the loop carries."""
    (start, stop), step, i = _bounds(d), d.step, d.name("it")
    hints = f", stages={stages}" * bool(stages) + f", unroll={d.pick([2, 3])}" * d.chance(0.1)
    form = d.pick(["counter"] * 4 + ["multiple", "multiple", "carried", "carried", "down"])
    bounds = {
        "multiple": f"({start}) // {step}, cdiv({stop}, {step})",
        "down": f"(cdiv({stop}, {step}) - 1) * {step}, {start} - 1, -{step}",
    }.get(form, f"{start}, {stop}, {step}")
    if form == "carried":
        d.write(f"{k} = i64({d.pick([0, start, f'z * {step}'])})")
    with d.block(f"for {i} in range({bounds}{hints}):", f"{k} // {step}"):
        if form != "carried":
            d.write(f"{k} = {i}" + f" * {step}" * (form == "multiple"))
        yield
        if form == "carried":
            d.write(f"{k} += {d.pick([step, step, 16, d.scalar('i64', step)])}")
        if d.chance(0.12):
            with d.block(f"if {d.pick([condition(d), f'max({d.pick(list(d.states))}) > 60'])}:"):
                d.write("break")


def _body(d, dots):
    d.dots_left, states = dots, list(d.states)
    for state in states * (dots == 0):
        d.write(f"{state} += {graphs.loaded(d, d.states[state], d.acc_dtype)}")
        d.write(f"{state} = {graphs.pointwise(d, state, d.states[state])}")
    while d.dots_left > 0:
        states.append(states.pop(0))
        if d.odd(0.3):
            known = dict(d.products), dict(d.operands)
            with d.block(f"if {condition(d)}:"):
                graphs.update(d, states[-1])
            d.products, d.operands = known
        else:
            graphs.update(d, states[-1])
        perhaps_leave(d, 0.15)
        if d.busy(0.12):
            graphs.side_effect(d)
    if d.chance(0.08) or d.busy(0.2):
        graphs.side_effect(d)
    first, other = states[0], d.pick(d.shaped(d.states, d.states[states[0]]))
    if other in states[1:] and d.chance(0.4):
        d.write(f"{first}, {other} = {other}, {first}")


def _loops(d, count):
    """Consecutive loops with one body and bounds of their own, so that they can share rings."""
    k, dots = d.name("k"), d.pick([0, 1, 1, 2, 2, 2, 3, 3, 4, 5])
    dots = len(d.states) if d.is_quantized and d.chance(0.8) else dots
    stages = d.pick([1, 2, 2, 3, 4]) if d.chance(0.2 if dots else 0.5) else None
    before, d.preheader, d.products, d.operands = len(d.lines), [], {}, {}
    with _loop(d, k, stages):
        first, d.along = len(d.lines), Window(k, d.step, "K")
        _body(d, dots)
        body, d.along = d.lines[first:], None
    for _ in range(count - 1):
        with _loop(d, k, stages):
            d.lines += body
    d.lines[before:before] = ["    " * d.depth + line for line in d.preheader]


def _store(d, state, shape):
    value = graphs.pointwise(d, state, shape) if d.chance(0.3) else state
    if shape == (d.bm, d.bn):
        output(d, d.let(value))
    else:
        y = d.tensor("y", d.acc_dtype, ["Z * GM * GN", *shape], written=True)
        d.write(f"store({y}[block, 0 +: {shape[0]}, 0 +: {shape[1]}], {value})")


def schedule_kernel(seed, large=False, target=None):
    """The source is the same with a `large` grid or another `target`. Three seeds in ten get some `Caution`.

    Past the first hundred, every other ten seeds get any schedule.
    """
    d = GraphDraft(seed, large)
    d.target = target or d.target
    levels = Caution.FEWER_REGISTERS, Caution.SERIAL, Caution.NO_WGMMA
    if TARGETS[d.target].is_amd:
        spread = Caution.MORE_WARPS, Caution.MORE_WARPS_FEWER_REGISTERS, Caution.MOST_WARPS
        most = TARGETS[d.target].warps_per_block // d.warps
        levels = [level if level.warp_factor <= most else levels[0] for level in spread]
    caution = {7: levels[0], 8: levels[1], 9: levels[seed // 10 % 3]}.get(seed % 10, Caution.NONE)
    d.write(f"# Caution.{caution.name}")  # This also gives each level an entry of its own in the build cache.
    if any_schedule := seed >= 100 and seed // 10 % 2 == 0:
        d.write("# Any schedule")
    prologue(d)
    others = [(d.bm, d.bn), (d.bm, d.bn), (d.bm, d.bk), *[(64, d.bn), (64, 64)] * (d.busyness > 0)]
    for shape in [others[0], *(d.pick(others) for _ in range(d.pick([0, 0, 1, 1, 2]) // (1 + (d.bn > 64))))]:
        first = graphs.loaded(d, shape, d.acc_dtype) if d.chance(0.15) else f"zeros({d.acc_dtype}{list(shape)})"
        d.states[state := d.name("acc")] = shape
        d.write(f"{state} = {first}")
    for count in d.pick([[1]] * 6 + [[2], [2], [3], [1, 1]]):
        j = d.name("j")
        with d.block(f"for {j} in range({d.pick([2, 'pm % 3'])}):", j) if d.chance(0.1) else nullcontext():
            _loops(d, count)
    for state, shape in d.states.items():
        _store(d, state, shape)
    return LoopKernel(seed, d.source(), d, caution, any_schedule)
