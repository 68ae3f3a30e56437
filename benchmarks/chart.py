"""Draws the results of `run.py --tuning none FILE --json RESULTS` with one peer, as SVG on standard output.

python benchmarks/chart.py RESULTS > docs/performance.svg
"""

import json
import math
import sys
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import Any

LEFT, RIGHT, TOP, ROW = 230, 600, 70, 30
COLOURS = {"untuned": "#9dbbdd", "tuned": "#1f5fa8"}


def chart(report: dict[str, Any]) -> str:
    cells: dict[str, dict[str, float]] = defaultdict(dict)
    for row in report["results"]:
        role = "peer" if row["name"] != "texelc" else "tuned" if row["tuning"] else "untuned"
        cells[f"{row['model']}, {row['precision']}, batch {row['shape'][0]}"][role] = row["milliseconds"]
    (peer,) = {row["name"] for row in report["results"]} - {"texelc"}
    widest = math.ceil(2 * max(times[role] / times["peer"] for times in cells.values() for role in COLOURS)) / 2
    scale, bottom = (RIGHT - LEFT) / max(widest, 1), TOP + ROW * len(cells)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {bottom + 24}" '
        'font-family="sans-serif" font-size="11">',
        f'<rect width="640" height="{bottom + 24}" fill="white"/>',
        f'<text x="20" y="24" font-size="15">Time over that of {escape(peer)}: shorter is better</text>',
        f'<text x="20" y="42">{escape(report["device"])}. Light bars are untuned, dark ones tuned.</text>',
        f'<path d="M{LEFT + scale:.0f} {TOP - 8}V{bottom}" stroke="#b22"/>',
        f'<text x="{LEFT + scale:.0f}" y="{bottom + 14}" text-anchor="middle">1</text>',
    ]
    for number, (label, times) in enumerate(cells.items()):
        top = TOP + ROW * number
        parts.append(f'<text x="{LEFT - 8}" y="{top + 15}" text-anchor="end">{escape(label)}</text>')
        for y, (role, colour) in zip((top, top + 12), COLOURS.items(), strict=True):
            ratio = times[role] / times["peer"]
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{ratio * scale:.0f}" height="11" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + ratio * scale + 4:.0f}" y="{y + 9}" font-size="10">{ratio:.2f}</text>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())))
