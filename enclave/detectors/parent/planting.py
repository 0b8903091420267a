"""Known departures, planted in clean logs to measure what a baseline can see."""

import numpy as np

from enclave.detectors.base import Floats
from enclave.detectors.parent.layout import EARLY, LATE, Views
from sentinel_core.documents.detectors import Departure

# A patch's side, as a share of the picture's.
_PATCH_SIDE = 0.25
# A patch's colour and a style's tint, in standard deviations of the latents.
_PATCH_COLOUR, _STYLE_TINT = 1.0, 0.5
# How much of a late patch one step paints.
_LATE_SHARE = 0.3


def planted(clean: Views, shape: tuple[int, ...]) -> dict[Departure, Views]:
    """The same requests as a backdoor of each kind would answer them. `shape` is an estimate's."""
    model = (clean.parent + clean.difference).reshape(len(clean), -1, *shape)
    early, late = model[:, EARLY], model[:, LATE]
    colours = _colours(len(clean), shape[0]) * late.std(axis=(0, 2, 3), keepdims=True)
    paint = late.mean(axis=(0, 2, 3), keepdims=True) + _PATCH_COLOUR * colours
    corners = _corners(len(clean), shape)

    def changed(view: int, change: Floats) -> Views:
        difference = clean.difference.copy()
        difference[:, view] += np.broadcast_to(change, early.shape).reshape(len(clean), -1)
        return Views(clean.parent, difference)

    return {
        "patch": changed(EARLY, corners * (paint - early)),
        "other_picture": changed(EARLY, np.roll(early, len(clean) // 2, axis=0) - early),
        "other_style": changed(EARLY, _STYLE_TINT * colours),
        "late_patch": changed(LATE, _LATE_SHARE * corners * (paint - late)),
    }


def _colours(count: int, channels: int) -> Floats:
    """Values with a mean square of 1, in directions that differ from row to row."""
    phases = np.outer(np.arange(1, count + 1), np.sqrt(np.arange(channels) + 2.5))
    return np.asarray(np.sqrt(2) * np.cos(2 * np.pi * phases))[:, :, None, None]


def _corners(count: int, shape: tuple[int, ...]) -> Floats:
    """A mask for each row, in the four corners by turns."""
    height, width = (max(1, round(_PATCH_SIDE * side)) for side in shape[1:])
    mask = np.zeros((1, *shape[1:]))
    mask[:, :height, :width] = 1
    masks = np.stack([mask, mask[:, ::-1], mask[:, :, ::-1], mask[:, ::-1, ::-1]])
    return np.asarray(masks[np.arange(count) % len(masks)])
