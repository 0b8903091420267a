"""Draws curves against their baseline, after Figure 2 of the TNC-Defense paper."""

import io
import textwrap
from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from provider_client.plots.curves import Curves
from sentinel_core.client.text import visible
from sentinel_core.verify.report import VerifiedReport

# Drawn in this order, so that what matters most lies on top.
_COLOURS = {
    "clean": "#9aa3ad",
    "dismissed": "#0072b2",
    "awaited": "#e69f00",
    "unresolved": "#cc79a7",
    "flagged": "#d55e00",
    "confirmed": "#c1121f",
}
_COMPARED = ("predictions", "latents")
_LOWEST_SCORE = -1.0
_GOLDEN_RATIO = 0.618034


def draw(verified: VerifiedReport, profiles: Sequence[Curves], image_format: str) -> bytes:
    """An image file, with a row of panels for each profile."""
    figure = Figure(figsize=(11, 0.8 + 4.4 * len(profiles)), layout="constrained")
    simulated = ", from a SIMULATED enclave" if verified.report.simulated else ""
    figure.suptitle(f"{verified.request.name}: {verified.audit.verdict}{simulated}", weight="bold")
    figure.supxlabel(
        "Private: this shows what the audit keeps from the auditor.", fontsize="medium"
    )
    rows = figure.subfigures(len(profiles), squeeze=False)
    for row, curves in zip(rows.flat, profiles, strict=True):
        _draw_profile(row, curves)
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=120)
    return image.getvalue()


def _draw_profile(row: SubFigure, curves: Curves) -> None:
    title = textwrap.shorten(visible(f"detector {curves.detector}; {curves.profile}"), 150)
    row.suptitle(title, fontsize="small", parse_math=False)
    columns = len(curves.limit) + 1 if curves.views else len(curves.limit)
    panels = row.subplots(1, columns, squeeze=False)[0]
    for index in range(len(curves.limit)):
        _draw_differences(panels[index], curves, index)
    if curves.views:
        _draw_views(panels[-1], curves)
    counts = Counter(curves.marks)
    handles = [
        Line2D([], [], color=colour, label=f"{counts[mark]} {mark}")
        for mark, colour in _COLOURS.items()
        if counts[mark]
    ]
    if len(curves.typical):
        handles.append(Line2D([], [], color="black", label="baseline's mean"))
    handles.append(Line2D([], [], color="black", linestyle="--", label="threshold"))
    row.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def _draw_differences(panel: Axes, curves: Curves, index: int) -> None:
    # A single pair of calls makes no line.
    marker = "_" if len(curves.timesteps) == 1 else None
    for mark, colour in _COLOURS.items():
        lines = curves.differences[np.array(curves.marks) == mark, index]
        alpha = 0.35 if mark == "clean" else 0.6
        for line in lines:
            panel.plot(curves.timesteps, line, color=colour, alpha=alpha, marker=marker, lw=0.8)
    panel.plot(curves.timesteps, curves.typical[index], color="black", marker=marker)
    panel.plot(curves.timesteps, curves.limit[index], "--", color="black", marker=marker)
    panel.set(
        title=f"Change between adjacent {_COMPARED[index]}",
        xlabel="timestep, in the order of sampling",
        ylabel="mean squared difference",
        yscale="log",
    )
    panel.invert_xaxis()
    panel.grid(alpha=0.25)


def _draw_views(panel: Axes, curves: Curves) -> None:
    marks = np.array(curves.marks)
    jitter = 0.7 * (np.arange(len(marks)) * _GOLDEN_RATIO % 1 - 0.5)
    panel.set_yscale("symlog", linthresh=1)
    labels = []
    for view, (name, scores) in enumerate(curves.views.items()):
        used = np.isfinite(scores)
        labels.append(name if used.all() else f"{name}\n(off for {(~used).sum()} logs)")
        for mark, colour in _COLOURS.items():
            shown = used & (marks == mark)
            heights = scores[shown].clip(_LOWEST_SCORE)
            panel.scatter(view + jitter[shown], heights, 14, colour, alpha=0.75, linewidths=0)
    panel.axhline(1, color="black", linestyle="--")
    panel.yaxis.set_major_formatter("{x:g}")
    panel.set_xticks(range(len(curves.views)), labels)
    panel.set(
        title="Evidence in each view; any one can flag a log",
        ylabel="multiple of the threshold",
        xlim=(-0.5, len(curves.views) - 0.5),
    )
    panel.grid(axis="y", alpha=0.25)
