"""Turns a pipeline of any class into one that draws from a prompt alone."""

import copy
import inspect
import re
from typing import Any

import torch

from sentinel_diffusion.extras import controls, denoisers
from sentinel_diffusion.settings import call_signature, sides

_PICTURES = ("image", "control_image", "mask_image")
_OFFLOAD_STATE = ("_all_hooks", "_offload_device", "_offload_gpu_id")


def text_to_image(pipe: Any) -> Any:
    """A pipeline of its own around the same weights. It may still need `blank_inputs`."""
    kind = _plain_class(pipe)
    scheduler = copy.deepcopy(pipe.scheduler)
    if kind is None:
        own = copy.copy(pipe)
    else:
        known = dict(pipe.config) | pipe.components | {"scheduler": copy.deepcopy(scheduler)}
        parameters = inspect.signature(kind).parameters
        required = {name: None for name, each in parameters.items() if each.default is each.empty}
        own = kind(**required | {name: known[name] for name in parameters.keys() & known})
        own.register_to_config(_name_or_path=pipe.name_or_path)
        # With these, the end of its runs takes offloaded networks off the device again.
        vars(own).update({name: vars(pipe)[name] for name in _OFFLOAD_STATE if name in vars(pipe)})
    # Some constructors amend the scheduler that they are given.
    own.scheduler = scheduler
    own.set_progress_bar_config(disable=True)
    return own


def blank_inputs(pipe: Any, images: int, size: tuple[int, int] | None) -> dict[str, torch.Tensor]:
    """For a network that cannot do without a picture: grey ones, all of which is to be redrawn."""
    if not needs_picture(pipe):
        return {}
    if size is None:
        latent = getattr(pipe, "default_sample_size", None) or denoisers(pipe)[0].config.sample_size
        height, width = (side * pipe.vae_scale_factor for side in sides(latent))
        size = (height, width)
    return {
        name: torch.ones(images, 1, *size)
        if "mask" in name
        else torch.full((images, 3, *size), 0.5)
        for name in _pictures(pipe)
    }


def needs_picture(pipe: Any) -> bool:
    if not _pictures(pipe):
        return False
    from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING as plain

    return _reads_picture(pipe) or type(pipe) not in plain.values()


def _pictures(pipe: Any) -> list[str]:
    return [name for name in _PICTURES if name in call_signature(pipe).parameters]


def _reads_picture(pipe: Any) -> bool:
    """A refiner has no text-to-image class, and an inpainting network has channels for a mask."""
    configs = [each.config for each in denoisers(pipe)]
    return bool(pipe.config.get("requires_aesthetics_score")) or any(
        each.get("in_channels", 0) > (each.get("out_channels") or each.get("in_channels", 0))
        for each in configs
    )


def _plain_class(pipe: Any) -> Any:
    """The family's class without a ControlNet, and for text alone if it can be. Else None."""
    if not (_pictures(pipe) or controls(pipe)):
        return None
    # It loads every family, which takes seconds.
    from diffusers.pipelines import auto_pipeline as auto

    tasks = (
        auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
        auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
        auto.AUTO_INPAINT_PIPELINES_MAPPING,
    )
    families = {kind: family for task in tasks for family, kind in task.items()}
    if _reads_picture(pipe):
        wanted = tasks[2] if "mask_image" in _pictures(pipe) else tasks[1]
    else:
        wanted = tasks[0]
    for kind in type(pipe).__mro__:
        if kind in families:
            return wanted.get(re.sub(r"-(controlnet|union|pag)\b", "", families[kind]))
    if "adapter" in controls(pipe):
        return wanted[
            "stable-diffusion-xl" if "text_encoder_2" in vars(pipe) else "stable-diffusion"
        ]
    return None
