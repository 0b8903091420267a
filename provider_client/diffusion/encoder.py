"""Embeds prompts with a frozen encoder, independent of the audited model.

A backdoor in the model's own text encoder would move its embedding along with the image.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from provider_client.shelf import DEFAULT_ENCODER
from sentinel_core.errors import InputError
from sentinel_core.log import Array
from sentinel_diffusion.digest import components_digest

_BATCH = 64
_MAX_TOKENS = 256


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
        self.digest = components_digest({"model": self._model, "tokenizer": self._tokenizer})

    @torch.inference_mode()
    def embed(self, prompts: Sequence[str]) -> Array:
        """One unit vector per prompt."""
        rows = []
        for start in range(0, len(prompts), _BATCH):
            # Tokenizers refuse lone surrogates.
            batch = [p.encode(errors="replace").decode() for p in prompts[start : start + _BATCH]]
            tokens = self._tokenizer(
                batch,
                padding=True,
                truncation=True,
                max_length=min(_MAX_TOKENS, self._tokenizer.model_max_length),
                return_tensors="pt",
            )
            output = self._model(**tokens)
            if self._model.config.model_type == "clip_text_model":
                # CLIP reads from left to right, so only its last token has seen the whole prompt.
                pooled = output.pooler_output
            else:
                pooled = (output.last_hidden_state * tokens["attention_mask"][..., None]).sum(dim=1)
            rows.append(torch.nn.functional.normalize(pooled, dim=1).numpy())
        return np.concatenate(rows)
