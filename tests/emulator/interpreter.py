"""Runs regions of ops for threads in lockstep. Where they diverge, each side goes on as a task of its own.

Everything here is a generator, which yields a `Blocked` when it has to wait.
"""

from functools import lru_cache
from types import GeneratorType

import numpy as np

from emulator.faults import Fault, require
from emulator.instructions import MODELS, run_text
from emulator.scheduler import Blocked
from emulator.values import GUARDED, Pending, Poisoned, merged, plain, poisoned

MOST_ITERATIONS = 200_000


class Strand(dict):
    """Some threads, and their values by number. What was defined before they diverged comes from the outer strand."""

    def __init__(self, threads, outer=None, chosen=None):
        self.threads, self._outer, self._chosen = threads, outer, chosen

    def __missing__(self, number):
        x = self._outer[number]
        self[number] = [part[self._chosen] for part in x] if type(x) is list else x[self._chosen]
        return self[number]

    def part(self, chosen):
        return Strand(self.threads[chosen], self, chosen)


def run_region(region, strand, arguments=()):
    strand.update(zip(region.arguments, arguments, strict=True))
    count, op = len(strand.threads), None
    try:
        for op in region.ops:
            operands = [strand[number] for number in op.operands]
            if op.compute:
                is_plain = GUARDED.isdisjoint(map(type, operands))
                strand[op.results[0]] = op.compute(*operands) if is_plain else _with_poison(op, operands)
            elif op.name == "arith.constant":
                strand[op.results[0]] = _filled(op.detail.tobytes(), op.detail.dtype, count)
            else:
                strand.threads.block.running = op
                found = _run_op(op, strand, operands)
                if isinstance(found, GeneratorType):
                    found = yield from found
                strand.update(zip(op.results, found or ()))
    except Fault as fault:
        if not hasattr(fault, "__notes__"):
            fault.add_note(f"in {op}, run by {strand.threads}")
        raise
    return [strand[number] for number in region.results]


@lru_cache(4096)
def _filled(data, dtype, count):
    return np.frombuffer(data * count, dtype)


def _with_poison(op, operands):
    plain([x for x in operands if type(x) is Pending])
    raw = [x.values if type(x) is Poisoned else x for x in operands]
    count = next(len(x.where) for x in operands if type(x) is Poisoned)
    masks = [x.where if type(x) is Poisoned else np.zeros(count, bool) for x in operands]
    if op.name == "arith.select":
        masks = [masks[0], np.where(raw[0], masks[1], masks[2])]
    elif "div" in op.name or "rem" in op.name or isinstance(op.types[0], tuple):
        plain(operands)
    result = op.compute(*raw)
    if type(result) is Poisoned:
        result, masks = result.values, [*masks, result.where]
    return poisoned(result, np.logical_or.reduce(masks))


def _run_op(op, strand, operands):
    match op.name:
        case "llvm.inline_asm":
            return _inline(op, strand.threads, operands)
        case "scf.if":
            return _branch(op, strand, *plain(operands))
        case "scf.while":
            return _loop(op, strand, operands)
        case "llvm.mlir.poison":
            return [[None] * op.types[0][0] if isinstance(op.types[0], tuple) else None]
        case "llvm.mlir.addressof":
            return [np.full(len(strand.threads), strand.threads.block.shared.base, np.uint64)]
    require(op.name in MODELS, "unmodelled", f"the op {op.name}")
    return MODELS[op.name](op, strand.threads, *plain(operands))


def _inline(op, threads, operands):
    if op.begins_store:
        threads.block.store_began = threads.clocks.tick()
    found = yield from run_text(op.detail, threads, operands)
    if len(found) != 1:
        return [found]
    return found if type(found[0]) in GUARDED else [found[0].view(op.types[0])]


def _branch(op, strand, condition):
    if condition.all() or not condition.any():
        return (yield from run_region(op.regions[0 if condition[0] else 1], strand))
    sides, scheduler = (condition, ~condition), strand.threads.block.scheduler
    runs = [run_region(region, strand.part(side)) for region, side in zip(op.regions, sides)]
    if strand.threads.block.cluster.launch.kernel.chip:  # On AMD's chips, one side ends before the other starts.
        results = [(yield from runs[0]), (yield from runs[1])]
    else:
        tasks = list(map(scheduler.start, runs))
        yield Blocked(lambda: all(task.finished for task in tasks))
        results = [task.result for task in tasks]
    return [merged(len(condition), list(zip(sides, pair))) for pair in zip(*results)]


def _loop(op, strand, carried):
    before, after = op.regions
    count = len(strand.threads)
    active, left = np.arange(count), []
    for _ in range(MOST_ITERATIONS):
        strand.threads.block.storing = None
        go, *carried = yield from run_region(before, strand, carried)
        if not plain([go])[0].any():
            if not left:
                return carried
            left.append([(active, x) for x in carried])
            return [merged(count, parts) for parts in zip(*left)]
        if not go.all():
            left.append([(active[~go], x[~go]) for x in carried])
            strand, active, carried = strand.part(go), active[go], [x[go] for x in carried]
        carried = yield from run_region(after, strand, carried)
    raise Fault("deadlock", f"a loop is still going after {MOST_ITERATIONS:,} iterations")
