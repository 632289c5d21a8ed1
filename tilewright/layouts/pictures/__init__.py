"""Layouts as pictures: a cell for each element, as text or SVG. Nothing that compiles a kernel imports this."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from tilewright.lang.files import write_file
from tilewright.layouts.banks import Banks
from tilewright.layouts.memory import SWIZZLE_ROWS, WIDEST_SWIZZLE_BYTES, SharedLayout
from tilewright.layouts.pictures import grids
from tilewright.layouts.pictures.grids import Grid
from tilewright.layouts.pictures.svg import as_svg
from tilewright.layouts.pictures.text import as_text
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import LayoutError, Shape, next_power_of_two
from tilewright.layouts.specs import Nvmma, Padded, RegisterSpec, SharedLinear, Spec, Swizzled, TmemSpec
from tilewright.layouts.tensor_memory import TmemLayout

Bound = RegisterLayout | SharedLayout | TmemLayout


@dataclass(frozen=True, repr=False)
class Picture:
    """A drawing of a layout. A notebook shows it as SVG, and `print` as text."""

    title: str
    grid: Grid

    def text(self, colour: bool = False, width: int | None = None) -> str:
        """The picture as text. With `width`, columns that would not fit in that many characters are left out."""
        return as_text(self.title, self.grid, colour, width)

    def svg(self, columns: int = 32, rows: int = 64) -> str:
        """In SVG, a tile past `columns` or `rows` is drawn whole without labels, then its corner with them."""
        return as_svg(self.title, self.grid, columns, rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(Path(path), f"{self.svg()}\n".encode())

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<picture of {self.title}>"

    def _repr_svg_(self) -> str:
        return self.svg()


def picture(
    title: str,
    layout: Bound,
    element_bytes: int,
    banks: Banks,
    thread: int | None = None,
    access: RegisterLayout | None = None,
) -> Picture:
    """`thread` marks what one thread holds, and `access` what a tile in that layout reads from a buffer at once."""
    if thread is not None and not isinstance(layout, RegisterLayout):
        raise LayoutError("`thread` goes with a layout of registers")
    if access is not None and not isinstance(layout, SharedLayout):
        raise LayoutError("`access` goes with a layout of shared memory")
    if isinstance(layout, RegisterLayout):
        return Picture(title, grids.of_registers(layout, thread))
    if isinstance(layout, SharedLayout):
        return Picture(title, grids.of_shared(layout, element_bytes, banks, access))
    return Picture(title, grids.of_tensor_memory(layout))


def usual_shape(spec: Spec, banks: Banks) -> Shape:
    """The default shape to draw: large enough to show the whole pattern once."""
    match spec:
        case RegisterSpec():
            return spec.pattern
        case TmemSpec():
            return spec.block
        case Nvmma():
            shape = SWIZZLE_ROWS, (spec.swizzle_bytes or WIDEST_SWIZZLE_BYTES) * 8 // spec.element_bits
            return shape[::-1] if spec.transposed else shape
        case Swizzled():
            return _ordered(spec.order, max(banks.count, spec.vec * spec.max_phase), spec.per_phase * spec.max_phase)
        case Padded():
            return _ordered(spec.order, min((interval for interval, _ in spec.padding), default=banks.count), 1)
    assert isinstance(spec, SharedLinear), spec
    return tuple(next_power_of_two(max(axis) + 1) for axis in zip(*spec.offset)) or (banks.count,) * (
        len(spec.order) or 1
    )


def _ordered(order: Shape, inner: int, outer: int) -> Shape:
    extents = dict(zip(order, (inner, max(SWIZZLE_ROWS, outer))))
    return tuple(extents.get(axis, 1) for axis in range(len(order)))
