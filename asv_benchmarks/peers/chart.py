"""Draw the README's chart from the docs' Zen 5 table: `python -m asv_benchmarks.peers.chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[2] / "docs"
_COLOURS = {"numbamm": "#1f6fb2", "ggml": "#9aa3ab", "ONNX Runtime": "#e0a458"}


def _first_table() -> list[list[str]]:
    table = re.search(r"\| format .*\n(\|.*\n)+", (DOCS / "performance.md").read_text("utf-8"))
    assert table
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines()]


def draw() -> None:
    header, _, *lines = _first_table()
    names = [*dict.fromkeys(line[0] for line in lines)]
    shown = [place for place, title in enumerate(header) if re.match("(1|8|512) row", title)]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9})
    figure, panels = plt.subplots(1, len(shown), figsize=(8.5, 2.4), layout="constrained")
    for panel, column in zip(panels, shown, strict=True):
        rates = {side: np.full(len(names), np.nan) for side in _COLOURS}
        for line in lines:
            _, ours, theirs = map(float, re.findall(r"[\d.]+", line[column]))
            place = names.index(line[0])
            rates["numbamm"][place], rates[line[1]][place] = ours, theirs
        for place, (side, colour) in enumerate(_COLOURS.items()):
            lefts = np.arange(len(names)) + 0.27 * (place - 1)
            panel.bar(lefts, rates[side], 0.27, color=colour, label=side)
        panel.set(title=header[column], xticks=range(len(names)), xticklabels=names)
        panel.spines[["top", "right"]].set_visible(False)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
