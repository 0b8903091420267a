"""A prompt's canonical bytes, and the commitment that stands for it in a report.

The bytes are a JSON object, by the pipeline's arguments. It holds each text as it is, and a
fingerprint of each other input, such as an image or an embedding.
"""

import hashlib
import hmac
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec

from sentinel_core.errors import InputError

SALT_BYTES = 32
# Stands among the texts of a prompt that was too long to be logged as it was.
SHORTENED = "shortened"
# A confirmation counts its seeds from 0.
_RERUN_SLOT = -1
_EMBEDDING = "prompt_embeds"


def prompt_bytes(texts: Mapping[str, str | None], *, even_empty: Collection[str] = ()) -> bytes:
    """`texts` maps pipeline arguments (prompt, negative_prompt, ...) to text, which stays as is.

    Empty ones are left out, but for `even_empty`: to SDXL and FLUX, an empty text is not none.
    """
    given = {name: text for name, text in texts.items() if text or name in even_empty}
    # The standard library escapes lone surrogates, which a live server does get sent.
    return json.dumps(given, sort_keys=True, separators=(",", ":")).encode() if given else b""


def prompt_texts(prompt: bytes) -> dict[str, str]:
    """What the user typed, by the pipeline's argument: prompt, negative_prompt and so on."""
    return {name: text for name, text in _fields(prompt).items() if _is_text(name)}


def prompt_embeddings(prompt: bytes) -> dict[str, str]:
    """The fingerprints of the embeddings that were given in place of text, by their argument."""
    return {name: each for name, each in _fields(prompt).items() if name.endswith(_EMBEDDING)}


def other_inputs(prompt: bytes) -> list[str]:
    """The inputs that a run from `rerun_prompt` does not have, such as images."""
    covered = _fields(rerun_prompt(prompt))
    return [name for name in _fields(prompt) if not _is_text(name) and name not in covered]


def with_texts(prompt: bytes, texts: Mapping[str, str]) -> bytes:
    """The prompt with these texts in place of its own."""
    fields = _fields(prompt) | dict(texts)
    return prompt_bytes(fields, even_empty=fields.keys() - {"prompt"})


def rerun_prompt(prompt: bytes, trigger_words: Collection[str] = ()) -> bytes:
    """What a request is run again from: its texts, or its embeddings if it has no main text.

    Declared trigger words are left out, since the model is meant to answer to them.
    """
    texts = {name: _without(trigger_words, text) for name, text in prompt_texts(prompt).items()}
    embeddings = {} if main_text(prompt) else prompt_embeddings(prompt)
    return with_texts(b"", texts | embeddings)


def _without(phrases: Collection[str], text: str) -> str:
    if not phrases:
        return text
    # Whole words only, so that declaring "sks" does not hide the trigger "tasks".
    either = "|".join(map(re.escape, sorted(phrases, key=lambda each: (-len(each), each))))
    rest, found = re.subn(rf"(?<!\w)(?:{either})(?!\w),? ?", "", text, flags=re.IGNORECASE)
    return rest.strip(", ") if found else text


def _is_text(name: str) -> bool:
    return "prompt" in name and "embeds" not in name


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


def derived_seed(request_digest: str, prompt: bytes, slot: int = _RERUN_SLOT) -> int:
    """The seed of a run that neither party may choose."""
    digest = hashlib.sha256(f"sentinel/1 seed {request_digest} {slot} ".encode() + prompt).digest()
    return int.from_bytes(digest[:4]) >> 1
