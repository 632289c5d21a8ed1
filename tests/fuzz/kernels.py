"""A random valid kernel from a seed: steps, under random control flow."""

from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

from cases import Case

from fuzz import memory_steps, model, operands, product_steps, spellings, tile_steps
from fuzz.draft import DTYPES, FREE, INFERRED, Draft, Term

_DEEPEST = 2


def _assign(d, targets):
    """Carries values out of a block, or round a loop."""
    for target in targets:
        found = d.recall(lambda x, target=target: x.shape == target.shape and x != target)
        value = tile_steps.combined(d, found.to(target.dtype) if found and d.chance(0.4) else target)
        value = value.tamed() if target.small else value
        agrees = value.layout is target.layout or {value.layout, target.layout} <= {FREE, INFERRED}
        d.write(f"{target} = {value if agrees else value.detached()}")
    if len(targets) == 2 and len({(x.dtype, x.shape, x.layout, x.small) for x in targets}) == 1:
        d.write("{0}, {1} = {1}, {0}".format(*targets))


def _targets(d):
    if d.chance(0.4):
        d.define(operands.index(d, large=0.3))
    targets = d.random.sample(d.values[-4:], min(len(d.values), d.random.randint(1, 2)))
    d.unused += [target for target in targets if target not in d.unused]
    return targets


def _leave(d, ways):
    if not (ways := [way for way in ways if way != "return" or not d.in_role]):
        return
    with d.block(f"if {operands.condition(d)}:"):
        d.write(d.pick(ways))


def _body(d, targets, ways):
    for _ in range(d.random.randint(0, 2)):
        _step(d)
    early = d.chance(0.5)
    if early:
        _assign(d, targets)
    _keep_unused(d)
    if d.chance(0.35):
        _leave(d, ways)
    if not early or d.chance(0.3):
        _assign(d, targets)
        _keep_unused(d)


def _keep_unused(d):
    while d.unused:
        memory_steps.output(d, d.unused.pop())


def _branch(d):
    targets, ways = _targets(d), ["return", *["break", "continue"] * 2 * bool(d.loops)]
    conditions = [
        operands.condition(d) + d.pick(["", f" {d.pick(['and', 'or'])} not {operands.condition(d)}"]) for _ in range(2)
    ]
    for header in (f"if {conditions[0]}:", *d.pick([[], ["else:"], ["else:"], [f"elif {conditions[1]}:", "else:"]])):
        with d.block(header):
            _body(d, targets, ways)


def _for(d):
    targets, counter, trips = _targets(d), d.name("t"), d.pick([operands.below(d, 4), "2", "3", "pid + 1"])
    start, step = d.pick([0, 0, 1, -3, "pid", 2**31 - 2, -(2**31) + 1, 2**32 - 1]), d.pick([1, 1, 3, 16, -1, -4, 2**30])
    stop = f"{start} + i64({trips}) * {step} - {d.random.randrange(abs(step)) * (1 if step > 0 else -1)}"
    step = d.scalar("i64", step) if d.chance(0.2) else step
    items = f"range({trips if d.chance(0.4) else f'{start}, {stop}, {step}'})"
    with d.block(f"for {counter} in {f'reversed({items})' if d.chance(0.2) else items}:", is_loop=True):
        d.indices.append(Term(counter, "i64"))
        _body(d, targets, ["break", "break", "continue", "continue", "return"])


def _while(d):
    targets, counter, dtype = _targets(d), d.name("t"), d.pick(["i32", "i64"])
    start, step = d.pick([0, 0, 2**31 - 3]), d.pick([1, 2, 16])
    d.write(f"{counter} = {dtype}({start})")
    with d.block(f"while {counter} - {start} < ({d.pick([operands.below(d, 4), '3'])}) * {step}:", is_loop=True):
        d.write(f"{counter} += {step}")
        d.indices.append(Term(counter, dtype))
        _body(d, targets, ["break", "break", "continue", "continue", "return"])
    d.indices.append(Term(counter, dtype))


@contextmanager
def _role(d, warps):
    """A role with warps of its own sees no tile from outside."""
    outer = d.warps
    with d.block(f"role {d.name('r')}({f'warps={warps}' if warps else ''}):"):
        d.warps, d.in_role = warps or outer, True
        d.values, d.memories = ([], []) if warps else (d.values, d.memories)
        yield
        _step(d)
        _keep_unused(d)
    d.warps, d.in_role = outer, False


def _specialize(d):
    """One role fills a buffer for the next, so running them in turn gives the same results."""
    if d.depth:
        return
    barrier, first, second = d.name("bar"), d.pick([1, 2, 4]), d.pick([None, 2, 4])
    shape = spellings.shape(d.random, min(first, second or d.warps))
    memory = memory_steps.allocate(d, d.pick(DTYPES), shape)
    d.preamble.append(f"{barrier} = mbarriers(1)")
    with d.block("specialize:"):
        with _role(d, first):
            d.write(f"store({memory.text}, {operands.tile(d, memory.dtype, shape)})")
            d.write(f"arrive({barrier}[0])")
        with _role(d, second):
            d.write(f"wait({barrier}[0], 0)")
            d.memories.append(memory)
            memory_steps.read(d, memory)
    d.memories.append(memory)


_STEPS = tile_steps.STEPS | memory_steps.STEPS | product_steps.STEPS
_CONTROL = {_branch: 6, _for: 7, _while: 3, _specialize: 3}
_NVIDIA_ONLY = {memory_steps.copy_async, memory_steps.tma, product_steps.wgmma, _specialize}


def _step(d):
    steps = _STEPS | (_CONTROL if d.depth < _DEEPEST + d.in_role and d.values else {})
    steps = {step: weight for step, weight in steps.items() if not (d.chip.is_amd and step in _NVIDIA_ONLY)}
    d.random.choices(list(steps), list(steps.values()))[0](d)


@dataclass(frozen=True)
class RandomKernel:
    seed: int
    source: str
    draft: Draft

    def case(self):
        draft = self.draft

        def inputs(rng):
            return {name: argument.make(rng) for name, argument in draft.arguments.items()}

        def reference(**arguments):
            arrays = model.run(self.source, draft.grid, draft.sizes, arguments)
            return {name: arrays[name] for name in draft.outputs}

        return Case(f"seed_{self.seed}", self.source, inputs, reference, target=draft.chip.name)

    def tolerance(self, name):
        return 0


def random_kernel(seed, target="sm_90a"):
    """On an AMD chip a seed gives another kernel, in that chip's layouts and instructions."""
    d = Draft(Random(seed), target)
    for _ in range(d.random.randint(2, 5)):
        _step(d)
    d.define(operands.index(d, 3, large=0.3))
    _keep_unused(d)
    return RandomKernel(seed, d.source(), d)


def random_case(seed):
    return random_kernel(seed).case()
