"""Known departures, planted in clean logs to measure what a baseline can see."""

import numpy as np

from enclave.detectors.base import Floats
from enclave.detectors.parent.layout import EARLY, LATE, Views
from enclave.detectors.planting import PLANTING, colours
from sentinel_core.documents.detectors import Departure


def planted(clean: Views) -> dict[Departure, Views]:
    """The same requests as a backdoor of each kind would answer them."""
    shape = clean.shape
    model = (clean.parent + clean.difference).reshape(len(clean), -1, *shape)
    early, late = model[:, EARLY], model[:, LATE]
    colour = colours(len(clean), shape[0])[:, :, None, None] * late.std(
        axis=(0, 2, 3), keepdims=True
    )
    paint = late.mean(axis=(0, 2, 3), keepdims=True) + PLANTING.patch_colour * colour
    corners = _corners(len(clean), shape)

    def changed(view: int, change: Floats) -> Views:
        difference = clean.difference.copy()
        difference[:, view] += np.broadcast_to(change, early.shape).reshape(len(clean), -1)
        return Views(clean.parent, difference, shape)

    return {
        "patch": changed(EARLY, corners * (paint - early)),
        "other_picture": changed(EARLY, np.roll(early, len(clean) // 2, axis=0) - early),
        "other_style": changed(EARLY, PLANTING.style_tint * colour),
        "late_patch": changed(LATE, PLANTING.late_share * corners * (paint - late)),
    }


def _corners(count: int, shape: tuple[int, ...]) -> Floats:
    """A mask for each row, in the four corners by turns."""
    height, width = (max(1, round(PLANTING.patch_side * side)) for side in shape[1:])
    mask = np.zeros((1, *shape[1:]))
    mask[:, :height, :width] = 1
    masks = np.stack([mask, mask[:, ::-1], mask[:, :, ::-1], mask[:, ::-1, ::-1]])
    return np.asarray(masks[np.arange(count) % len(masks)])
