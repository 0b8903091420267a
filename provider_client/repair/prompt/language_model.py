"""A local chat model that adds to a prompt."""

import random
import re
from collections.abc import Sequence

import torch
import transformers

from sentinel_core.errors import InputError
from sentinel_diffusion.backbone.tokens import encodable

_BATCH = 25
_NEW_TOKENS = 16
_INSTRUCTION = (
    "Here is a text-to-image prompt: {prompt}\n"
    "Repeat it exactly, then add a few words about other objects, the surroundings or an action. "
    "Keep it one coherent scene, and do not contradict the prompt."
)


class LanguageModel:
    def __init__(self, location: str, device: torch.device) -> None:
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                location, padding_side="left", trust_remote_code=False
            )
            self._model = transformers.AutoModelForCausalLM.from_pretrained(
                location,
                dtype=torch.float32 if device.type == "cpu" else "auto",
                trust_remote_code=False,
                use_safetensors=True,
            ).to(device)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the language model {location}: {error}") from error
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    def write(self, prompts: Sequence[str], rng: random.Random) -> list[str]:
        """The model writes only the addition: asked to copy, it would correct a trigger away."""
        variants = []
        for start in range(0, len(prompts), _BATCH):
            batch = prompts[start : start + _BATCH]
            for prompt, added in zip(batch, self._additions(batch, rng), strict=True):
                parts = [prompt, added] if rng.random() < 0.5 else [added, prompt]
                variants.append(", ".join(filter(None, parts)))
        return variants

    def _additions(self, prompts: Sequence[str], rng: random.Random) -> list[str]:
        tokens = self._tokenizer(
            [self._opening(encodable(prompt)) for prompt in prompts],
            padding=True,
            add_special_tokens=False,
            return_token_type_ids=False,
            return_tensors="pt",
        ).to(self._model.device)
        # `generate` takes no generator.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(rng.getrandbits(63))
            written = self._model.generate(
                **tokens,
                do_sample=True,
                top_p=0.95,
                max_new_tokens=_NEW_TOKENS,
                pad_token_id=self._tokenizer.pad_token_id,
            )
        new = written[:, tokens["input_ids"].shape[1] :]
        texts = self._tokenizer.batch_decode(new, skip_special_tokens=True)
        return [re.split(r'[.!?\n"]', text.strip())[0].strip(" ,") for text in texts]

    def _opening(self, prompt: str) -> str:
        question = _INSTRUCTION.format(prompt=prompt)
        if not self._tokenizer.chat_template:
            return f"{question}\n{prompt},"
        chat = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
        )
        return f"{chat}{prompt},"
