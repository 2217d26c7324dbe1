"""`python -m benchmarks.chart FIGURES.json CHART.svg`: draw the workloads, and print their table.

The input is what `python -m benchmarks workloads --json FIGURES.json` wrote.
"""

import json
import sys
from collections import defaultdict
from html import escape
from pathlib import Path

from benchmarks.peers import Plain
from benchmarks.workloads import OVERLAY

_BARS = {"cowfs": "#2a6fb0", OVERLAY: "#d08a2c"}
_LEFT, _WIDTH, _TOP, _ROW = 170, 480, 56, 32
Times = dict[str, dict[str, float]]


def load(path: Path) -> Times:
    times: Times = defaultdict(dict)
    for figure in map(json.loads, path.read_text().splitlines()):
        workload, _, detail = figure["name"].partition(": ")
        times[workload][detail or "cowfs"] = figure["ours"]
        if not detail:
            times[workload][figure["peer_name"]] = figure["peer"]
    return times


def table(times: Times) -> str:
    columns = list(next(iter(times.values())))
    rows = [["Seconds", *columns], ["---"] + ["---:"] * len(columns)]
    for workload, seen in times.items():
        cells = [f"{seen[c]:,.0f}" if c == "requests" else f"{seen[c]:.2f}" for c in columns]
        rows.append([workload, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def svg(times: Times) -> str:
    ratios = {w: [seen[bar] / seen[Plain.name] for bar in _BARS] for w, seen in times.items()}
    unit, height = _WIDTH / max(map(max, ratios.values())), _TOP + _ROW * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-size="14">Time as a multiple of the plain disk '
        "(dashed line); shorter is better</text>",
    ]
    for index, (name, colour) in enumerate(_BARS.items()):
        parts.append(f'<text x="{_LEFT + 70 * index}" y="42" fill="{colour}">■ {name}</text>')
    for row, (workload, values) in enumerate(ratios.items()):
        y = _TOP + _ROW * row
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y + 16}" text-anchor="end">{escape(workload)}</text>'
        )
        for top, value, colour in zip((y, y + 13), values, _BARS.values(), strict=True):
            width = round(value * unit)
            parts.append(
                f'<rect x="{_LEFT}" y="{top}" width="{width}" height="12" fill="{colour}"/>'
            )
            parts.append(
                f'<text x="{_LEFT + max(width, round(unit)) + 4}" y="{top + 10}">{value:.1f}</text>'
            )
    line = f"M{_LEFT + unit:.0f} {_TOP - 6}V{height}"
    return "\n".join([*parts, f'<path d="{line}" stroke="#444" stroke-dasharray="3"/>', "</svg>\n"])


if __name__ == "__main__":
    figures = load(Path(sys.argv[1]))
    Path(sys.argv[2]).write_text(svg(figures))
    print(table(figures))
