"""Proves that the writes to a tensor never meet, whatever their blocks and iterations, and that they leave no gap.

Each index is a polynomial in variables and in the positions within the tile. Writes are apart if those can be read
off the indices, as digits are read off a number.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from itertools import combinations, permutations
from math import prod

from tilewright.lang.records import identity_record, record
from tilewright.semantic.gradients.polynomials import Atom, Axis, Poly, call, polynomial, tile_polynomial
from tilewright.semantic.gradients.stages import Nest, Path, Write, value_of
from tilewright.semantic.gradients.supports import support
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.views import View

_MOST_DIGITS = 4
_Span = tuple[Poly | None, Poly | None]
"""From the first index to past the last, where they are known."""


@record
class Footprint:
    is_whole: bool
    """Every element is written, if masks are ignored."""
    ends: dict[Write, dict[int, Poly]]
    """By dimension, where a write must be cut off to stay apart. It has only zeros beyond."""


def indices_of(view: View) -> list[Poly | None]:
    """The index in each dimension, or None where it is not a polynomial."""
    found = [tile_polynomial(x.origin) for x in view.indices]
    windows = [Axis(x, view.shape[x]) if x is not None and view.shape[x] > 1 else 0 for x in view.axes]
    return [origin and origin + Poly.of(window) for origin, window in zip(found, windows)]


def footprint(
    nest: Nest, writes: Sequence[Write], extents: Sequence[Poly], fixed: Set[Value] = frozenset(), trims: bool = False
) -> Footprint | None:
    """None if two elements may have one place, while the `fixed` variables keep their values."""
    sites = [_Site(x, nest.paths[x], indices_of(x.view)) for x in writes]
    alike: dict[object, list[_Site]] = {}
    for site in sites:
        moving = tuple(x and x - _offset(x) for x in site.indices)
        alike.setdefault((moving, site.write.view.shape, *nest.variables(site.path)), []).append(site)
    for groups in (list(alike.values()), [[site] for site in sites]):
        regions = [region for group in groups if (region := _region(nest, group, fixed))]
        for trimmed in (False, True)[: 1 + trims] if len(regions) == len(groups) else ():
            ends = {x.write: _ends(nest, x) if trimmed else {} for x in sites}
            spans = [_within_views(nest, *pair, ends) for pair in zip(regions, groups)]
            if all(_are_apart(nest, *pair) for pair in combinations(spans, 2)):
                is_dense = all(x.is_dense for x in regions) and all(map(_is_unbounded, sites))
                is_dense &= not any(ends[x.write] for group in groups if group[1:] for x in group)
                written = [_cut_at(x, ends[group[0].write]) for x, group in zip(spans, groups)]
                return Footprint(is_dense and _cover(nest, written, extents), ends)
    return None


@identity_record
class _Site:
    write: Write
    path: Path
    indices: list[Poly | None]


@record
class _Region:
    spans: list[_Span]
    is_dense: bool


def _offset(index: Poly) -> int:
    return index.terms.get(frozenset(), 0)


def _is_unbounded(site: _Site) -> bool:
    return not site.write.view.is_narrowed and all(isinstance(x, ops.Loop) for x in site.path)


def _region(nest: Nest, group: list[_Site], fixed: Set[Value]) -> _Region | None:
    """For sites whose indices differ by constants. Their offsets act as one more digit."""
    first, counts = group[0], dict[Atom, Poly]()
    counts |= {x: nest.counts[x] for x in nest.variables(first.path) if x not in fixed and nest.counts[x] != 1}
    counts |= {Axis(*x): Poly.of(x[1]) for x in enumerate(first.write.view.shape) if x[1] > 1}
    used = [x for index in first.indices if index for x in index.leaves if isinstance(x, Axis)]
    if group[1:] and len(used) > len({*used}):  # On a diagonal, an offset along one dimension can undo another.
        return None
    widths = [_width(x) for x in first.indices]
    offsets = [[_offset(x) if x else 0 for x in site.indices] for site in group]
    for (one, a), (other, b) in combinations(zip(group, offsets), 2):
        if not _are_exclusive(one.path, other.path) and all(abs(x - y) < n for x, y, n in zip(a, b, widths)):
            return None
    lows, highs = ([pick(along) for along in zip(*offsets)] for pick in (min, max))
    hull = [high - low + width for low, high, width in zip(lows, highs, widths)]
    may_be_negative = sum(not nest.bounds.at_least(x, 0) for x in counts.values())
    is_dense = prod(hull) == len(group) * prod(widths) and may_be_negative < 2
    unknown, spans = set(counts), dict[int, _Span]()
    for _ in first.indices:
        for at, index in enumerate(first.indices):
            if index and at not in spans and (digits := _digits(nest, index, hull[at], counts, unknown)):
                read, base, size = digits
                base += lows[at] - _offset(index)
                is_dense &= size is not None and nest.bounds.is_fixed(base) and len(read) == len(_among(index, counts))
                least, most = nest.bounds.lower(index), nest.bounds.upper(index)
                rough = least and least + lows[at] - _offset(index), most and most + highs[at] - _offset(index) + 1
                spans[at] = (base, base + size) if size and nest.bounds.is_fixed(base) else rough
                unknown -= read
    if unknown or any(len({*along}) > 1 for at, along in enumerate(zip(*offsets)) if at not in spans):
        return None
    return _Region([spans.get(at, (None, None)) for at in range(len(hull))], is_dense and len(spans) == len(hull))


def _among(index: Poly, counts: dict[Atom, Poly]) -> list[Atom]:
    return [x for x in index.leaves if x in counts]


def _window(index: Poly) -> Axis | None:
    return next((x for x in index.atoms if isinstance(x, Axis) and index.split(x)[0] == 1), None)


def _width(index: Poly | None) -> int:
    window = index and _window(index)
    return window.extent if window else 1


def _digits(
    nest: Nest, index: Poly, hull: int, counts: dict[Atom, Poly], unknown: set[Atom]
) -> tuple[set[Atom], Poly, Poly | None] | None:
    """The unknowns that this index determines, the rest of it, and the size of its range if that has no gaps."""
    window = _window(index)
    rest, steps = index - Poly.of(window or 0), dict[Atom, Poly]()
    for atom in [x for x in rest.atoms if x in unknown]:
        steps[atom], rest = rest.split(atom)

    def is_known(poly: Poly) -> bool:
        return unknown.isdisjoint(nest.depends(poly)) and unknown.isdisjoint(poly.leaves)

    if len(steps) > _MOST_DIGITS or not all(map(is_known, [rest, *steps.values()])):
        return None
    for order in permutations(steps):
        size, is_dense = Poly.of(hull), window is None or window in unknown
        for atom in order:
            step = steps[atom] * (-1 if all(n < 0 for n in steps[atom].terms.values()) else 1)
            if not (is_known(size) and nest.bounds.at_least(step, size)):
                break
            is_dense &= steps[atom] == size and nest.bounds.is_fixed(counts[atom])
            size += step * (counts[atom] - 1)
        else:
            return {*steps, *([window] if window else [])}, rest, size if is_dense else None
    return None


def _are_exclusive(a: Path, b: Path) -> bool:
    return any(isinstance(x, tuple) and (x[0], not x[1]) in b for x in a)


def _ends(nest: Nest, site: _Site) -> dict[int, Poly]:
    view, limits = site.write.view, support(value_of(site.write))
    found = {at: polynomial(x.origin) + limits[x.axis] for at, x in enumerate(view.indices) if x.axis in limits}
    return {at: end for at, end in found.items() if nest.bounds.is_fixed(end)}


def _within_views(nest: Nest, region: _Region, group: list[_Site], ends: dict[Write, dict[int, Poly]]) -> list[_Span]:
    spans, (site, *others) = list(region.spans), group
    for at, index in enumerate(() if others else site.write.view.indices):
        low, high = (x and polynomial(x) for x in (index.low, index.high))
        first, last = spans[at]
        end = ends[site.write].get(at)
        high = end if end and last and nest.bounds.at_least(last, end) else high and nest.bounds.upper(high)
        spans[at] = (low and nest.bounds.lower(low)) or first, high or last
    return spans


def _cut_at(spans: list[_Span], ends: dict[int, Poly]) -> list[_Span]:
    return [(x, y and call(Formula.MINIMUM, y, ends.get(at, y))) for at, (x, y) in enumerate(spans)]


def _are_apart(nest: Nest, a: list[_Span], b: list[_Span]) -> bool:
    pairs = ((x[1], y[0]) for one, other in ((a, b), (b, a)) for x, y in zip(one, other))
    return any(end and start and nest.bounds.at_least(start, end) for end, start in pairs)


def _cover(nest: Nest, regions: list[list[_Span]], extents: Sequence[Poly]) -> bool:
    """Whether they lie end to end along one dimension, and each has the whole of the others."""

    def reaches(spans: list[_Span], extent: Poly) -> bool:
        end, left = Poly(), [(low, high) for low, high in spans if low and high]
        while following := next((x for x in left if nest.bounds.at_least(end, x[0])), None):
            left.remove(following)
            end = following[1]
        return nest.bounds.at_least(end, extent)

    partial = {at for x in regions for at, extent in enumerate(extents) if not reaches([x[at]], extent)}
    return len(partial) <= 1 and all(reaches([x[at] for x in regions], extents[at]) for at in partial)
