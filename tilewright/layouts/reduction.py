"""Plans for combining elements along one axis of a tile in a tidy layout: reductions, scans and swaps."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import linear_part, powers_below, unit, with_item, without


@dataclass(frozen=True)
class Gathering:
    """A conversion that brings values from other warps into each thread's registers."""

    source: RegisterLayout
    destination: RegisterLayout


@dataclass(frozen=True)
class Reduction:
    """Combine each group of registers, then across each lane mask, and then across warps."""

    groups: tuple[tuple[int, ...], ...]
    """One for each register of the result."""
    lane_masks: tuple[int, ...]
    gathering: Gathering | None
    """Of the warps' partial results, which lie along the axis. `Reduction` of its destination finishes the job."""


def plan_reduction(layout: RegisterLayout, axis: int) -> Reduction:
    result = layout.reduced(axis).canonical()
    groups: list[list[int]] = [[] for _ in result.held]
    for register, coordinate in enumerate(layout.held):
        groups[result.register_at[without(coordinate, axis)]].append(register)
    lane_masks = tuple(1 << i for i, basis in enumerate(layout.lane) if basis[axis])
    steps = [basis[axis] for basis in layout.warp if basis[axis]]
    gathering = None
    if steps:
        shape = with_item(layout.shape, axis, 1 << len(steps))
        renumbered = {step: 1 << i for i, step in enumerate(steps)}
        partial = [with_item(basis, axis, renumbered.get(basis[axis], 0)) for basis in layout.threads]
        gathered = [with_item(basis, axis, 0) for basis in layout.threads]
        gathering = Gathering(
            *(RegisterLayout.from_threads(shape, bases, layout.lanes) for bases in (partial, gathered))
        )
    return Reduction(tuple(map(tuple, groups)), lane_masks, gathering)


@dataclass(frozen=True)
class Pairing:
    """How each element meets the one whose position along the axis differs by one bit."""

    step: int
    thread_bit: int | None
    """The bit of the thread number that holds it, or None if it is a register bit."""
    gathering: Gathering | None
    """For a warp bit: gives each thread both elements of its pairs."""


def plan_pairing(layout: RegisterLayout, axis: int, step: int) -> Pairing:
    bit = unit(len(layout.shape), axis, step)
    if bit not in layout.threads:
        return Pairing(step, None, None)
    index = layout.threads.index(bit)
    if index < len(layout.lane):
        return Pairing(step, index, None)
    threads = [with_item(basis, axis, 0) if basis == bit else basis for basis in layout.threads]
    return Pairing(step, index, Gathering(layout, RegisterLayout.from_threads(layout.shape, threads, layout.lanes)))


def plan_scan(layout: RegisterLayout, axis: int) -> list[tuple[RegisterLayout, Pairing]]:
    """For each bit of the axis, lowest first: the layout of the totals of the runs so far, and how they pair up.

    An element in the upper run of a pair takes in the total of the lower run, and the two totals merge.
    """
    levels = []
    for _ in powers_below(linear_part(layout.shape[axis])):
        levels.append((layout, plan_pairing(layout, axis, 1)))
        layout = halved(layout, axis)
    return levels


def halved(layout: RegisterLayout, axis: int) -> RegisterLayout:
    """The layout of one value for each pair of neighbours along the axis."""
    shape = with_item(layout.shape, axis, layout.shape[axis] // 2)
    threads = [with_item(basis, axis, basis[axis] // 2) for basis in layout.threads]
    return RegisterLayout.from_threads(shape, threads, layout.lanes)
