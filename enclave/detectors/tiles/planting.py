"""Known departures, planted in the features of clean logs to measure what a baseline can see."""

from collections.abc import Iterator

import numpy as np

from enclave.detectors.base import Floats
from enclave.detectors.planting import PLANTING, colours
from enclave.detectors.tiles.features import TileFeatures
from sentinel_core.documents.detectors import Departure


def planted(layout: TileFeatures, rows: Floats) -> Iterator[tuple[Departure, Floats]]:
    """The same requests as a backdoor of each kind would answer them."""
    clean = layout.split(rows)
    count, _, channels, tiles = clean.level.shape
    finished = clean.level[:, -1]
    spread = np.sqrt(finished.var(axis=(0, 2)) + np.square(clean.contrast[:, -1]).mean())
    colour = colours(count, channels) * spread

    # A tile is as large as a patch. It gets a pattern that is there from the first step.
    patched = rows.copy()
    parts, row, tile = layout.split(patched), np.arange(count), np.arange(count) % tiles
    paint = finished.mean(axis=(0, 2)) + PLANTING.patch_colour * colour
    parts.level[row, :, :, tile] = paint[:, None]
    parts.contrast[row, :, tile] = spread.mean()
    yield "patch", patched

    swapped = rows.copy()
    layout.split(swapped).condition[:] = np.roll(clean.condition, count // 2, axis=0)
    yield "other_picture", swapped

    tinted = rows.copy()
    layout.split(tinted).level[:] += PLANTING.style_tint * colour[:, None, :, None]
    yield "other_style", tinted

    # It is painted after the window, where the log has ended.
    yield "late_patch", rows
