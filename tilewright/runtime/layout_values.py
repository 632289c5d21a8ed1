"""Layouts as Python values, to look at and to pass as compile-time parameters."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from tilewright.lang import limits
from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, error
from tilewright.lang.interrupts import import_whole
from tilewright.lang.source import Source, Span
from tilewright.layouts import shared_access
from tilewright.layouts.banks import Banks
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import LayoutError, Shape, is_extent, show
from tilewright.layouts.specs import Nvmma, RegisterSpec, SharedSpec, TmemSpec
from tilewright.semantic.checker import evaluate_constant
from tilewright.targets import DEFAULT_TARGET, TARGETS, usual_target

if TYPE_CHECKING:
    from tilewright.layouts.pictures import Picture


@dataclass(frozen=True)
class Layout:
    """A layout as written in source. It has bases only once it is bound to a shape."""

    spec: RegisterSpec | SharedSpec | TmemSpec

    def __str__(self) -> str:
        return str(self.spec)

    def __repr__(self) -> str:
        return f"layout({str(self)!r})"

    def _repr_svg_(self) -> str | None:
        try:
            return self.draw().svg()
        except CompileError:  # Its pattern is too large, and a notebook then shows the `repr`.
            return None

    @property
    def in_registers(self) -> bool:
        return isinstance(self.spec, RegisterSpec)

    def draw(
        self,
        shape: Sequence[int] | None = None,
        *,
        element_bits: int | None = None,
        thread: int | None = None,
        access: Layout | str | None = None,
        target: str | None = None,
    ) -> Picture:
        """Draws which thread and register, or which bank, holds each element. The default shape is one whole pattern.

        `thread` marks what one thread holds. `access` marks what a tile in that layout asks of the banks at once.
        `target` is the chip whose banks those are.
        """
        pictures = import_whole("tilewright.layouts.pictures")  # Most programs never draw.
        reader = layout(access) if isinstance(access, str) else access
        banks = _banks_of(target, reader or self)
        extents = self._extents(pictures.usual_shape((reader or self).spec, banks) if shape is None else shape)
        bits = element_bits or (self.spec.element_bits if isinstance(self.spec, Nvmma) else 32)
        with _as_compile_error(self):
            if bits not in (8, 16, 32, 64):
                raise LayoutError(f"`element_bits` is 8, 16, 32 or 64, not {bits}")
            if reader and not reader.in_registers:
                raise LayoutError("`access` takes a layout of registers")
            if isinstance(self.spec, TmemSpec) and len(extents) < 2:
                raise LayoutError(f"tensor memory holds matrices, and the shape is {show(extents)}")
            bound = self.spec.bind(extents, bits // 8) if isinstance(self.spec, TmemSpec) else self.bind(extents)
            tile = reader.bind(extents) if reader else None
            return pictures.picture(f"{self} on {show(extents)}", bound, bits // 8, banks, thread, tile)

    def bases(self, shape: Sequence[int]) -> dict[str, list[list[int]]]:
        """The coordinate of each `register`, `lane` and `warp` bit, or for shared memory, of each `offset` bit."""
        bound = self.bind(shape)
        if isinstance(bound, RegisterLayout):
            found = {"register": bound.register, "lane": bound.lane, "warp": bound.warp}
        else:
            with _as_compile_error(self):
                found = {"offset": tuple(bound.bases())}
        return {name: [list(basis) for basis in bases] for name, bases in found.items()}

    def bind(self, shape: Sequence[int]) -> RegisterLayout | SharedLayout:
        extents = self._extents(shape)
        with _as_compile_error(self):
            if isinstance(self.spec, TmemSpec):
                raise LayoutError("a layout of tensor memory has no bases and no banks; `draw` shows it")
            return self.spec.bind(extents)

    def _extents(self, shape: Sequence[int]) -> Shape:
        extents = tuple(map(operator.index, shape))
        with _as_compile_error(self):
            if not all(map(is_extent, extents)):
                raise LayoutError(f"the shape is {show(extents)}, and an extent is m * 2**k with m odd and at most 15")
            if prod(extents) > limits.TILE_ELEMENTS:
                raise LayoutError(f"the shape {show(extents)} has more than {limits.TILE_ELEMENTS:,} elements")
        return extents


def layout(text: str) -> Layout:
    """The value of an expression such as `"blocked([1, 4], [4, 8], [4, 1], [1, 0])"`."""
    value = evaluate_constant(text)
    if not isinstance(value, RegisterSpec | SharedSpec | TmemSpec):
        raise error(Code.TYPE, "this is not a layout", _whole(text), help="try `blocked(...)` or `swizzled(...)`")
    return Layout(value)


def bank_conflicts(
    registers: Layout | str, shared: Layout | str, shape: Sequence[int], element_bits: int, *, target: str | None = None
) -> int:
    """The extra shared-memory passes needed to move a tile between the two layouts: 7 is an eight-way conflict."""
    registers, shared = (found if isinstance(found, Layout) else layout(found) for found in (registers, shared))
    tile, buffer = registers.bind(shape), shared.bind(shape)
    with _as_compile_error(shared if isinstance(tile, RegisterLayout) else registers):
        if not isinstance(tile, RegisterLayout) or not isinstance(buffer, SharedLayout):
            raise LayoutError("`bank_conflicts` takes a layout of registers, and then one of shared memory")
        if element_bits not in (8, 16, 32, 64):
            raise LayoutError(f"`element_bits` is 8, 16, 32 or 64, not {element_bits}")
        return shared_access.bank_conflicts(tile, buffer, element_bits // 8, _banks_of(target, registers))


def _banks_of(target: str | None, access: Layout) -> Banks:
    spec = access.spec if isinstance(access.spec, RegisterSpec) else None
    with _as_compile_error(access):
        if target is not None and target not in TARGETS:
            raise LayoutError(f"unknown target `{target}`; the GPU targets are {', '.join(TARGETS)}")
        chip = TARGETS[target] if target else usual_target(spec.lanes) if spec else DEFAULT_TARGET
        if spec:
            spec.check_lanes(chip.lanes)
    return chip.banks


@contextmanager
def _as_compile_error(culprit: Layout) -> Iterator[None]:
    try:
        yield
    except LayoutError as cause:
        raise error(Code.LAYOUT, str(cause), _whole(str(culprit))) from None


def _whole(text: str) -> Span:
    source = Source.of(text, "<layout>")
    return Span(source, 0, len(source.text))
