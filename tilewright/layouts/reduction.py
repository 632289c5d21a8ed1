"""Plans for combining elements along one axis of a tile: reductions, scans and swaps.

The tile's layout must be a permutation of bits (`RegisterLayout.is_permutation`).
"""

from __future__ import annotations

from tilewright.lang.records import record
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import linear_part, powers_below, unit, with_item, without


@record
class Gathering:
    """An all-gather between warps: a layout conversion that brings other warps' values into each thread's registers."""

    source: RegisterLayout
    destination: RegisterLayout


@record
class Reduction:
    """A reduction in three steps: within each thread, across lanes by butterfly shuffles, and across warps."""

    groups: tuple[tuple[int, ...], ...]
    """For each register of the result, the source registers that are combined into it."""
    lane_masks: tuple[int, ...]
    gathering: Gathering | None
    """Gathers the warps' partial results along the axis. Reducing its destination then finishes within each thread."""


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


@record
class Butterfly:
    """An exchange between each element and its partner, whose position along the axis differs by the bit `step`."""

    step: int
    thread_bit: int | None
    """The bit of the thread number in which partners differ, or None if one thread holds both."""
    gathering: Gathering | None
    """If partners are in different warps, this gives each thread both elements of its pairs."""


def plan_butterfly(layout: RegisterLayout, axis: int, step: int) -> Butterfly:
    bit = unit(len(layout.shape), axis, step)
    if bit not in layout.threads:
        return Butterfly(step, None, None)
    index = layout.threads.index(bit)
    if index < len(layout.lane):
        return Butterfly(step, index, None)
    threads = [with_item(basis, axis, 0) if basis == bit else basis for basis in layout.threads]
    return Butterfly(step, index, Gathering(layout, RegisterLayout.from_threads(layout.shape, threads, layout.lanes)))


def plan_scan(layout: RegisterLayout, axis: int) -> list[tuple[RegisterLayout, Butterfly]]:
    """One level for each bit of the axis, lowest first: the layout of the totals so far, and their exchange.

    At each level, neighbouring segments pair up. The upper one adds the total of the lower, and the two become one.
    """
    levels = []
    for _ in powers_below(linear_part(layout.shape[axis])):
        levels.append((layout, plan_butterfly(layout, axis, 1)))
        layout = halved(layout, axis)
    return levels


def halved(layout: RegisterLayout, axis: int) -> RegisterLayout:
    """The layout of one value for each pair of neighbours along the axis."""
    shape = with_item(layout.shape, axis, layout.shape[axis] // 2)
    threads = [with_item(basis, axis, basis[axis] // 2) for basis in layout.threads]
    return RegisterLayout.from_threads(shape, threads, layout.lanes)
