"""A picture of images with their prompts."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from sentinel_core.client.text import visible

_COLUMNS = 10
_SIDE = 128
_CAPTION = 52
_TITLE = 28
_GAP = 6


def save_contact_sheet(path: Path, title: str, items: Sequence[tuple[Image.Image, str]]) -> None:
    rows = -(-len(items) // _COLUMNS)
    width, height = _SIDE + _GAP, _SIDE + _CAPTION
    sheet = Image.new("RGB", (_COLUMNS * width + _GAP, _TITLE + rows * height), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), title, fill="black", font_size=14)
    for index, (image, prompt) in enumerate(items):
        row, column = divmod(index, _COLUMNS)
        left, top = _GAP + column * width, _TITLE + row * height
        sheet.paste(image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST), (left, top))
        caption = textwrap.fill(visible(prompt), 24, max_lines=3, placeholder="...")
        draw.text((left, top + _SIDE + 2), caption, fill="black", font_size=10)
    sheet.save(path)
