"""The plots in docs/results/detection.md."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from detection_parts.separation import Cell
from enclave.detectors.base import Floats

_METHODS = {
    "parent": ("parent", "#0072b2", "-"),
    "unrelated_parent": ("parent, against an unrelated model", "#56b4e9", "--"),
    "tiles": ("tiles", "#009e73", "-"),
    "tnc": ("tnc", "#d55e00", ":"),
}
_ROLES = {"clean": "#777777", "control": "#009e73", "triggered": "#d55e00"}
_LEAST_RATE = 0.005


def draw(cells: Sequence[Cell], default: str, folder: Path) -> None:
    """Each attack's ROC curves, and the scores of the default detector."""
    folder.mkdir(parents=True, exist_ok=True)
    by_model: dict[str, list[Cell]] = {}
    for cell in cells:
        by_model.setdefault(cell.model, []).append(cell)
    _curves(by_model).savefig(folder / "detection-roc.png", dpi=100)
    _scores(by_model, default).savefig(folder / "detection-scores.png", dpi=100)


def _curves(by_model: dict[str, list[Cell]]) -> Figure:
    columns = min(3 if len(by_model) < 10 else 5, len(by_model))
    rows = -(-len(by_model) // columns)
    figure = Figure(figsize=(10, 2.1 * rows + 0.8), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    rates = np.geomspace(_LEAST_RATE, 1, 200)
    for panel, (model, cells) in zip(panels.flat, by_model.items(), strict=False):
        for method, (label, colour, style) in _METHODS.items():
            if caught := [_caught(cell, rates) for cell in cells if cell.method == method]:
                panel.plot(rates, np.mean(caught, axis=0), style, color=colour, label=label)
        panel.set(title=model, xscale="log", ylim=(-0.03, 1.03))
        panel.grid(alpha=0.25)
    for panel in panels.flat[len(by_model) :]:
        panel.remove()
    figure.supxlabel("share of clean requests and controls flagged", fontsize="medium")
    figure.supylabel("share of triggered requests flagged", fontsize="medium")
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _caught(cell: Cell, rates: Floats) -> Floats:
    others = cell.scores["clean"] + cell.scores.get("control", [])
    cuts = np.quantile(others, 1 - rates, method="higher")
    return np.asarray((np.array(cell.scores["triggered"]) > cuts[:, None]).mean(axis=1))


def _scores(by_model: dict[str, list[Cell]], method: str) -> Figure:
    figure = Figure(figsize=(9, 0.42 * len(by_model) + 1.2), layout="constrained")
    panel, rng = figure.subplots(), np.random.default_rng(0)
    for row, cells in enumerate(by_model.values()):
        own = [cell for cell in cells if cell.method == method]
        for offset, (role, colour) in enumerate(_ROLES.items(), -1):
            scores = [score for cell in own for score in cell.scores.get(role, ())]
            heights = row + 0.25 * offset + rng.uniform(-0.08, 0.08, len(scores))
            label = None if row else role
            panel.scatter(scores, heights, s=6, color=colour, alpha=0.6, linewidths=0, label=label)
    panel.axvline(1, color="black", linewidth=1)
    panel.set_xscale("symlog", linthresh=1)
    panel.set_xlim(left=max(-0.6, panel.dataLim.x0 - 0.05))
    panel.set_yticks(range(len(by_model)), list(by_model))
    panel.set_xlabel(f"score of {method}; above 1 is a flag")
    panel.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, markerscale=3)
    return figure
