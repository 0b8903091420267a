"""Embeds prompts with a frozen encoder, independent of the audited model.

A backdoor in the model's own text encoder would move its embedding along with the image.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from sentinel_core.documents.detectors import DEFAULT_ENCODER
from sentinel_core.errors import InputError
from sentinel_core.logs.log import Array
from sentinel_diffusion.digest import components_digest
from sentinel_diffusion.embedding import embed


class PromptEncoder:
    """`location` is a hub name, a transformers folder, or a trusted pipeline's folder."""

    def __init__(self, location: str = DEFAULT_ENCODER) -> None:
        transformers.utils.logging.disable_progress_bar()
        is_pipeline = Path(location, "model_index.json").exists()
        tokenizer, model = ("tokenizer", "text_encoder") if is_pipeline else ("", "")
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                location, subfolder=tokenizer, trust_remote_code=False
            )
            self._model = transformers.AutoModel.from_pretrained(
                location, subfolder=model, dtype=torch.float32, trust_remote_code=False
            ).eval()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the prompt encoder {location}: {error}") from error
        self.components = {"model": self._model, "tokenizer": self._tokenizer}
        self.digest = components_digest(self.components)

    def embed(self, prompts: Sequence[str]) -> Array:
        return embed(self._model, self._tokenizer, prompts)
