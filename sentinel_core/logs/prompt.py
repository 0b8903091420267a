"""A prompt's canonical bytes, and the commitment that stands for it in a report."""

import hmac
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec

from sentinel_core.errors import InputError

SALT_BYTES = 32
# Stands among the texts of a prompt that was too long to be logged as it was.
SHORTENED = "shortened"


def prompt_bytes(texts: Mapping[str, str | None], *, even_empty: Collection[str] = ()) -> bytes:
    """`texts` maps pipeline arguments (prompt, negative_prompt, ...) to text, which stays as is.

    Empty ones are left out, but for `even_empty`: to SDXL and FLUX, an empty text is not none.
    """
    given = {name: text for name, text in texts.items() if text or name in even_empty}
    # The standard library escapes lone surrogates, which a live server does get sent.
    return json.dumps(given, sort_keys=True, separators=(",", ":")).encode() if given else b""


def prompt_texts(prompt: bytes) -> dict[str, str]:
    return {name: text for name, text in _fields(prompt).items() if name != SHORTENED}


def is_shortened(prompt: bytes) -> bool:
    return SHORTENED in _fields(prompt)


def _fields(prompt: bytes) -> dict[str, str]:
    try:
        return msgspec.convert(json.loads(prompt or b"{}"), dict[str, str])
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise InputError("a prompt is not a JSON object of texts") from None


def main_text(prompt: bytes) -> str:
    return prompt_texts(prompt).get("prompt", "")


@dataclass(frozen=True, repr=False)
class Run:
    """One image to make."""

    prompt: bytes
    seed: int

    def prompt_bytes(self) -> bytes:
        return self.prompt


def commitment(salt: bytes, prompt: bytes, seed: int | None) -> str:
    return hmac.new(salt, f"sentinel/1 commitment {seed} ".encode() + prompt, "sha256").hexdigest()
