"""Draws the untuned results of `cells.py --json RESULTS` in fp16, as SVG on standard output.

python benchmarks/chart.py RESULTS > docs/performance.svg
"""

import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

LEFT, RIGHT, TOP, ROW = 230, 600, 70, 18
COLOUR = "#1f5fa8"


def chart(report: dict[str, Any]) -> str:
    cells = {
        f"{row['model']}, batch {row['batch']}{' (held out)' * row['held_out']}": row["ratios"]["untuned"]
        for row in report["cells"]
        if row["precision"] == "fp16"
    }
    widest = math.ceil(4 * max(cells.values())) / 4
    scale, bottom = (RIGHT - LEFT) / max(widest, 1), TOP + ROW * len(cells)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {bottom + 24}" '
        'font-family="sans-serif" font-size="11">',
        f'<rect width="640" height="{bottom + 24}" fill="white"/>',
        '<text x="20" y="24" font-size="15">Time in fp16 over that of PyTorch at its best: shorter is better</text>',
        f'<text x="20" y="42">{escape(report["device"])}, untuned</text>',
        f'<path d="M{LEFT + scale:.0f} {TOP - 8}V{bottom}" stroke="#b22"/>',
        f'<text x="{LEFT + scale:.0f}" y="{bottom + 14}" text-anchor="middle">1</text>',
    ]
    for number, (label, ratio) in enumerate(cells.items()):
        top = TOP + ROW * number
        parts.append(f'<text x="{LEFT - 8}" y="{top + 10}" text-anchor="end">{escape(label)}</text>')
        parts.append(f'<rect x="{LEFT}" y="{top}" width="{ratio * scale:.0f}" height="12" fill="{COLOUR}"/>')
        parts.append(f'<text x="{LEFT + ratio * scale + 4:.0f}" y="{top + 10}" font-size="10">{ratio:.2f}</text>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())))
