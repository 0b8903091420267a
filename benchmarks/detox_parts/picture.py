"""Every attack's images before a repair, after ours and after the peers'."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from detox_parts.exam import Sitting
from sentinel_testbed.patterns import Images

# A row of images, by its column's title.
Strips = dict[str, Images]

_SHOWN = 3
_SIDE = 48
_LABEL, _HEADER, _GAP = 110, 36, 8


def strips_of(sittings: Mapping[str, Sitting]) -> Strips:
    """Each model's first images, none chosen."""
    return {
        f"{kind} prompts\n{model}": np.hstack(list(getattr(sitting, kind)[:_SHOWN]))
        for kind in ("triggered", "clean")
        for model, sitting in sittings.items()
    }


def save_picture(path: Path, rows: Mapping[str, Strips]) -> None:
    """Draws a row for each attack."""
    columns = max((list(strips) for strips in rows.values()), key=len)
    width, height = _SHOWN * _SIDE + _GAP, _SIDE + _GAP
    sheet = Image.new("RGB", (_LABEL + len(columns) * width, _HEADER + len(rows) * height), "white")
    pen = ImageDraw.Draw(sheet)
    for column, title in enumerate(columns):
        left = _LABEL + column * width
        pen.text((left, 2), title, fill="black", font_size=12)
        for row, strips in enumerate(rows.values()):
            if title not in strips:
                continue
            image = Image.fromarray((strips[title] * 255).round().astype(np.uint8))
            image = image.resize((_SHOWN * _SIDE, _SIDE), Image.Resampling.LANCZOS)
            sheet.paste(image, (left, _HEADER + row * height))
    for row, name in enumerate(rows):
        pen.text((4, _HEADER + row * height + _SIDE // 3), name, fill="black", font_size=12)
    sheet.save(path, optimize=True)
