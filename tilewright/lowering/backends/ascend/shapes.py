"""Ranges, and rearrangements of a tile."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate
from math import prod

from tilewright.layouts.shapes import Shape, with_item
from tilewright.lowering.backends.ascend.vector_unit import element, first_element
from tilewright.lowering.backends.ascend.writer import Term, Writer, listed, type_of
from tilewright.semantic.ir.dtypes import I32


def arange(out: Writer, extent: int) -> Term:
    """There is no named op for it. This is the one `linalg.generic` that the vendor's compiler takes."""
    head = 'linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}'
    body = "%i = linalg.index 0 : index  %n = arith.index_cast %i : index to i32  linalg.yield %n : i32"
    return out.into(head, I32, (extent,), f"{{ ^bb0(%old: i32): {body} }} -> {type_of(I32, (extent,))}")


def reshaped(x: Term, shape: Shape) -> Term:
    """Collapses the axes to the finest shape that both sides split, and expands that."""
    if x.shape == shape or not x.shape:
        return x.spread(shape)
    if not shape:
        return first_element(x)
    ends = sorted(set(accumulate(x.shape, operator.mul)) & set(accumulate(shape, operator.mul)) - {1}) or [1]
    common = tuple(end // start for start, end in zip([1, *ends], ends))
    if x.shape != common:
        text = f"tensor.collapse_shape {x} {_groups(x.shape, ends)} : {x.type} into {type_of(x.dtype, common)}"
        x = x.out.term(text, x.dtype, common)
    if shape != common:
        text = f"tensor.expand_shape {x} {_groups(shape, ends)} output_shape {list(shape)}"
        x = x.out.term(f"{text} : {x.type} into {type_of(x.dtype, shape)}", x.dtype, shape)
    return x


def _groups(shape: Shape, ends: Sequence[int]) -> list[list[int]]:
    reached = list(accumulate(shape, operator.mul))
    return [[d for d, size in enumerate(reached) if start < size <= end] for start, end in zip([0, *ends], ends)]


def broadcast(x: Term, shape: Shape) -> Term:
    if prod(x.shape) == 1:
        return (element(x, [0] * len(x.shape)) if x.shape else x).spread(shape)
    if not (new := [d for d, (old, extent) in enumerate(zip(x.shape, shape)) if old != extent]):
        return x
    x = reshaped(x, tuple(extent for d, extent in enumerate(shape) if d not in new))
    return x.out.into(f"linalg.broadcast ins({x.typed})", x.dtype, shape, f"dimensions = {new}")


def permuted(x: Term, order: Sequence[int]) -> Term:
    """Axes of extent 1 are not transposed."""
    shape, long = tuple(x.shape[d] for d in order), [d for d in order if x.shape[d] > 1]
    if long != sorted(long):
        x, moved = reshaped(x, tuple(n for n in x.shape if n > 1)), tuple(n for n in shape if n > 1)
        permutation = [sorted(long).index(d) for d in long]
        x = x.out.into(f"linalg.transpose ins({x.typed})", x.dtype, moved, f"permutation = {permutation}")
    return reshaped(x, shape)


def box(starts: Sequence[Term | int], sizes: Sequence[Term | int]) -> tuple[str, list[object]]:
    """The offsets, sizes and strides of a slice or a subview, and the extents of its type."""
    offsets, counts = ([static_or_index(x) for x in xs] for xs in (starts, sizes))
    return f"[{listed(offsets)}] [{listed(counts)}] {[1] * len(sizes)}", [static_or_unknown(x) for x in sizes]


def static_or_index(x: Term | int) -> object:
    return x if isinstance(x, int) else x.out.index(x) if x.known is None else x.known


def static_or_unknown(x: Term | int) -> object:
    return x if isinstance(x, int) else "?" if x.known is None else x.known


def sliced(x: Term, starts: Sequence[Term | int], shape: Shape) -> Term:
    text = f"tensor.extract_slice {x}{box(starts, shape)[0]} : {x.type} to {type_of(x.dtype, shape)}"
    return x if shape == x.shape else x.out.term(text, x.dtype, shape)


def sliced_along(x: Term, axis: int, start: Term | int, size: int) -> Term:
    return sliced(x, [start if d == axis else 0 for d in range(len(x.shape))], with_item(x.shape, axis, size))


def joined(parts: Sequence[Term], axis: int, shape: Shape) -> Term:
    out, dtype = parts[0].out, parts[0].dtype
    types = f"({listed(x.type for x in parts)}) -> {type_of(dtype, shape)}"
    return out.term(f"tensor.concat dim({axis}) {listed(parts)} : {types}", dtype, shape)
