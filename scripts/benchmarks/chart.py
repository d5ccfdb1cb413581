"""The table's ratios as bars on a logarithmic scale."""

from __future__ import annotations

import html
import math

from benchmarks.measure import Kind, Row

LABELS, DECADE, LINE = 420, 150, 24


def draw(rows: list[Row]) -> str:
    rows = [row for row in rows if row.kind is Kind.BESIDE_PYTORCH and "idle" not in row.work]
    height = LINE * (len(rows) + 2)

    def x(ratio: float) -> float:
        return LABELS + 20 + DECADE * math.log10(ratio)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}"'
        ' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{x(1):.0f}" y="16" font-weight="bold">'
        "Times better than PyTorch and torchrun</text>",
    ]
    for ratio in (1, 10, 100):
        parts.append(f'<path d="M{x(ratio):.0f} {LINE}V{height - LINE}" stroke="#ccc"/>')
        parts.append(
            f'<text x="{x(ratio):.0f}" y="{height - 8}" text-anchor="middle">{ratio}x</text>'
        )
    for index, row in enumerate(rows, start=1):
        y = LINE * index + 12
        label = html.escape(row.work.replace("`", ""))
        parts += [
            f'<text x="{LABELS}" y="{y + 4}" text-anchor="end">{label}</text>',
            f'<path d="M{x(1):.0f} {y}H{x(row.ratio):.0f}" stroke="#2a78b5" stroke-width="14"/>',
            f'<text x="{max(x(row.ratio), x(1)) + 6:.0f}" y="{y + 4}">{row.ratio:.3g}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
