"""A grid as SVG, small enough to keep in a notebook: one path for each colour, and one line of text for each row."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from html import escape

import numpy as np

from tilewright.layouts.pictures.grids import Grid, colour

FONT = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
INK, FAINT = "#1c2330", "#667085"
_UNMARKED = "#f1f3f6"
_CHARACTER, _ROW = 6, 16
"""The pitch of the labels, in pixels. Monospaced glyphs are 0.6 of their size wide."""
_PAD, _LEAST_WIDTH = 12, 480
_CORNER = 16
_MOST_OVERVIEW = 256
"""The most cells along a side of the overview. A larger tile is cropped."""


def document(width: int, height: int, title: str, parts: list[str]) -> str:
    """Wraps the parts in an `<svg>` with a white background, so that it looks the same on a dark page."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" aria-label="{escape(title)}" font-family="{FONT}" font-size="10" fill="{INK}">'
        f'<rect width="{width}" height="{height}" fill="#fff"/>{"".join(parts)}</svg>'
    )


def words(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{style and " " + style}>{escape(text, quote=False)}</text>'


def paint(hue: int, shade: int) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour(hue, shade))


def as_svg(title: str, grid: Grid, most_columns: int, most_rows: int) -> str:
    height, breadth = grid.hues.shape
    is_whole = height <= most_rows and breadth <= most_columns
    corner = min(height, _CORNER), min(breadth, _CORNER * (2 if len(grid.numbers) == 1 else 1))  # Short labels.
    rows, columns = (height, breadth) if is_whole else corner
    cells, cells_width, cells_height = _labelled(grid, rows, columns)
    width = max(_LEAST_WIDTH, cells_width)
    parts, y = [], _PAD
    for line in textwrap.wrap(title, int(width / 7.3)):
        parts.append(words(_PAD, y := y + 15, line, 'font-size="12" font-weight="bold"'))
    for line in (part for sentence in grid.legend for part in textwrap.wrap(sentence, int(width / 6.7))):
        parts.append(words(_PAD, y := y + 15, line, f'font-size="11" fill="{FAINT}"'))
    x, y = _PAD, y + 18
    for hue in np.unique(grid.hues):
        if x + (room := 24 + _CHARACTER * len(grid.key[hue])) > width + 2 * _PAD:
            x, y = _PAD, y + 15
        parts += [f'<path d="M{x} {y - 9}h10v10h-10z" fill="{paint(hue, 1)}"/>', words(x + 14, y, grid.key[hue])]
        x += room
    y += 10
    if not is_whole:
        overview, overview_height = _overview(grid, width, rows, columns)
        parts.append(f'<g transform="translate({_PAD} {y})">{overview}</g>')
        y += overview_height + 18
        cut = f" (above: the first {_MOST_OVERVIEW} a side)" if max(height, breadth) > _MOST_OVERVIEW else ""
        parts.append(words(_PAD, y, f"The outlined corner, enlarged{cut}:", f'font-size="11" fill="{FAINT}"'))
        y += 6
    parts.append(f'<g transform="translate({_PAD} {y})">{cells}</g>')
    return document(width + 2 * _PAD, y + cells_height + _PAD, title, parts)


def _labelled(grid: Grid, rows: int, columns: int) -> tuple[str, int, int]:
    """The labelled cells as SVG, and their width and height."""
    labels = [[grid.label(row, column) for column in range(columns)] for row in range(rows)]
    names = [grid.row_name(row) for row in range(rows)]
    size = max(2, *(len(label) for line in labels for label in line))
    cell, left = (size + 1) * _CHARACTER, (max(map(len, names)) + 1) * _CHARACTER
    shown = np.s_[:rows, :columns]
    fills = 2 * grid.hues[shown] + grid.shades[shown]
    if grid.marked is not None:
        fills = np.where(grid.marked[shown], fills | 1, -1)
    parts = [_filled(fills, cell, _ROW)]
    parts.append(f'<path d="{"".join(_borders(grid.owners[shown], cell))}" stroke="#fff" fill="none"/>')
    if grid.marked is not None:
        outline = "".join(_borders(np.pad(grid.marked[shown], 1), cell, -1))
        parts.append(f'<path d="{outline}" stroke="{INK}" stroke-linecap="square" fill="none"/>')

    def line(y: int, items: list[str], style: str = "") -> str:
        """`textLength` keeps the columns in place whichever monospaced font there is."""
        text = " ".join(item.rjust(size) for item in items)
        return words(_CHARACTER // 2, y, text, f'textLength="{len(text) * _CHARACTER}" xml:space="preserve"{style}')

    parts.append(line(-4, [str(column) for column in range(columns)], f' fill="{FAINT}"'))
    parts += [line(_ROW * row + 12, labels[row]) for row in range(rows)]
    sides = "".join(words(-4, _ROW * row + 12, name) for row, name in enumerate(names))
    parts.append(f'<g text-anchor="end" fill="{FAINT}">{sides}</g>')
    group = f'<g transform="translate({left} {_ROW})">{"".join(parts)}</g>'
    return group, left + cell * columns, _ROW * (rows + 1)


def _overview(grid: Grid, width: int, rows: int, columns: int) -> tuple[str, int]:
    hues = grid.hues[:_MOST_OVERVIEW, :_MOST_OVERVIEW]
    height, breadth = hues.shape
    across = max(1, min(12, width // breadth))
    down = max(1, min(across, 256 // height))
    across = min(across, 2 * down)
    fills = 2 * hues + 1
    if grid.marked is not None:
        fills = np.where(grid.marked[:height, :breadth], fills, -1)
    corner = f'<path d="M0 0h{columns * across}v{rows * down}H0z" stroke="{INK}" fill="none"/>'
    return _filled(fills, across, down) + corner, height * down


def _filled(fills: np.ndarray, across: int, down: int) -> str:
    """Draws the cells' colours, merging equal neighbours. A fill is twice a hue plus a shade, or -1 for unmarked."""
    paths: dict[int, list[str]] = defaultdict(list)
    for top, bottom in _runs(np.concatenate([[0], np.cumsum((fills[1:] != fills[:-1]).any(axis=1))])):
        for start, end in _runs(fills[top]):
            paths[int(fills[top, start])].append(f"M{start} {top}H{end}V{bottom}H{start}z")
    drawn = (
        f'<path d="{"".join(boxes)}" fill="{_UNMARKED if fill < 0 else paint(*divmod(fill, 2))}"/>'
        for fill, boxes in paths.items()
    )
    return f'<g transform="scale({across} {down})" shape-rendering="crispEdges">{"".join(drawn)}</g>'


def _borders(owners: np.ndarray, cell: int, shift: int = 0) -> Iterator[str]:
    """Yields path segments for the borders between cells with different owners."""
    for row, differs in enumerate(owners[1:] != owners[:-1], 1 + shift):
        for start, end in _runs(differs):
            if differs[start]:
                yield f"M{(start + shift) * cell} {row * _ROW}h{(end - start) * cell}"
    for column, differs in enumerate((owners[:, 1:] != owners[:, :-1]).T, 1 + shift):
        for start, end in _runs(differs):
            if differs[start]:
                yield f"M{column * cell} {(start + shift) * _ROW}v{(end - start) * _ROW}"


def _runs(line: np.ndarray) -> Iterator[tuple[int, int]]:
    edges = [0, *(np.flatnonzero(line[1:] != line[:-1]) + 1).tolist(), len(line)]
    return zip(edges, edges[1:])
