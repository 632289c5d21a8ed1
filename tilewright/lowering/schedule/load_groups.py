"""The plan of a pipeline: the streamed loads, the groups that are filled together, and the rings that hold them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from tilewright.layouts.shapes import with_item
from tilewright.lowering.schedule.bulk_copies import Column
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region
from tilewright.semantic.ir.types import Tile


@dataclass(eq=False, repr=False)
class StreamedLoad:
    load: ops.Load
    transposes: list[ops.Permute]
    """The transposes of the loaded tile."""
    by_tma: bool
    direct: set[tuple[ops.Dot, int]]
    """The `dot`s that can read the tile straight from shared memory, each with the index of that operand."""
    contiguous: int | None
    """The axis along which the tile is contiguous in the tensor."""
    is_optional: bool
    """It is no operand, but a scale, a bias or the like. It is streamed only if there is room."""
    column: Column | None = None
    multicast: bool = False
    has_edges: bool = False
    """Its view is narrowed, so TMA copies only the windows that no bound cuts."""
    halved: int | None = None
    """If two blocks multiply as a pair, the axis along which each holds half of this tile."""

    @property
    def is_always_by_tma(self) -> bool:
        return self.by_tma and not self.has_edges

    @property
    def tile(self) -> Tile:
        """What is copied for it."""
        view = self.load.view
        if self.halved is not None:
            return Tile(view.dtype, with_item(view.shape, self.halved, view.shape[self.halved] // 2))
        return Tile(view.dtype, (*view.shape, self.column.width)) if self.column else view.tile


@dataclass(eq=False, repr=False)
class Ring:
    """Buffers in stages, with a full and an empty barrier for each. The groups that share it use it in turn."""

    groups: list[LoadGroup]
    stages: int = 0

    @property
    def loop(self) -> ops.Loop | None:
        return self.groups[0].loop

    @property
    def multicast(self) -> bool:
        return any(stream.multicast for group in self.groups for stream in group.streams)

    @property
    def slots(self) -> list[tuple[StreamedLoad, ...]]:
        """For each buffer, the loads that go through it."""
        optional = [(stream,) for group in self.groups for stream in group.streams if stream.is_optional]
        return [*zip(*(group.operands for group in self.groups)), *optional]

    @property
    def stage_bytes(self) -> int:
        return sum(first.tile.bytes for first, *_ in self.slots)


@dataclass(eq=False, repr=False)
class LoadGroup:
    """Streamed loads that are needed together, and so share their full and empty barriers."""

    region: Region
    loop: ops.Loop | None
    """The innermost loop around the loads."""
    first_use: Op
    last_use: Op
    streams: list[StreamedLoad]
    ring: Ring = field(init=False)

    @property
    def operands(self) -> list[StreamedLoad]:
        return [stream for stream in self.streams if not stream.is_optional]

    @property
    def signals(self) -> int:
        """The arrivals that fill a stage: one for its TMA copies, and one for the others."""
        return len({stream.by_tma for stream in self.streams})


def share_rings(groups: list[LoadGroup], ancestors: dict[Op, tuple[Op, ...]]) -> None:
    """Loops that run one after another take the same tiles through the same ring."""
    rings: dict[object, list[Ring]] = defaultdict(list)
    for group in groups:
        form = [(x.tile, x.by_tma, x.contiguous) for x in group.operands]
        alike = rings[(*form, group.signals, group.loop.stages) if group.loop and form else group]

        def is_apart(other: LoadGroup, loop: Op | None = group.loop) -> bool:
            assert loop and other.loop
            return loop is not other.loop and loop not in ancestors[other.loop] and other.loop not in ancestors[loop]

        if not (ring := next((x for x in alike if all(map(is_apart, x.groups))), None)):
            alike.append(ring := Ring([]))
        group.ring = ring
        ring.groups.append(group)
