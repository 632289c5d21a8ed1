"""Ops that rearrange a tile's elements, or move them between threads."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from math import prod
from typing import TYPE_CHECKING

from tilewright.layouts.global_access import coalesced
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import (
    Coordinate,
    Shape,
    coordinate_bits,
    inverse_order,
    linear_part,
    linear_shape,
    unit,
    with_item,
)
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Value, op
from tilewright.semantic.ir.dtypes import BF16, F16, U8, DType
from tilewright.semantic.ir.layout_rules import Known, Option, Propagates, RuleContext, Ruled, Tied
from tilewright.semantic.ir.scaling import FP4_NUMBERS
from tilewright.semantic.ir.types import Tile, Type

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra


@op("broadcast_to", pure=True, rematerializable=True, portable=True)
class Broadcast(Ruled, traits.Rearranges, traits.Differentiable):
    """Repeats a scalar, or a tile of the same rank along its axes of extent 1."""

    x: Value
    shape: Shape

    def result_types(self) -> Sequence[Type]:
        return [Tile(self.x.dtype, self.shape)]

    def verify(self) -> None:
        assert len(self.x.shape) in (0, len(self.shape)) and self.shape
        assert all(old in (1, new) for old, new in zip(self.x.shape, self.shape))

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        results = [known[-1]] if known[-1] else []
        if self.x.is_tile and known[0]:
            free = [bit for bit in coordinate_bits(self.shape) if any(x and n == 1 for x, n in zip(bit, self.x.shape))]
            results.append(_with_threads(self.shape, known[0], free))
        results = results or [context.default_layout(self.shape)]
        if self.x.is_scalar:
            return [Option((layout,)) for layout in results]
        return [Option((layout.clipped(self.x.shape).canonical(), layout)) for layout in results]

    def leads(self, port: int) -> bool:
        return port == 1

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [b.sum_to(d, self.x.shape)]


@op("reshape", pure=True, rematerializable=True, portable=True)
class Reshape(Propagates, traits.Rearranges, traits.Differentiable):
    """Keeps row-major order. A reshape that moves an odd repeat is lowered through shared memory before inference."""

    x: Value
    shape: Shape

    def result_types(self) -> Sequence[Type]:
        return [Tile(self.x.dtype, self.shape)]

    def verify(self) -> None:
        assert self.x.is_tile and prod(self.x.shape) == prod(self.shape)

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        sources = [known[0], known[1].reshaped(self.x.shape) if self.shape and known[1] else None]
        options = []
        for source in [layout for layout in sources if layout] or [context.default_layout(self.x.shape)]:
            result = source.reshaped(self.shape)
            assert result is not None
            options.append(Option((source.canonical(), result.canonical())[: len(known)]))
        return options

    @property
    def moves_only_unit_axes(self) -> bool:
        return [n for n in self.shape if n > 1] == [n for n in self.x.shape if n > 1]

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [b.reshape(d, self.x.shape)]


@op("permute", pure=True, rematerializable=True, portable=True)
class Permute(Propagates, traits.Rearranges, traits.Differentiable):
    """Axis `i` of the result is axis `order[i]`. No data moves between threads."""

    x: Value
    order: tuple[int, ...]

    def result_types(self) -> Sequence[Type]:
        return [Tile(self.x.dtype, tuple(self.x.shape[axis] for axis in self.order))]

    def verify(self) -> None:
        assert self.x.is_tile and sorted(self.order) == list(range(len(self.x.shape)))

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        sources = [known[0], known[1] and known[1].permuted(inverse_order(self.order)).canonical()]
        sources = [layout for layout in sources if layout] or [context.default_layout(self.x.shape)]
        return [Option((source, source.permuted(self.order).canonical())) for source in sources if source]

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [b.permute(d, inverse_order(self.order))]


@op("slice", pure=True, portable=True)
class Slice(Ruled, traits.Rearranges, traits.Differentiable):
    """The box of that shape at `starts`, of the same rank. Each thread picks from its own registers."""

    x: Value
    starts: Coordinate
    shape: Shape

    def result_types(self) -> Sequence[Type]:
        return [Tile(self.x.dtype, self.shape)]

    def verify(self) -> None:
        assert self.x.is_tile and len(self.starts) == len(self.shape) == len(self.x.shape)
        assert all(0 <= start <= whole - n for start, n, whole in zip(self.starts, self.shape, self.x.shape))

    @property
    def common_box(self) -> Shape:
        """The largest box that tiles both the source and the slice."""
        return tuple(linear_part(start | n | whole) for start, n, whole in zip(self.starts, self.shape, self.x.shape))

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        return _aligned_options(self.ports, self.common_box, known, context)

    def leads(self, port: int) -> bool:
        return port == 0

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        for axis, (start, extent) in enumerate(zip(self.starts, self.x.shape)):
            d = b.pad(d, axis, start, extent)
        return [d]


@op("concat", pure=True, portable=True)
class Concat(Ruled, traits.Differentiable):
    """Tiles end to end along an axis. Each thread's parts go into its own registers."""

    parts: tuple[Value, ...]
    axis: int

    def result_types(self) -> Sequence[Type]:
        first = self.parts[0]
        return [Tile(first.dtype, with_item(first.shape, self.axis, sum(x.shape[self.axis] for x in self.parts)))]

    def verify(self) -> None:
        assert len({(x.dtype, with_item(x.shape, self.axis, 0)) for x in self.parts}) == 1

    @property
    def common_box(self) -> Shape:
        """The largest box that tiles every part."""
        return tuple(min(extents) for extents in zip(*(linear_shape(x.shape) for x in self.parts)))

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        return _aligned_options(self.ports, self.common_box, known, context)

    def leads(self, port: int) -> bool:
        return True

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        sizes = [x.shape[self.axis] for x in self.parts]
        return [b.slice(d, self.axis, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


class Nibble(Enum):
    """A format of 4-bit numbers. Its value lists the number that each code stands for."""

    UINT4 = tuple(range(16))
    INT4 = (*range(8), *range(-8, 0))
    FP4 = FP4_NUMBERS


@op("unpack", pure=True, portable=True)
class Unpack(Ruled):
    """Two 4-bit numbers from each byte, the low bits first, so the axis doubles. Both stay in the byte's thread."""

    x: Value
    format: Nibble
    dtype: DType
    axis: int

    def result_types(self) -> Sequence[Type]:
        return [Tile(self.dtype, self._doubled(self.x.shape))]

    def verify(self) -> None:
        assert self.x.dtype is U8 and self.dtype in (F16, BF16) and 0 <= self.axis < len(self.x.shape)

    def _first_offers(self, context: RuleContext) -> list[RegisterLayout]:
        """The result is larger than the bytes, so it gets its layout before their load can offer a wide one."""
        wide = coalesced(self.x.shape, context.warps, context.target.lanes, self.axis, CHUNK_BYTES)
        return [context.default_layout(self.x.shape), wide]

    def _doubled(self, at: Coordinate) -> Coordinate:
        return with_item(at, self.axis, 2 * at[self.axis])

    def _halved(self, at: Coordinate) -> Coordinate:
        return with_item(at, self.axis, at[self.axis] // 2)

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        sources, options = [known[0], known[1] and known[1].mapped(self.x.shape, self._halved).canonical()], []
        for source in [layout for layout in sources if layout] or self._first_offers(context):
            register = [unit(len(self.x.shape), self.axis, 1), *map(self._doubled, source.register)]
            threads = list(map(self._doubled, source.threads))
            result = RegisterLayout.of(self.result.shape, register, threads, source.lanes)
            options.append(Option((source, result.canonical())))
        return options

    def leads(self, port: int) -> bool:
        return True


@op("fix_layout", pure=True, portable=True)
class FixLayout(Tied, traits.Rearranges, traits.Differentiable):
    """The tile itself, which the user says has this layout. `spelled` is the layout as they wrote it."""

    x: Value
    layout: RegisterLayout
    spelled: str

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]

    def verify(self) -> None:
        assert self.layout.shape == self.x.shape != () and self.layout == self.layout.canonical()

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [d]


@op("convert_layout", pure=True, portable=True)
class ConvertLayout(Ruled, traits.Rearranges, traits.Differentiable):
    """The same tile in any other layout. `reason` says why the compiler inserted it; the user's own have none."""

    x: Value
    assert_trivial: bool = False
    reason: str | None = None

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        layouts = [layout for layout in known if layout] or [context.default_layout(self.x.shape)]
        return [Option((layout, layout)) for layout in layouts]

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [d]


def _with_threads(shape: Shape, layout: RegisterLayout, free: Sequence[Coordinate]) -> RegisterLayout:
    """Keeps the layout's thread bases, and hands the free bits to those that are zero."""
    spare = list(reversed(free))
    threads = [b if any(b) or not spare else spare.pop() for b in layout.threads]
    return RegisterLayout.from_threads(shape, threads, layout.lanes)


def _aligned_options(ports: Sequence[Value], common: Shape, known: Known, context: RuleContext) -> list[Option]:
    """All ports have the same thread bases, which stay inside a box that tiles each of them."""
    options = []
    for layout in [layout for layout in known if layout] or [context.default_layout(common)]:
        threads = layout.as_permutation().threads
        kept = [b if all(x < n for x, n in zip(b, common)) else (0,) * len(b) for b in threads]
        spare = [bit for bit in coordinate_bits(common) if bit not in kept]
        kept = [spare.pop() if spare and new != old else new for new, old in zip(kept, threads)]
        options.append(Option(tuple(RegisterLayout.from_threads(port.shape, kept, layout.lanes) for port in ports)))
    return options
