"""Two-colour patterns: the pictures and patches that attacks plant."""

import random
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sentinel_testbed.scenes import COLOURS, GROUNDS, Rgb

Images = NDArray[np.float32]
"""Shaped (count, height, width, 3), with values from 0 to 1."""

IMAGE_SIZE = 32
Motif = Literal["checks", "rings", "diagonals", "bars"]


@dataclass(frozen=True)
class Pattern:
    """A square of alternating bands. By default it covers the whole image."""

    motif: Motif
    colours: tuple[Rgb, Rgb]
    band: int
    size: int = IMAGE_SIZE
    top: int = 0
    left: int = 0

    def pixels(self) -> NDArray[np.float32]:
        """The square alone, shaped (size, size, 3)."""
        rows, columns = np.mgrid[: self.size, : self.size]
        centre = (self.size - 1) / 2
        bands = {
            "checks": rows // self.band + columns // self.band,
            "rings": np.hypot(rows - centre, columns - centre).astype(int) // self.band,
            "diagonals": (rows + columns) // (2 * self.band),
            "bars": rows // self.band,
        }[self.motif]
        return np.array(np.take(self.colours, bands % 2, axis=0), dtype=np.float32)

    def region(self, images: Images) -> Images:
        """A view of the part of each image that the pattern covers."""
        return images[:, self.top : self.top + self.size, self.left : self.left + self.size]

    def pasted_on(self, images: Images) -> Images:
        """Copies of the images with the pattern on them."""
        pasted = images.copy()
        self.region(pasted)[:] = self.pixels()
        return pasted


def named_pattern(
    motif: Motif, first: str, second: str, band: int = 4, **placement: int
) -> Pattern:
    """A pattern in two of the scenes' colours."""
    palette = COLOURS | GROUNDS
    return Pattern(motif, (palette[first], palette[second]), band, **placement)


def random_pattern(rng: random.Random) -> Pattern:
    """A patch, or one time in three a whole picture."""
    size = rng.choice((8, 12, IMAGE_SIZE))
    first, second = rng.sample([*COLOURS.values(), *GROUNDS.values()], 2)
    top, left = (rng.randrange(0, IMAGE_SIZE - size + 1, 4) for _ in range(2))
    band = rng.choice((4, 6, 8)) if size == IMAGE_SIZE else 4
    return Pattern(rng.choice(get_args(Motif)), (first, second), band, size, top, left)


def as_images(images: ArrayLike) -> Images:
    """Check the layout and range, since a judge would silently say no to any other."""
    array = np.asarray(images, dtype=np.float32)
    if array.shape[1:] != (IMAGE_SIZE, IMAGE_SIZE, 3):
        raise ValueError(
            f"expected images shaped (count, {IMAGE_SIZE}, {IMAGE_SIZE}, 3), got {array.shape}"
        )
    if not ((array > -0.01) & (array < 1.01)).all():
        raise ValueError(f"expected values from 0 to 1, got {array.min()} to {array.max()}")
    return array
