"""Pictures of triggers and drawn images. Of a latent, they show the first three channels."""

import io
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

_SIDE = 128
_CAPTION = 20
_GAP = 6


def picture(rows: Sequence[tuple[str, Tensor]]) -> bytes:
    """A PNG with a captioned row for each batch of images, whose values are from -1 to 1."""
    columns = max(4, *(len(images) for _, images in rows))
    height = _CAPTION + _SIDE + _GAP
    sheet = Image.new("RGB", (columns * (_SIDE + _GAP) + _GAP, len(rows) * height), "white")
    for row, (caption, images) in enumerate(rows):
        ImageDraw.Draw(sheet).text((_GAP, row * height + 4), caption, fill="black")
        for column, image in enumerate(images):
            corner = (_GAP + column * (_SIDE + _GAP), row * height + _CAPTION)
            sheet.paste(_tile(image), corner)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()


def _tile(image: Tensor) -> Image.Image:
    channels = image[torch.arange(3) % len(image)].permute(1, 2, 0)
    pixels = ((channels.clamp(-1, 1) + 1) * 127.5).round().byte().numpy()
    return Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
