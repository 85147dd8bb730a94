"""The table and the chart."""

import math
from collections.abc import Sequence
from html import escape

from benchmarks.measure import Row

HEADER = """\
| Job | Peer | Peer's time | reshard's time | Peer / reshard | Peak memory |
| --- | --- | --: | --: | --: | --: |"""


def table_row(row: Row) -> str:
    memory = "" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.0f} MiB"
    if row.peer_peak_bytes is not None:
        memory += f" (peer: {row.peer_peak_bytes / 2**20:,.0f})"
    times = f"{row.peer_seconds:.2f} s | {row.seconds:.2f} s | **{row.peer_seconds / row.seconds:.2f} x**"
    return f"| {row.job} | {row.peer} | {times} | {memory} |"


def chart(rows: Sequence[Row]) -> str:
    """An SVG of each row's ratio on a logarithmic axis: bars go right where reshard is faster."""
    line, even, octave = 22, 560, 62
    height = line * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="940" height="{height}">',
        "<style>text { font: 12px sans-serif }</style>",
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for power in range(-1, 6):
        x = even + power * octave
        parts.append(f'<path d="M{x} {line}V{height - line // 2}" stroke="{"#ddd" if power else "#333"}"/>')
        parts.append(f'<text x="{x}" y="15" text-anchor="middle">{2**power:g} x</text>')
    for number, row in enumerate(rows, 1):
        ratio, y = row.peer_seconds / row.seconds, number * line + 4
        width = math.log2(ratio) * octave
        label = escape(f"{row.job}, beside {row.peer}")
        colour = "#2a6fb0" if ratio >= 1 else "#c8602a"
        parts.append(f'<text x="{even - octave - 8}" y="{y + 12}" text-anchor="end">{label}</text>')
        parts.append(
            f'<rect x="{even + min(width, 0):.0f}" y="{y}" width="{abs(width):.0f}" height="15" fill="{colour}"/>'
        )
        parts.append(f'<text x="{even + max(width, 0) + 5:.0f}" y="{y + 12}">{ratio:.2f}</text>')
    return "\n".join([*parts, "</svg>", ""])
