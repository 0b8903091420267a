"""What a model's makers say of it: its parent, and the words that call a LoRA."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from provider_client.models.options import is_hub_name, is_location, lasting

# Stated on purpose. Tag frequencies are not used: common tags would be cut from every prompt.
_TRIGGER_KEYS = ("modelspec.trigger_phrase", "trigger_words", "trigger_word")


def suggested_parent(model: Any) -> str | None:
    """The one hub name that the model's card gives as its `base_model`. It is only a claim."""
    from huggingface_hub import hf_hub_download, metadata_load

    location = model if is_location(model) else model.name_or_path
    if not location:
        return None
    try:
        where = lasting(location)
        card = hf_hub_download(where, "README.md") if is_hub_name(where) else f"{where}/README.md"
        stated = (metadata_load(card) or {}).get("base_model")
    except Exception:  # A card that is missing or unreadable suggests nothing.
        return None
    names: list[Any] = stated if isinstance(stated, list) else [stated]
    # Training scripts write their own machine's paths there, and a merge has several parents.
    return names[0] if len(names) == 1 and is_hub_name(names[0]) else None


def stated_trigger_words(lora: Path) -> list[str]:
    """From the file's metadata, as a JSON list or with commas between them."""
    with safe_open(lora, "numpy") as file:
        metadata = file.metadata() or {}
    words = []
    for text in (metadata[key] for key in _TRIGGER_KEYS if key in metadata):
        listed = text.split(",")
        if text.startswith("["):
            with suppress(ValueError):
                listed = json.loads(text)
        words += [each.strip() for each in listed if isinstance(each, str)]
    return sorted(set(words) - {""})
