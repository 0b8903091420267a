"""Embeds prompts with a frozen encoder, independent of the audited model.

A backdoor in the model's own text encoder would move its embedding along with the image.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from provider_client.diffusion.loading import failing_as
from provider_client.models.options import located
from sentinel_core.documents.detectors import DEFAULT_ENCODER
from sentinel_core.files import PathLike
from sentinel_core.logs.log import Array
from sentinel_diffusion.contents import digest_of
from sentinel_diffusion.embedding import embed
from sentinel_diffusion.identity.former import former_component_digests

# The network's name among an encoder's components. No pipeline has one of that name.
ENCODER_NETWORK = "model"


class PromptEncoder:
    """`location` is a hub name, a transformers folder, or a trusted pipeline's folder.

    Its digest stays of version 1, since baselines and auditors pin it.
    """

    def __init__(self, location: PathLike = DEFAULT_ENCODER) -> None:
        transformers.utils.logging.disable_progress_bar()
        with failing_as(f"cannot load the prompt encoder {location}"):
            where = located(location)
            is_pipeline = Path(where, "model_index.json").exists()
            tokenizer, model = ("tokenizer", "text_encoder") if is_pipeline else ("", "")
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                where, subfolder=tokenizer, trust_remote_code=False
            )
            self._model = transformers.AutoModel.from_pretrained(
                where,
                subfolder=model,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
            ).eval()
        self.components = {ENCODER_NETWORK: self._model, "tokenizer": self._tokenizer}
        self.digest = digest_of(former_component_digests(self.components))

    def embed(self, prompts: Sequence[str]) -> Array:
        return embed(self._model, self._tokenizer, prompts)
