"""What a prompt gives the denoiser to steer towards, and to steer away from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import prompt_embeddings, prompt_texts
from sentinel_diffusion.backbone.base import Backbone, Text, text_rows

Embeddings = Callable[[str], Tensor]

_TEXTS = ("prompt", "prompt_2", "prompt_3")
_EMBEDDED_PARTS = {"states": "prompt_embeds", "pooled": "pooled_prompt_embeds"}


@dataclass(frozen=True, repr=False)
class Conditioning:
    """A text for each encoder, or else the fingerprint of each part of a `Text`."""

    texts: tuple[str, ...] = ()
    fingerprints: tuple[tuple[str, str], ...] = ()


def conditionings(prompt: bytes) -> tuple[Conditioning, Conditioning | None]:
    """The prompt's positive conditioning, and its negative one if it has any."""
    return _side(prompt, "") or Conditioning(("",) * len(_TEXTS)), _side(prompt, "negative_")


def _side(prompt: bytes, prefix: str) -> Conditioning | None:
    texts, given = prompt_texts(prompt), prompt_embeddings(prompt)
    names = {part: prefix + name for part, name in _EMBEDDED_PARTS.items()}
    if names["states"] in given:
        found = tuple((part, given[name]) for part, name in names.items() if name in given)
        return Conditioning(fingerprints=found)
    if not any(texts.get(prefix + name) for name in _TEXTS):
        return None
    main = texts.get(prefix + "prompt", "")
    return Conditioning(tuple(texts.get(prefix + name, main) for name in _TEXTS))


def encoded(
    backbone: Backbone, wanted: Sequence[Conditioning], embeddings: Embeddings | None
) -> list[Text]:
    """One row for each conditioning, off the device."""
    rows: dict[Conditioning, Text] = {}
    written = [each for each in wanted if each.texts]
    for start in range(0, len(written), backbone.batch_size):
        batch = written[start : start + backbone.batch_size]
        text = backbone.encode(*zip(*(each.texts for each in batch), strict=True))
        text = {name: values.cpu() for name, values in text.items()}
        rows |= {each: text_rows(text, slice(at, at + 1)) for at, each in enumerate(batch)}
    if given := [each for each in wanted if not each.texts]:
        widths = {part: values.shape[-1] for part, values in backbone.encode([""]).items()}
        rows |= {each: _given(each, embeddings, widths) for each in given}
    return [rows[each] for each in wanted]


def _given(wanted: Conditioning, embeddings: Embeddings | None, widths: dict[str, int]) -> Text:
    if embeddings is None:
        raise InputError("a prompt was given as embeddings, and these were not kept")
    text = {part: embeddings(fingerprint)[None].cpu() for part, fingerprint in wanted.fingerprints}
    if {part: values.shape[-1] for part, values in text.items()} != widths:
        raise InputError(
            "a prompt was given as embeddings that the model or its parent cannot read"
        )
    return text
