"""Draws docs/performance.svg from the tables in docs/performance.md: `python benchmarks/chart.py`."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, UNIT, ROW, LONGEST = 470, 300, 17, 1.3
"""In pixels: where bars start, the length of a ratio of 1, and the height of a row. Longer ratios are cut."""


def ratios(page: str) -> list[tuple[str, float | None]]:
    """Each table row's name and ratio to its best peer, after its section's title."""
    rows: list[tuple[str, float | None]] = []
    title = ""
    for line in page.splitlines():
        cells = [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]]
        if line.startswith("## "):
            title = line[3:]
        elif len(cells) == 6 and cells[3].isdigit():
            rows += [(title, None)] * bool(title) + [(f"{cells[1]}: {cells[0]}", float(cells[4]))]
            title = ""
    return rows


def chart(rows: list[tuple[str, float | None]]) -> str:
    width, height, parts = LEFT + round(UNIT * LONGEST) + 50, ROW * (len(rows) + 2), []
    names, figures, bars = [], [], {"#3b7dd8": "", "#d8913b": ""}
    for i, (name, ratio) in enumerate(rows, 2):
        y = ROW * i - 4
        if ratio is None:
            parts.append(f'<text x="8" y="{y}" font-weight="bold">{escape(name)}</text>')
            continue
        length, colour = round(UNIT * min(ratio, LONGEST)), "#3b7dd8" if ratio >= 0.95 else "#d8913b"
        names.append(f'<text y="{y}">{escape(name)}</text>')
        figures.append(f'<text x="{LEFT + max(length, UNIT) + 5}" y="{y}">{ratio:.2f}</text>')
        bars[colour] += f"M{LEFT} {y - 4}h{length}"
    parts += [f'<g transform="translate({LEFT - 6})" text-anchor="end">', *names, "</g>", *figures]
    parts += [f'<path d="{path}" stroke="{colour}" stroke-width="12"/>' for colour, path in bars.items()]
    parts.append(f'<path d="M{LEFT + UNIT} {ROW}V{height - 8}" stroke="#222" stroke-dasharray="3"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{ROW - 4}" text-anchor="middle">the best peer</text>')
    style = 'font-family="sans-serif" font-size="11"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {style}>'
    return "\n".join([head, f'<rect width="{width}" height="{height}" fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(chart(ratios((DOCS / "performance.md").read_text())))
