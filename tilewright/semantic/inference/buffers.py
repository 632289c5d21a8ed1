"""Chooses each buffer's layout in shared memory: the cheapest candidate that all its users accept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, permutations
from math import prod

import numpy as np

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.errors import CompileError, error
from tilewright.lang.records import record
from tilewright.layouts.conversion import swizzles
from tilewright.layouts.gf2 import Subspace
from tilewright.layouts.memory import CHUNK_BYTES, SharedLayout, hardware_layout
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import (
    LayoutError,
    Shape,
    coordinate_bits,
    is_power_of_two,
    linear_part,
    powers_below,
    unflatten,
)
from tilewright.semantic.analysis.analyses import Analyses, OpContext
from tilewright.semantic.inference import reasons
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.layout_rules import UsesShared
from tilewright.semantic.ir.ops.asynchronous import BulkTransfer
from tilewright.semantic.ir.ops.memory import Transfer, root_buffer
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import Type
from tilewright.semantic.ir.views import View

_WIDTHS = (128, 64, 32, CHUNK_BYTES)
_DERIVED = 6
"""How many derived swizzles are tried. Without `ldmatrix` there are few, and the hardware's suit less, so all are."""


@record
class _Use:
    op: UsesShared
    view: View
    context: OpContext


def record_written_layouts(program: Program) -> None:
    """Records the buffer layouts that the user wrote. They are known first, and so influence the tiles' layouts."""
    for op in program.body.walk():
        if isinstance(op, (ops.Shared, ops.Alias)):
            op.result.shared_layout = op.layout


def lay_out_buffers(analyses: Analyses) -> None:
    uses: dict[Value, list[_Use]] = defaultdict(list)
    aliases: dict[Value, list[ops.Alias]] = defaultdict(list)
    buffers, errors = [], []
    for op, context in analyses.op_contexts():
        if isinstance(op, ops.Shared):
            buffers.append(op)
        elif isinstance(op, ops.Alias):
            aliases[root_buffer(op.result)].append(op)
        elif isinstance(op, UsesShared):
            for effect in effects_of(op):
                if not effect.view.is_global and not effect.view.is_gather:
                    uses[root_buffer(effect.view.memory)].append(_Use(op, effect.view, context))
    for buffer in buffers:
        try:
            _lay_out(buffer, aliases[buffer.result], uses[buffer.result])
        except CompileError as failure:
            errors += failure.diagnostics
    if errors:
        raise CompileError(errors)


def _lay_out(buffer: ops.Shared, aliases: Sequence[ops.Alias], uses: Sequence[_Use]) -> None:
    best: tuple[int, dict[Value, SharedLayout]] | None = None
    closest: tuple[int, Diagnostic] | None = None
    candidates = [buffer.layout] if buffer.layout else list(dict.fromkeys(_candidates(buffer, aliases, uses)))
    for layout in candidates:
        costs: list[int] = []
        try:
            layouts = _with_aliases(buffer, layout, aliases)
            for use in uses:
                if best and sum(costs) >= best[0]:
                    break
                costs.append(_cost(use, layouts[use.view.memory], buffer))
        except CompileError as failure:
            if closest is None or len(costs) > closest[0]:
                closest = len(costs), failure.diagnostics[0]
            continue
        if best is None or sum(costs) < best[0]:
            best = sum(costs), layouts
    if best is None:
        assert closest is not None
        raise CompileError([closest[1]])
    why = reasons.of_buffer(buffer, (use.op for use in uses), len(candidates))
    for value, layout in best[1].items():
        value.shared_layout, value.why = layout, why


def _cost(use: _Use, layout: SharedLayout, buffer: ops.Shared) -> int:
    try:
        window = use.context.analyses.window(use.view, layout)
        return use.op.window_cost(use.view, window, use.context) * use.context.weight
    except LayoutError as failure:
        name = f"`{buffer.result.name}`" if buffer.result.name else "the buffer"
        code = Code.TMA if isinstance(use.op, BulkTransfer) else Code.INSTRUCTION
        if buffer.layout:
            message = f"`{use.op.name}` cannot use {name} in its layout"
            advice = "leave `layout=` out to have it inferred"
        else:
            message, advice = f"no layout of {name} suits this `{use.op.name}` and the buffer's other uses", None
        related = [Label(buffer.span, "declared here")]
        raise error(code, f"{message}: {failure}", use.op.span, related=related, help=advice) from None


def _candidates(buffer: ops.Shared, aliases: Sequence[ops.Alias], uses: Sequence[_Use]) -> Iterator[SharedLayout]:
    kind, own = buffer.type, [use for use in uses if use.view.memory is buffer.result]
    yield SharedLayout.row_major(kind.shape)
    used = sorted({d for use in own for d, axis in enumerate(use.view.axes) if axis is not None}, reverse=True)
    yield from _hardware_layouts(kind, used[:3] if len(used) > 1 else range(len(kind.shape))[::-1][:2])
    yield from (layout for use in own for layout in use.op.proposed_layouts(kind.shape))
    for alias in aliases:
        if alias.source.memory is buffer.result and alias.type.bytes == alias.source.tile.bytes:
            leading = kind.shape[: len(kind.shape) - len(alias.source.shape)]
            for layout in _hardware_layouts(alias.type, range(len(alias.type.shape))[::-1][:2]):
                if slab := _as_type(layout, alias.type, alias.source.tile):
                    yield slab.stacked(leading)
    layouts = list(filter(None, map(_over_slab, sorted(own, key=lambda use: -use.context.loops))))
    if distinct := [layout for layout in dict.fromkeys(layouts) if layout.shape == layouts[0].shape]:
        leading = kind.shape[: len(kind.shape) - len(distinct[0].shape)]
        banks = own[0].context.target.banks
        derived = swizzles(distinct[0], distinct[:2][-1], kind.dtype.bytes, banks)
        for slab in islice(derived, _DERIVED if banks.has_ldmatrix else None):
            yield slab.stacked(leading)


def _hardware_layouts(kind: Type, axes: Sequence[int]) -> Iterator[SharedLayout]:
    for inner, outer in permutations(axes, 2):
        for width in _WIDTHS:
            if kind.shape[inner] * kind.dtype.bytes % width == 0:
                yield hardware_layout(kind.shape, inner, outer, width, kind.dtype.bytes)
        others = [axis for axis in reversed(range(len(kind.shape))) if axis not in (inner, outer)]
        yield SharedLayout.of(kind.shape, (), [inner, outer, *others])


def _over_slab(use: _Use) -> RegisterLayout | None:
    """The layout of a tile, transposed or not, along the buffer's own axes. Registers extend it over a whole slab."""
    if not isinstance(use.op, Transfer) or use.op.layout is None:
        return None
    rank = len(use.view.shape)
    order = [axis for axis in use.view.axes[-rank:] if axis is not None]
    if len(order) < rank:
        return None
    layout = use.op.layout.permuted(order).canonical()
    slab = use.view.memory.shape[-rank:]
    fits = all(linear_part(own) <= linear_part(whole) for own, whole in zip(layout.shape, slab))
    return RegisterLayout.from_threads(slab, layout.threads, layout.lanes) if fits else None


def _with_aliases(buffer: ops.Shared, layout: SharedLayout, aliases: Sequence[ops.Alias]) -> dict[Value, SharedLayout]:
    layouts = {buffer.result: layout}
    for alias in aliases:
        source = alias.source
        slab = layouts[source.memory].trailing(len(source.shape))
        found = slab and (alias.layout or _as_type(slab, source.tile, alias.type))
        if not slab or not found or found.size * alias.type.dtype.bytes > slab.size * source.dtype.bytes:
            message = f"in its layout, this part of the buffer cannot be seen as {alias.type}"
            related = [Label(buffer.span, "declared here")]
            raise error(Code.LAYOUT, message, alias.span, related=related, help="leave the buffer's `layout=` out")
        layouts[alias.result] = found
    return layouts


def _as_type(layout: SharedLayout, old: Type, new: Type) -> SharedLayout | None:
    """A layout for `new` that puts each byte, counted in row-major order, where `layout` puts it for `old`."""
    if layout == SharedLayout.row_major(old.shape):
        return SharedLayout.row_major(new.shape)
    if old.dtype.bytes == new.dtype.bytes and old.bytes == new.bytes and (reshaped := layout.reshaped(new.shape)):
        return reshaped
    addresses = (layout.offsets().reshape(-1, 1) * old.dtype.bytes + np.arange(old.dtype.bytes)).ravel()[: new.bytes]
    wanted = addresses.reshape(*new.shape, new.dtype.bytes)
    guesses = [*_linear_fit(wanted[..., 0] // new.dtype.bytes, new.shape)]
    for guess in (*guesses, *_hardware_layouts(new, range(len(new.shape))[::-1][:2])):
        if np.array_equal(guess.offsets()[..., None] * new.dtype.bytes + np.arange(new.dtype.bytes), wanted):
            return guess
    return None


def _linear_fit(offsets: np.ndarray, shape: Shape) -> Iterator[SharedLayout]:
    if all(map(is_power_of_two, shape)):
        space = Subspace(int(offsets[bit]) for bit in coordinate_bits(shape))
        with suppress(LayoutError):
            yield SharedLayout.of(shape, [unflatten(space.solve(n) or 0, shape) for n in powers_below(prod(shape))], ())
