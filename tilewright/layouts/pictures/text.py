"""Renders a grid for a terminal. Colour is optional, as it only repeats what the labels say."""

from __future__ import annotations

import numpy as np

from tilewright.layouts.pictures.grids import Grid, colour

_MOST_ROWS, _MOST_COLUMNS = 128, 128
_CUBE = (0, 95, 135, 175, 215, 255)
"""The levels of the 256-colour palette, which more terminals have than 24-bit colour."""


def as_text(title: str, grid: Grid, coloured: bool, width: int | None) -> str:
    height, breadth = grid.hues.shape
    rows, columns = min(height, _MOST_ROWS), min(breadth, _MOST_COLUMNS)
    labels = [[grid.label(row, column) for column in range(columns)] for row in range(rows)]
    names = [grid.row_name(row) for row in range(rows)]
    cell = max(len(str(columns - 1)), *(len(label) for line in labels for label in line))
    margin, gap = max(map(len, names)), 1 if grid.marked is None else 2
    if width:
        columns = max(1, min(columns, (width - margin - 2) // (cell + gap)))

    def drawn(row: int, column: int) -> str:
        is_marked = grid.marked is not None and grid.marked[row, column]
        label = labels[row][column].rjust(cell)
        label = f"[{label}]" if is_marked else f" {label}".ljust(cell + gap)
        if not coloured or (grid.marked is not None and not is_marked):
            return label
        return _painted(label, grid.hues[row, column], grid.shades[row, column])

    lines = [title, *grid.legend]
    if coloured:
        lines.append(" ".join(_painted(f" {grid.key[hue]} ", hue, 1) for hue in np.unique(grid.hues)))
    lines += ["", " " * (margin + 2) + "".join(f" {column:>{cell}}".ljust(cell + gap) for column in range(columns))]
    lines.append(" " * (margin + 1) + "+" + "-" * (columns * (cell + gap)))
    lines += [f"{names[row]:>{margin}} |" + "".join(drawn(row, at) for at in range(columns)) for row in range(rows)]
    if (rows, columns) != (height, breadth):
        lines.append(f"This is the first {rows} x {columns} of {height} x {breadth} cells.")
    return "\n".join(line.rstrip() for line in lines)


def _painted(text: str, hue: int, shade: int) -> str:
    # The palette is too coarse for two pale shades, so the second is pushed further from white.
    levels = (255 - (255 - x) * (1.4, 1.6)[shade] for x in colour(hue, shade))
    red, green, blue = (min(range(6), key=lambda i: abs(_CUBE[i] - level)) for level in levels)
    return f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}m{text}\x1b[0m"
