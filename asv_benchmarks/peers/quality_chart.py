"""Draw docs/quality.svg from its page's table: `python -m asv_benchmarks.peers.quality_chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[2] / "docs"
_COLOURS = {
    "llama-quantize": "#9aa3ab",
    "llama-quantize with an imatrix": "#e0a458",
    "numbamm --calibrate": "#1f6fb2",
}


def _points() -> dict[str, dict[str, list[tuple[str, str]]]]:
    """By model and mixture, each side's divergence and size."""
    page = (DOCS / "encoders.md").read_text("utf-8")
    points: dict[str, dict[str, list[tuple[str, str]]]] = {}
    for model, mixture, cells in re.findall(r"^\| (\d+M) \| (\w+) \|(.*)", page, re.MULTILINE):
        points.setdefault(model, {})[mixture] = re.findall(r"([\d.]+) at ([\d.]+)", cells)
    return points


def draw() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9})
    points = _points()
    figure, (panels,) = plt.subplots(
        1, len(points), figsize=(7.5, 3.2), layout="constrained", squeeze=False
    )
    for panel, (model, mixtures) in zip(panels, points.items(), strict=True):
        divergences, sizes = np.array([*mixtures.values()], float).T
        for side, (name, colour) in enumerate(_COLOURS.items()):
            panel.scatter(sizes[side], divergences[side], color=colour, label=name)
        for n, mixture in enumerate(mixtures):
            panel.plot(sizes[:, n], divergences[:, n], color="#d0d4d8", linewidth=1, zorder=0)
            top = sizes[0, n], divergences[0, n]
            panel.annotate(mixture, top, xytext=(6, 0), textcoords="offset points", va="center")
        panel.margins(x=0.18)
        panel.set(title=f"SmolLM2-{model}", xlabel="MB", ylabel="KL divergence", ylim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
