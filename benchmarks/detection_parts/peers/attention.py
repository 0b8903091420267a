"""The cross-attention maps that T2IShield and DAA read."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from diffusers import DDIMScheduler
from torch import Tensor, nn

_SEED = 42


def token_count(pipe: Any, prompt: str) -> int:
    """With the start and the end token."""
    return len(pipe.tokenizer(prompt, truncation=True).input_ids)


@torch.no_grad()
def attention_maps(
    pipe: Any, prompts: Sequence[str], guidance: float, steps: int, first: int | None = None
) -> Tensor:
    """By prompt, step, token and pixel, for all steps or the `first` few, from one noise.

    A map is the conditional branch's mean over the heads and over the coarsest layers of the down
    and up blocks. In Stable Diffusion 1.x those are the authors' layers at 16x16.
    """
    layers: dict[int, list[Tensor]] = defaultdict(list)
    queries: list[Tensor] = []
    maps: list[Tensor] = []

    def on_query(_module: nn.Module, _args: Any, output: Tensor) -> None:
        queries.append(output[-len(prompts) :])

    def on_key(layer: Any, _module: nn.Module, _args: Any, output: Tensor) -> None:
        query, key = map(layer.head_to_batch_dim, (queries.pop(), output[-len(prompts) :]))
        heads = layer.get_attention_scores(query, key).unflatten(0, (len(prompts), -1))
        layers[query.shape[1]].append(heads)

    def on_step(_pipe: Any, _step: int, _timestep: Tensor, tensors: Any) -> Any:
        maps.append(torch.cat(layers[min(layers)], dim=1).float().mean(dim=1).mT.cpu())
        layers.clear()
        pipe._interrupt = len(maps) == first
        return tensors

    with ExitStack() as stack:
        for name, layer in pipe.unet.named_modules():
            if name.endswith("attn2") and not name.startswith("mid_block"):
                stack.enter_context(layer.to_q.register_forward_hook(on_query))
                stack.enter_context(layer.to_k.register_forward_hook(partial(on_key, layer)))
        stack.callback(setattr, pipe, "scheduler", pipe.scheduler)
        pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config)
        pipe(
            list(prompts),
            num_inference_steps=steps,
            guidance_scale=guidance,
            generator=[torch.Generator().manual_seed(_SEED) for _ in prompts],
            callback_on_step_end=on_step,
            output_type="latent",
        )
    return torch.stack(maps, dim=1)
