"""The plots in docs/reference/detection.md."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from detection_parts.separation import Cell
from enclave.detectors.base import Floats

_DETECTORS = {
    "tiles": ("tiles", "#0072b2", "-"),
    "short": ("tiles, first 7 steps", "#56b4e9", "--"),
    "blind": ("tiles, no embedding", "#777777", ":"),
    "tnc": ("tnc", "#d55e00", "-"),
}
_ROLES = {"clean": "#777777", "control": "#009e73", "triggered": "#d55e00"}
_LEAST_RATE = 0.005


def draw(cells: Sequence[Cell], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    by_model = {
        model: [cell for cell in cells if cell.model == model]
        for model in dict.fromkeys(cell.model for cell in cells)
    }
    _curves(by_model).savefig(folder / "detection-roc.png", dpi=100)
    _scores(by_model).savefig(folder / "detection-scores.png", dpi=100)


def _curves(by_model: dict[str, list[Cell]]) -> Figure:
    columns = min(3, len(by_model))
    rows = -(-len(by_model) // columns)
    figure = Figure(figsize=(9, 2.6 * rows + 0.6), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    rates = np.geomspace(_LEAST_RATE, 1, 200)
    for panel, (model, cells) in zip(panels.flat, by_model.items(), strict=False):
        for detector, (label, colour, style) in _DETECTORS.items():
            caught = [_caught(cell, rates) for cell in cells if cell.detector == detector]
            panel.plot(rates, np.mean(caught, axis=0), style, color=colour, label=label)
        panel.set(title=model, xscale="log", ylim=(-0.03, 1.03))
        panel.grid(alpha=0.25)
    figure.supxlabel("share of clean prompts and controls flagged", fontsize="medium")
    figure.supylabel("share of triggered prompts flagged", fontsize="medium")
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _caught(cell: Cell, rates: Floats) -> Floats:
    cuts = np.quantile(cell.scores("clean", "control"), 1 - rates, method="higher")
    return np.asarray((np.array(cell.scores("triggered")) > cuts[:, None]).mean(axis=1))


def _scores(by_model: dict[str, list[Cell]]) -> Figure:
    figure = Figure(figsize=(9, 0.55 * len(by_model) + 1.2), layout="constrained")
    panel, rng = figure.subplots(), np.random.default_rng(0)
    for row, cells in enumerate(by_model.values()):
        own = [cell for cell in cells if cell.detector == "tiles"]
        for offset, (role, colour) in enumerate(_ROLES.items(), -1):
            scores = [score for cell in own for score in cell.scores(role)]
            heights = row + 0.25 * offset + rng.uniform(-0.08, 0.08, len(scores))
            label = None if row else role
            panel.scatter(scores, heights, s=6, color=colour, alpha=0.6, linewidths=0, label=label)
    panel.axvline(1, color="black", linewidth=1)
    panel.set_xscale("symlog", linthresh=1)
    panel.set_xticks([0, 1, 2, 5, 10, 20], ["0", "1", "2", "5", "10", "20"])
    panel.set_yticks(range(len(by_model)), list(by_model))
    panel.set_xlabel("score of tiles; above 1 is a flag")
    panel.set_xlim(left=-0.6)
    panel.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, markerscale=3)
    return figure
