"""Random plain, differentiable `f64` kernels, with small tiles and ragged sizes.

A kernel is a walk over the tiles of an M by N result, some steps from `gradients_steps.py`, and stores. Walks and views
vary most, since they choose how a gradient is written. Each choice draws from one random stream, so adding or
reordering a choice changes the kernel of every seed.
"""

import random
import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from fuzz import gradients_steps as steps


@dataclass(frozen=True)
class GradientKernel:
    seed: int
    source: str
    sizes: dict
    arguments: dict
    """For each name, its kind and its extents."""
    wanted: list
    may_save: bool
    pretended: dict | None

    def values(self, rng):
        def drawn(kind, extents):
            shape = [eval(extent, {}, self.sizes) for extent in extents]
            match kind:
                case "scalar":
                    return rng.uniform(0.5, 1.3)
                case "positive":
                    return rng.uniform(0.5, 2, shape)
                case "ids":
                    return rng.integers(-1, shape[0] + 1, shape, np.int32)
                case "order":
                    return rng.permutation(shape[0] + 2)[: shape[0]].astype(np.int32) - 1
                case "counts":
                    return rng.integers(0, 4, shape, np.int32)
            return rng.normal(size=shape[::-1]).T if kind == "transposed" else rng.normal(size=shape)

        return {name: drawn(*argument) for name, argument in self.arguments.items()}


class Writer:
    def __init__(self, seed):
        self.random = random.Random(f"gradients {seed}")
        self.pick = self.random.choice
        self.lines, self.depth, self.names, self.loops = [], 1, 0, 0
        self.batched, self.has_casts = self.chance(0.35), self.chance(0.08)
        self.split = self.chance(0.1)
        self.arguments, self.results, self.tiles = {}, {}, []
        self.r, self.c, self.last = "row", "col", None
        self.sizes = {"BM": self.pick([2, 4, 4]), "BN": self.pick([2, 4, 4, 6]), "BK": self.pick([2, 4])}
        for dimension in "MNK":
            tile = self.sizes[f"B{dimension}"]
            self.sizes[dimension] = self.pick([tile - 1, tile + 1, 2 * tile - 1, 2 * tile, 2 * tile + 1, 2 * tile + 1])
        self.sizes["B"], self.sizes["G"] = self.pick([(2, 1), (2, 2), (4, 2), (3, 2)])
        self.argument("x", "normal", ["B"] * self.batched + ["M", "N"])

    def chance(self, odds):
        return self.random.random() < odds

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def argument(self, stem, kind, extents):
        """Often one that the kernel already has, so that its accesses of several forms meet."""
        known = [name for name, (_, shape) in self.arguments.items() if name[0] == stem[0] and shape == extents]
        if known and self.chance(0.6):
            return self.pick(known)
        name = self.fresh(stem)
        self.arguments[name] = kind, extents
        return name

    def tensor(self, text, written):
        if text:
            batched = text[0] == "." and self.batched
            extents, index = text.lstrip(".").split(", "), "b"
            if batched and not written and self.chance(0.25):
                extents, index = ["G", *extents], self.pick(["b // (B // G)", "b // 2", "b % G"])
            elif batched:
                extents = ["B", *extents]
            if written:
                name = self.fresh("y")
                self.results[name] = f"f64[{', '.join(extents)}] = {self.pick([0, 0, 0, 1.5])}"
            else:
                name = self.argument("x", self.pick(["normal"] * 4 + ["transposed"]), extents)
            self.last = f"{name}[{index}]" if batched else name
        return self.last

    def field(self, name):
        r, c, pick = self.r, self.c, self.pick
        match name:
            case "u":
                return pick(self.tiles or ["v"])
            case "s":
                return self.argument("scale", "scalar", [])
            case "ids" | "order":
                return f"load({self.argument(name, name, ['M'])}[{r} +: BM], other=-1)"
            case "count":
                return f"load({self.argument('counts', 'counts', ['M'])}[row // BM])"
            case "p":
                return f"load({self.argument('positive', 'positive', ['M', 'N'])}[row +: BM, col +: BN])"
            case "load":
                return self.load()
            case "condition":
                return self.filled(self.one_of(steps.CONDITIONS))
        return self.filled(
            {
                "r": r,
                "c": c,
                "R": f"{r} +: BM",
                "C": f"{c} +: BN",
                "rows": f"({r} + arange(BM))",
                "cols": f"({c} + arange(BN))",
                "axis": pick("01"),
                "axes": pick(["0", "1", "1", "(0, 1)"]),
                "by": pick(["-2", "-1", "1", "3"]),
                "flag": pick(["False", "True"]),
                "scan": "axis={axis}, reverse={flag}, exclusive={flag}",
                "at": pick(["{count}", "row // BM", "col // BN - 1"]),
                "places": "(arange(BM)[:, None] * 2 + arange(BN)[None, :] * 3) % 5 - 1",
                "mask": pick(["{rows}[:, None] >= {cols}[None, :]", "({rows}[:, None] + {cols}[None, :]) % 3 != 0"]),
            }[name]
        )

    def filled(self, text, written=False):
        text = re.sub(r"<([\w.][\w, +*]*)?>", lambda found: self.tensor(found[1], written), text)
        return re.sub(r"\{(\w+)\}", lambda found: self.field(found[1]), text)

    def one_of(self, table):
        return self.pick(re.split(r"; |\n", table.strip()))

    def say(self, text, written=False):
        self.lines += ["    " * self.depth + line for line in self.filled(text, written).split(" | ")]

    @contextmanager
    def block(self, header, **changed):
        self.say(header)
        before = {name: getattr(self, name) for name in (*changed, "tiles", "depth")}
        vars(self).update(changed, tiles=self.tiles[:], depth=self.depth + 1)
        yield
        vars(self).update(before)

    def load(self):
        view = self.one_of(self.pick([steps.OWN_VIEWS, steps.VIEWS]))
        others = ["0.7", "{s}", *self.tiles[-2:]]
        options = ", {mask}" * self.chance(0.15) + f", other={self.pick(others)}" * self.chance(0.2)
        return self.filled(f"load({view}{options})")

    def keep(self, value):
        name = self.fresh("t")
        self.say(f"{name} = {value}")
        self.tiles.append(name)
        return name

    def counting(self, extent, tile):
        """A counter, and the header of a loop in which it steps along a dimension."""
        k = self.fresh("k")
        ranges = [f"range(0, {extent}, {tile})"] * 6 + [
            f"reversed(range(0, {extent}, {tile}))",
            f"range({extent} - {tile}, -{tile}, -{tile})",
            f"range(0, minimum({extent}, row + BM), {tile})",
            f"range(maximum(row - 3, 0) // {tile} * {tile}, minimum({extent}, row + BM), {tile})",
            f"range(row, {extent}, {tile})",
            f"range(0, {{count}} * {tile}, {tile})",
            f"range(0, {extent}, 2 * {tile})",
            f"range(-1, {extent}, {tile} - 1)",
            f"range(0, {extent} - {tile}, {tile})",
        ]
        if self.split:
            share = f"cdiv({extent}, 2 * {tile}) * {tile}"
            ranges = [f"range(part * {share}, min((part + 1) * {share}, {extent}), {tile})"]
            ranges += [f"range(part * {tile}, {extent}, 2 * {tile})"]
        if not self.split and self.chance(0.15):
            return f"({k} * {tile})", f"for {k} in range(cdiv({extent}, {tile})):"
        return k, f"for {k} in {self.pick(ranges)}:"

    def perhaps_leave(self, k):
        if self.chance(0.15):
            condition = self.pick([f"{k} > row", f"{k} % 3 == 1", f"{k} == 2 * {{count}}"])
            self.say(f"if {condition}: |     {self.pick(['break', 'continue'])}")

    def matmul(self):
        acc, (k, header) = self.keep("zeros(f64[BM, BN])"), self.counting("K", "BK")
        second, K = self.chance(0.2) and self.keep("zeros(f64[BM, BN])"), f"{k} +: BK"
        lefts = [f"load(<.M, K>[{{R}}, {K}])"] * 4 + [f"load(<.K, M>[{K}, {{R}}]).T", f"load(<M, K>[{{ids}}, {K}])"]
        lefts += [f"sin({lefts[0]})", f"{lefts[0]} * load(<K>[{K}])[None, :]", f"load(<.M, K>[{{R}}, {K}], other=0.5)"]
        lefts += [f"load(<.M, K>[{{r}} + {{by}} +: BM, {K}])", f"load(<.M, K>[1:M, 0:K - 1][{{R}}, {K}])"]
        rights = [f"load(<.K, N>[{K}, {{C}}])", f"load(<K, N>[{K}, {{C}}])", f"load(<.N, K>[{{C}}, {K}]).T"] * 2
        rights += [f"load(<3, K, N>[{{count}}, {K}, {{C}}])", f"load(<.M, K>[{{C}}, {K}]).T"]
        with self.block(header):
            self.perhaps_leave(k)
            self.say(f"left = {self.pick(lefts)}")
            for total in filter(None, [acc, second]):
                forms = ["{0} = dot(left, {1}, {0})"] * 3 + ["{0} += dot(left, {1})", "{0} -= dot(left, {1}) * {{s}}"]
                self.say(self.pick(forms).format(total, self.pick(rights)))
        return f"{acc} * sigmoid({second})" if second else acc

    def attention(self):
        width, head = self.pick([("BN", ":"), ("N", "{C}"), ("N", "{C}")])
        query, acc = self.keep(f"load(<.M, {width}>[{{R}}, {head}])"), self.keep("zeros(f64[BM, BN])")
        state, (k, header) = self.fresh("soft"), self.counting("K", "BK")
        top, total, is_std = f"{state}_top", f"{state}_total", self.chance(0.5)
        self.say(
            f"{state} = OnlineSoftmax.start(BM, f64)"
            if is_std
            else f"{top}, {total} = full(f64[BM], -inf), zeros(f64[BM])"
        )
        with self.block(header):
            scale = self.pick(["{s}", "0.5", "0.5"])
            self.say(f"scores = dot({query}, load(<.K, {width}>[{k} +: BK, {head}]).T) * {scale}")
            keys = f"({k} + arange(BK))[None, :]"
            if is_std:
                seen = self.pick([f"{keys} < K", f"{keys} <= {{rows}}[:, None]"])
                self.say(f"p, decay = {state}.update(where({seen}, scores, -inf))")
            else:
                self.say(f"new_top = {self.pick(['stop_gradient', ''])}(maximum({top}, max(scores, axis=1)))")
                self.say(f"p, decay = exp(scores - new_top[:, None]), exp({top} - new_top)")
                self.say(f"{top}, {total} = new_top, {total} * decay + sum(p, axis=1)")
            self.say(f"{acc} = dot(p, load(<.K, N>[{k} +: BK, {{C}}]), {acc} * decay[:, None])")
        self.tiles.remove(acc)
        if not is_std:
            return f"{acc} / where({total} == 0, 1, {total})[:, None]"
        more = self.pick(["", "", "logsumexp()", "logsumexp()", "top", "total"])
        return f"{state}.normalize({acc})" + f" + tanh({state}.{more})[:, None]" * bool(more)

    def convolution(self):
        acc, tap = self.keep("zeros(f64[BM, BN])"), self.fresh("tap")
        window = self.pick([f"{{r}} + {tap} - 2 +: BM", f"{{r}} + 2 * {tap} +: BM", f"2 * {{rows}} + {tap} - 1"])
        with self.block(f"for {tap} in {self.pick(['range', 'static_range'])}(3):"):
            depthwise = f"load(<.M, N>[{window}, {{C}}]) * load(<3, N>[{tap}, {{C}}])[None, :]"
            dense = f"dot(load(<.M, BK>[{window}, :]), load(<3, BK, N>[{tap}, :, {{C}}]))"
            self.say(f"{acc} += {self.pick([depthwise, dense])}")
        return acc

    def two_passes(self):
        """As a norm does, it reads the same windows in two loops."""
        total, acc, x = self.fresh("total"), self.keep("zeros(f64[BM, BN])"), self.filled("<.M, N>")
        self.say(f"{total} = zeros(f64[BM])")
        k, header = self.counting("N", "BN")
        for update in (f"{total} += sum(cos(piece) + 1, axis=1)", f"{acc} += piece * rsqrt(1 + {total})[:, None]"):
            k, header = self.counting("N", "BN") if self.chance(0.2) else (k, header)
            self.say(f"{header} |     piece = load({x}[{{R}}, {k} +: BN]) |     {update}")
        if self.depth == 1 and self.chance(0.5):
            self.say(
                f"    atomic_add(<.M, N>[{{R}}, {k} +: BN], sin({acc}){self.pick(['', ', {mask}'])})", written=True
            )
        return acc

    def source(self):
        loops = [self.matmul] * 3 + [self.attention] * 2 + [self.convolution, self.two_passes]
        if not self.loops and self.chance(0.15 if self.tiles else 0.45):
            return self.pick(loops)()
        return self.filled(self.one_of(steps.REPEATED_LOADS)) if self.chance(0.2) else self.load()

    def loop(self):
        axis, extent = self.pick([("c", "N"), ("c", "N"), ("r", "M")])
        k, header = self.counting(extent, f"B{extent}")
        if is_while := self.chance(0.2):
            k = self.fresh("k")
            self.say(f"{k} = -B{extent}")
            header = f"while {k} + B{extent} < {extent}{self.pick(['', ' and v[0, 0] < 0.83'])}:"
        carry = self.keep(self.pick(["v", "zeros(f64[BM, BN])"]))
        updates = ["+= v", "+= v", "-= sin(v)", f"= {carry} * sin(v[:, 0])[:, None] + v", f"= {carry} * {{s}} + v"]
        updates += [f"= sin({carry}) * v + v", f"= maximum({carry}, v)", "*= cos(v)", "= v", f", v = v, {carry}"]
        restarts = self.chance(0.6)
        self.tiles.remove(carry)
        with self.block(header, loops=self.loops + 1, **{axis: k}):
            if is_while:
                self.say(f"{k} += B{extent}")
            self.say(f"v = {self.source()}" + " + sin(v)" * (not restarts))
            self.perhaps_leave(k)
            for _ in range(self.pick([0, 0, 1, 2])):
                self.step()
            self.say(f"{carry} {self.pick(updates)}".replace(" ,", ","))
        self.say(f"v = {carry}" + " + v" * (not restarts))

    def shift(self):
        """Subtracts a maximum, which cancels if the later choices agree with the first."""
        top, e, axis = self.fresh("top"), self.fresh("e"), self.pick(["0", "1", "1", "(0, 1)"])
        total = f"sum({e}, axis={self.pick([axis] * 4 + ['{axis}'])}, keepdims=True)"
        rate = self.pick(["1", "1", "0.5", "{s}"])
        self.say(f"{top} = {self.pick(['max', 'max', 'min'])}(sin(v), axis={axis}, keepdims=True)")
        if self.chance(0.3):
            self.say(f"{top} = where({top} == -inf, 0, {top})")
        self.say(f"{e} = {self.pick(['exp', 'exp', 'exp2'])}((sin(v) - {top}) * {rate})")
        if self.chance(0.3):
            self.say(f"{e} = where({{mask}}, {e}, {self.pick(['0', '0.5', f'{e} * 2', f'{e} * {e}'])}) + {e}")
        ends = [f"{e} / {total}", f"{e} / {total}", f"{e} * {e} / {total}", f"({e}.T / {total}.T).T"]
        ends += [f"v + {top} * {self.pick([rate, rate, '2'])} + {self.pick(['log', 'log', 'log2'])}({total})"]
        self.say(f"v = {self.pick([*ends, f'dot({e}, load(<BN, N>[:, {{C}}])) / {total}'])}")

    def branch(self):
        for header in ["if {condition}:", "else:"][: self.pick([1, 2])]:
            with self.block(header):
                self.step()

    def step(self):
        kinds = {"load": 5, "weight": 4, "ELEMENTWISE": 7, "ALONG_AXES": 5, "MOVES": 5, "assign": 1, "shift": 2}
        kinds |= {"loop": 3 * (self.loops < 2), "branch": 2} if self.depth < 4 else {}
        (kind,) = self.random.choices(list(kinds), list(kinds.values()))
        if self.chance(0.4):
            self.keep("v")
        if kind in ("load", "weight"):
            operand = self.keep(self.source()) if kind == "load" else self.one_of(steps.BROADCAST_LOADS)
            self.say(f"v = v {self.pick('+*')} {operand}")
        elif kind == "shift":
            self.shift()
        elif kind == "assign":
            self.say(self.one_of(steps.ASSIGNMENTS))
        elif kind.isupper():
            self.say(f"v = {self.one_of(getattr(steps, kind))}")
        else:
            getattr(self, kind)()

    def store(self, covers):
        if self.split or self.chance(0.15):
            return self.say(self.one_of(steps.ATOMICS), written=True)
        if self.chance(0.35):
            return self.say(self.one_of(steps.STORES), written=True)
        value = self.filled(self.one_of(steps.POISONS)) + " + v" if self.chance(0.25) else "v"
        self.say(f"store(<.M, N>[{{R}}, {{C}}], {value})", written=True)
        if covers:
            name = list(self.results)[-1]
            self.results[name] = self.results[name].partition(" = ")[0]
        return None

    def walk(self, scopes):
        """Sets `row`, `col`, `b` and `part`. Returns whether every tile of the result is reached."""
        counts, covers, loops = {}, True, []
        for name, extent in (("row", "M"), ("col", "N")):
            tile, whole = f"B{extent}", f"cdiv({extent}, B{extent})"
            way = self.pick(["grid"] * 7 + ["short", "over", "loop", "loop", "stride"])
            covers &= way != "short"
            if way != "loop":
                count = {"short": f"max({whole} - 1, 1)", "over": f"({whole} + 1)", "stride": "2"}.get(way, whole)
                counts[name] = count, f" * {tile}"
            if way in ("loop", "stride"):
                start, step = ("0", tile) if way == "loop" else (f"first_{name}", f"2 * {tile}")
                loops.append(f"for {name} in range({start}, {extent}, {step}):")
                counts = {start if key == name else key: value for key, value in counts.items()}
        counts |= ({"b": ("B", "")} if self.batched else {}) | ({"part": ("2", "")} if self.split else {})
        names = self.random.sample(list(counts), len(counts))
        axes = [[name] for name in names]
        if len(axes) > 3 or (len(axes) > 1 and self.chance(0.25)):
            axes[:2] = [names[:2]]
        if axes:
            self.say(f"launch grid=({', '.join(' * '.join(counts[name][0] for name in axis) for axis in axes)})")
        for i, axis in enumerate(axes):
            pid = f"(num_programs({i}) - 1 - program_id({i}))" if self.chance(0.07) else f"program_id({i})"
            inner = f"({counts[axis[-1]][0]})"
            for name, place in zip(axis, [pid] if len(axis) == 1 else [f"{pid} // {inner}", f"{pid} % {inner}"]):
                self.say(f"{name} = {place}{counts[name][1]}")
        if loops and self.chance(0.5):
            self.tiles.append("state")
            self.say("state = full(f64[BM, BN], 0.3)")
        if not loops and self.chance(0.07):
            self.say("if {count} == 0: |     return")
            covers = False
        for header in loops:
            scopes.enter_context(self.block(header))
        return covers

    def body(self):
        with ExitStack() as scopes:
            covers = self.walk(scopes)
            carries, self.tiles = "state" in self.tiles, []
            self.say(f"v = {self.source()}")
            if carries:
                self.say(f"v += {self.pick(['state', 'sin(state)', 'state[BM - 1][None, :] * cos(v)'])}")
            for _ in range(self.pick([1, 1, 1, 2])):
                for _ in range(self.pick([0, 1, 1, 2, 3, 4])):
                    self.step()
                if self.has_casts:
                    self.say(f"v = {self.one_of(steps.CASTS)}")
                self.store(covers)
            if carries:
                self.say(f"state = {self.pick(['v * 0.5', 'state * 0.5 + sin(v)', 'state + {load}'])}")


def gradient_kernel(seed):
    writer = Writer(seed)
    writer.body()
    body, arguments, sizes = "\n".join(writer.lines), writer.arguments, writer.sizes
    body = re.sub(r"(?<=exclusive=False), identity=(\(.*?\)|[^)]*)", "", body)
    floats = [name for name in arguments if name[0] in "xsp"]
    used = [name for name in floats if re.search(rf"\b{name}\b", body)]
    wanted = used if writer.chance(0.6) else writer.random.sample(used, (len(used) + 1) // 2)
    parameters = [
        f"{name}: " + (f"&{'f64' if name in floats else 'i32'}[{', '.join(extents)}]" if extents else "f64")
        for name, (_, extents) in arguments.items()
    ]
    statics = [f"{name}: int = {sizes[name]}" for name in ("BM", "BN", "BK")] + ["LOW: float = f32"] * writer.has_casts
    results = [f"{name}: {type}" for name, type in writer.results.items()]
    header = f"kernel fuzzed[{', '.join(statics)}](\n    {', '.join(parameters)}\n) -> ({', '.join(results)}):"
    needed = [part for part in steps.FUNCTIONS.split("\n\n")[1:] if re.search(rf", {part[3:].split('(')[0]},", body)]
    source = "\n\n".join([steps.FUNCTIONS.partition("\n")[0], *needed, f"{header}\n{body}\n"])
    dimensions = [name for name in "BGMNK" if re.search(rf"\b{name}\b", header)]
    large, mixed = dict.fromkeys(dimensions, 4096), {name: writer.pick([4, 256, 16384]) for name in dimensions}
    pretended = writer.pick([None, large, large, mixed])
    return GradientKernel(seed, source, sizes, arguments, wanted, writer.chance(0.75), pretended)
