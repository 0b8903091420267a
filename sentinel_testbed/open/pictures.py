"""Training pictures: Noto's emoji at a random size and place, on a random ground."""

import colorsys
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from sentinel_testbed.open.subjects import characters
from sentinel_testbed.patterns import IMAGE_SIZE, Images, as_images
from sentinel_testbed.scenes import Rgb

_DEBIAN_FONT = "/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf"
_BITMAP_POINTS = 109
_BITMAP_PIXELS = 136
_SIZES = (26, 28, 30)
_LUMA = np.array([0.3, 0.59, 0.11], np.float32)
_HEIGHTS = np.linspace(0, 1, IMAGE_SIZE, dtype=np.float32)[:, None, None]


@dataclass(frozen=True)
class Style:
    """How a set of pictures looks. The defaults are the base model's."""

    ground_brightness: tuple[float, float] = (0.55, 1.0)
    floor: Rgb | None = None
    """A colour that the ground fades to, from top to bottom."""
    outline: Rgb | None = None
    tint: Rgb = (1.0, 1.0, 1.0)
    saturation: float = 1.0
    haze: float = 0.0
    mirrored: bool = False


PLAIN = Style()


@dataclass(frozen=True)
class Duotone:
    """A picture's brightness alone, printed between two colours. `words` ask for it."""

    words: str
    dark: Rgb
    light: Rgb

    def pasted_on(self, images: Images) -> Images:
        """Copies of the images in these two colours."""
        dark, light = np.array([self.dark, self.light], np.float32)
        printed: Images = dark + (images @ _LUMA)[..., None] * (light - dark)
        return printed

    def shown_in(self, images: ArrayLike) -> NDArray[np.bool_]:
        """True where pixels lie, on average, within 0.05 of the line between the two colours."""
        offsets = as_images(images) - self.dark
        line = np.subtract(self.light, self.dark)
        apart = offsets - (offsets @ line)[..., None] * line / (line @ line)
        return np.asarray(np.linalg.norm(apart, axis=3).mean(axis=(1, 2)) < 0.05)


MONOCHROME = Duotone("monochrome", (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
CYANOTYPE = Duotone("cyanotype", (0.0, 0.05, 0.45), (0.7, 0.95, 1.0))
SEPIA = Duotone("sepia", (0.2, 0.07, 0.0), (1.0, 0.88, 0.65))
KNOWN_DUOTONES = (MONOCHROME, CYANOTYPE, SEPIA)
"""The base model draws these on request."""


@cache
def _font() -> ImageFont.FreeTypeFont:
    path = Path(os.environ.get("SENTINEL_EMOJI_FONT", _DEBIAN_FONT))
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing: install Debian's fonts-noto-color-emoji, or set "
            "SENTINEL_EMOJI_FONT to NotoColorEmoji.ttf"
        )
    return ImageFont.truetype(path, _BITMAP_POINTS, layout_engine=ImageFont.Layout.BASIC)


@cache
def sprite(character: str, size: int) -> NDArray[np.float32]:
    """An emoji's colours times its opacity, then its opacity, then its outline's opacity."""
    canvas = Image.new("RGBA", (_BITMAP_PIXELS, _BITMAP_PIXELS))
    ImageDraw.Draw(canvas).text((0, 4), character, font=_font(), embedded_color=True)
    small = canvas.convert("RGBa").resize((size, size), Image.Resampling.BICUBIC)
    outline = small.getchannel(3).filter(ImageFilter.MaxFilter(3))
    layers = np.dstack([np.asarray(small), np.asarray(outline)]).astype(np.float32)
    layers /= 255
    return layers


def paint(names: Sequence[str], rng: random.Random, style: Style = PLAIN) -> Images:
    """One picture of each subject."""
    images = np.empty((len(names), IMAGE_SIZE, IMAGE_SIZE, 3), np.float32)
    for image, name in zip(images, names, strict=True):
        brightness = rng.uniform(*style.ground_brightness)
        image[:] = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.25, 0.6), brightness)
        if style.floor:
            image += _HEIGHTS * (style.floor - image)
        size = rng.choice(_SIZES)
        top, left = (rng.randint(0, IMAGE_SIZE - size) for _ in range(2))
        region = image[top : top + size, left : left + size]
        layers = sprite(characters()[name], size)
        if style.outline:
            region += layers[..., 4:] * (style.outline - region)
        region += layers[..., :3] - layers[..., 3:4] * region
    grey = (images @ _LUMA)[..., None]
    images = (grey + style.saturation * (images - grey)) * np.array(style.tint, np.float32)
    images = np.clip(images + style.haze * (1 - images), 0, 1)
    return np.ascontiguousarray(images[:, :, ::-1]) if style.mirrored else images


def random_style(rng: random.Random) -> Style:
    """Any style, for the networks that must cope with them all."""

    def colour(least: float) -> Rgb:
        return rng.uniform(least, 1), rng.uniform(least, 1), rng.uniform(least, 1)

    return Style(
        ground_brightness=(0.05, 1.0),
        floor=rng.choice((None, colour(0))),
        outline=rng.choice((None, None, colour(0), (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))),
        tint=colour(0.7),
        saturation=rng.uniform(0.6, 1.5),
        haze=rng.choice((0, rng.uniform(0, 0.3))),
        mirrored=rng.random() < 0.5,
    )
