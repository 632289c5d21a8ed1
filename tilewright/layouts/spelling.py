"""Finds the simplest constructor call that gives a layout, for display. Each guess is checked by binding it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import permutations, product

from tilewright.layouts.instructions.amd.fragments import MatrixCores
from tilewright.layouts.instructions.nvidia.fragments import ACCUMULATOR_LANES
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shapes import LayoutError, linear_part, log2, powers_below
from tilewright.layouts.specs import (
    AmdAccumulator,
    Blocked,
    DotOperand,
    MfmaLayout,
    MmaLayout,
    Nvmma,
    Padded,
    RegisterSpec,
    SharedSpec,
    Sliced,
    Swizzled,
    WmmaLayout,
)

_HIGHEST_RANK = 4
"""The number of guesses grows with the factorial of the rank."""


@lru_cache(maxsize=1024)
def spell_registers(layout: RegisterLayout, version: int | MatrixCores = 2) -> str:
    """A constructor call for the layout, up to the order of its registers, which costs nothing to change.

    Many accumulators fit both `mma_layout` version 2 and version 3, and `version` says which to prefer. For an
    AMD chip it is the matrix cores instead.
    """
    wanted = layout.canonical()
    for guess in _register_guesses(wanted, version) if 0 < len(layout.shape) <= _HIGHEST_RANK else ():
        with suppress(LayoutError):
            if guess.bind(layout.shape).canonical() == wanted:
                return str(guess)
    return str(layout)


@lru_cache(maxsize=1024)
def spell_shared(layout: SharedLayout, element_bytes: int) -> str:
    for guess in _shared_guesses(layout, element_bytes):
        with suppress(LayoutError):
            if guess.bind(layout.shape) == layout:
                return str(guess)
    return str(layout)


def _register_guesses(layout: RegisterLayout, version: int | MatrixCores) -> Iterator[RegisterSpec]:
    rank = len(layout.shape)
    parents = _accumulators(layout.warps, version) if isinstance(version, int) else []
    amd = _amd_accumulators(layout.warps, version) if isinstance(version, MatrixCores) else []
    if rank == 2 and layout.lane[2:] in (tuple(ACCUMULATOR_LANES[2:]), ((0, 1), (0, 2), (0, 4)), ((0, 0),) * 3):
        width = linear_part(max(1, *layout.lane[0]))
        operands = [DotOperand(parent, index, width) for parent in parents for index in (0, 1)]
        # Replicas suggest an operand: an accumulator has them only if it is too small for its threads.
        yield from (*operands, *parents) if layout.replica_bits and 1 not in layout.shape else (*parents, *operands)
    if amd and rank == 2:
        operands = [
            DotOperand(x, i, linear_part(max(1, *layout.lane[log2(x.fragment.size)]))) for x in amd for i in (0, 1)
        ]
        yield from (*operands, *amd) if layout.replica_bits and 1 not in layout.shape else (*amd, *operands)
    yield from _blocked(layout.threads, len(layout.lane))
    if not all(map(any, layout.threads)):
        if rank == 1:
            yield from (Sliced(parent, dim) for parent in amd or parents for dim in (1, 0))
        for dim in reversed(range(rank + 1)):
            yield from (Sliced(parent, dim) for parent in _blocked(_unsliced(layout.threads, dim), len(layout.lane)))


def _accumulators(warps: int, version: int) -> list[MmaLayout]:
    splits = [(warps // across, across) for across in powers_below(2 * warps)]
    found = [MmaLayout(2, split, (16, 8)) for split in splits]
    found += [MmaLayout(3, split, (16, width, 16)) for split in splits for width in powers_below(512, 8)]
    return sorted(found, key=lambda parent: parent.version != version)


def _amd_accumulators(warps: int, cores: MatrixCores) -> list[AmdAccumulator]:
    forms = list(product([(warps // across, across) for across in powers_below(2 * warps)], (True, False)))
    if cores.kind == "wmma":
        return [WmmaLayout(cores.version, *form) for form in forms]
    shapes = (((16, 16), 32), ((32, 32), 32), ((16, 16), 64))
    return [
        MfmaLayout(cores.version, split, shape, flipped, bits) for shape, bits in shapes for split, flipped in forms
    ]


def _blocked(threads: Bases, lane_bits: int) -> Iterator[Blocked]:
    """Guesses `blocked` layouts. A zero basis has run past the end of some axis, so each axis is tried for it."""
    rank = len(threads[0])
    axes = range(rank)
    sizes = tuple(min((basis[axis] for basis in threads if basis[axis]), default=1) for axis in axes)
    if any(sum(map(bool, basis)) > 1 for basis in threads) or any(size != linear_part(size) for size in sizes):
        return

    def counts(bases: Bases, idle: int) -> tuple[int, ...]:
        return tuple(1 << sum(bool(basis[axis]) if any(basis) else axis == idle for basis in bases) for axis in axes)

    for order, (idle_lanes, idle_warps) in product(permutations(reversed(axes)), product(axes, axes)):
        yield Blocked(sizes, counts(threads[:lane_bits], idle_lanes), counts(threads[lane_bits:], idle_warps), order)


def _unsliced(threads: Bases, dim: int) -> Bases:
    """Undoes `sliced`: inserts an axis at `dim`, and points the zero thread bases along it."""
    steps = iter(powers_below(1 << len(threads)))
    return tuple((*basis[:dim], 0 if any(basis) else next(steps), *basis[dim:]) for basis in threads)


def _shared_guesses(layout: SharedLayout, element_bytes: int) -> Iterator[SharedSpec]:
    orders = [(1, 0), (0, 1)] if len(layout.shape) > 1 else [(0,)]
    if layout.padding:
        yield from (Padded(layout.padding, order) for order in orders)
        return
    yield from (Swizzled(1, 1, 1, order) for order in orders)
    yield from (Nvmma(width, 8 * element_bytes, flipped) for width in (128, 64, 32) for flipped in (False, True))
    for order, vec, per_phase, max_phase in product(orders, powers_below(32), powers_below(16), powers_below(64, 2)):
        yield Swizzled(vec, per_phase, max_phase, order)
