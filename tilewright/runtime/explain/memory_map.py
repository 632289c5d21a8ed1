"""Shared or tensor memory as a bar, with a row for each allocation. Rows overlap where they reuse the same space."""

from __future__ import annotations

from tilewright.layouts.pictures.grids import HUES
from tilewright.layouts.pictures.svg import FAINT, document, paint, words
from tilewright.runtime.explain.report import MemoryUsage

_LEFT, _BAR, _ROW, _RIGHT = 190, 420, 17, 70
_LONGEST_NAME = 29


def memory_svg(memory: MemoryUsage) -> str:
    title = f"{memory.title}: {memory.used:,} of {memory.limit:,} {memory.unit}"
    parts, y = [words(12, 22, title, 'font-size="12" font-weight="bold"')], 32
    for number, region in enumerate(memory.regions):
        x, width = (_BAR * n / max(1, memory.used) for n in (region.offset, region.size))
        parts += [
            words(_LEFT - 8, y + 10, region.name[:_LONGEST_NAME], 'text-anchor="end"'),
            f'<path d="M{_LEFT} {y}h{_BAR}v13H{_LEFT}z" fill="#f1f3f6"/>',
            f'<path d="M{_LEFT + x:.1f} {y}h{width:.1f}v13h-{width:.1f}z" fill="{paint(number % HUES, 1)}" '
            f'stroke="{FAINT}" stroke-width=".7"/>',
            words(_LEFT + _BAR + _RIGHT - 12, y + 10, f"{region.size:,}", f'text-anchor="end" fill="{FAINT}"'),
        ]
        y += _ROW
    return document(_LEFT + _BAR + _RIGHT, y + 8, title, parts)
