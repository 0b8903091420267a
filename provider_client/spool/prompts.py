"""The prompt bytes of a user's request, whatever its length."""

from collections.abc import Mapping

from sentinel_core.limits import LIMITS
from sentinel_core.logs.prompt import SHORTENED, prompt_bytes

# Far more than any text encoder reads.
_KEPT_CHARACTERS = 4096


def bounded_prompt(texts: Mapping[str, str]) -> bytes:
    """A user's padding must neither stop an audit nor put a trigger beyond confirmation."""
    even_empty = texts.keys() - {"prompt"}
    prompt, characters = prompt_bytes(texts, even_empty=even_empty), _KEPT_CHARACTERS
    # One character can take twelve bytes.
    while len(prompt) > LIMITS.prompt_bytes and characters:
        kept = {name: " ".join(text.split())[:characters] for name, text in texts.items()}
        prompt = prompt_bytes(kept | {SHORTENED: "yes"}, even_empty=even_empty)
        characters //= 2
    return prompt
