"""Ops that combine or exchange the elements along an axis."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region
from tilewright.semantic.ir.dtypes import F32, F64
from tilewright.semantic.ir.formulas import Formula
from tilewright.simulator.agents import Agent
from tilewright.simulator.ops.values import Arrays, apply_region
from tilewright.simulator.steps import Step, array_of, computing, prepare, to_stored

_UFUNCS: dict[Formula, np.ufunc] = {
    Formula.ADD: np.add,
    Formula.MAXIMUM: np.maximum,
    Formula.MINIMUM: np.minimum,
    Formula.AND: np.bitwise_and,
    Formula.OR: np.bitwise_or,
    Formula.XOR: np.bitwise_xor,
}
Combine = Callable[[Arrays, Arrays], Arrays]


def _ufunc(combiner: Region) -> np.ufunc | None:
    """NumPy's own function for a combiner that is one commutative formula."""
    match combiner.ops:
        case [ops.Elementwise(formula=formula, inputs=inputs, dtype=dtype) as only]:
            direct = set(inputs) == set(combiner.arguments) and combiner.results == only.results
            return _UFUNCS.get(formula) if direct and (not dtype.is_float or dtype in (F32, F64)) else None
    return None


def _has_float_zero(array: np.ndarray) -> bool:
    """NumPy's reductions do not keep to the language's rules for the sign of a zero."""
    return array.dtype.kind == "f" and not array.all()


def _combiner(region: Region, agent: Agent) -> Combine:
    return lambda first, second: apply_region(region, [*first, *second], agent)


def _reduce_tree(tiles: Arrays, combine: Combine) -> Arrays:
    while (extent := len(tiles[0])) > 1:
        paired = extent // 2 * 2
        halved = combine([x[0:paired:2] for x in tiles], [x[1:paired:2] for x in tiles])
        tiles = halved if paired == extent else [np.concatenate([y, x[paired:]]) for y, x in zip(halved, tiles)]
    return [x[0, ...] for x in tiles]


def _scan_doubling(tiles: Arrays, combine: Combine) -> Arrays:
    reach = 1
    while reach < len(tiles[0]):
        later = combine([x[:-reach] for x in tiles], [x[reach:] for x in tiles])
        tiles, reach = [np.concatenate([x[:reach], y]) for x, y in zip(tiles, later)], 2 * reach
    return tiles


@prepare.register
def _reduce(op: ops.Reduce) -> Step:
    ufunc = _ufunc(op.combiner)

    def step(agent: Agent) -> None:
        tiles = [array_of(agent, value) for value in op.inputs]
        results: Arrays = [np.asarray(ufunc.reduce(x, op.axis, x.dtype)) for x in tiles] if ufunc else []
        if not results or _has_float_zero(results[0]):
            results = _reduce_tree([np.moveaxis(x, op.axis, 0) for x in tiles], _combiner(op.combiner, agent))
        agent.values.update(zip(op.results, map(to_stored, results)))

    return step


@prepare.register
def _scan(op: ops.Scan) -> Step:
    ufunc, direction = _ufunc(op.combiner), slice(None, None, -1 if op.reverse else 1)

    def step(agent: Agent) -> None:
        tiles = [np.moveaxis(array_of(agent, value), op.axis, 0)[direction] for value in op.inputs]
        results: Arrays = [ufunc.accumulate(x, 0, x.dtype) for x in tiles] if ufunc else []
        if not results or _has_float_zero(results[0]):
            results = _scan_doubling(tiles, _combiner(op.combiner, agent))
        agent.values.update(zip(op.results, (np.moveaxis(x[direction], 0, op.axis) for x in results)))

    return step


@prepare.register
def _swap(op: ops.Swap) -> Step:
    partners = np.arange(op.x.shape[op.axis]) ^ op.step
    return computing(op, lambda x: x.take(partners, op.axis), op.x)


@prepare.register
def _gather(op: ops.Gather) -> Step:
    def gather(x: np.ndarray, index: np.ndarray) -> np.ndarray:
        inside = (index >= 0) & (index < x.shape[op.axis])
        return np.where(inside, np.take_along_axis(x, np.where(inside, index, 0), op.axis), np.zeros((), x.dtype))

    return computing(op, gather, op.x, op.index)


@prepare.register
def _histogram(op: ops.Histogram) -> Step:
    def histogram(x: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
        return np.bincount(x[(x >= 0) & (x < op.bins) & mask], minlength=op.bins).astype(np.int32)

    return computing(op, histogram, *op.operands)
