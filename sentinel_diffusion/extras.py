"""What a server can switch on in a pipeline to change what it draws, without a call showing it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from sentinel_diffusion.contents import uncompiled
from sentinel_diffusion.traffic import not_traffic

_DENOISERS = ("unet", "transformer", "transformer_2", "decoder", "prior")
_CONTROLS = ("controlnet", "adapter")
_FREEU = ("s1", "s2", "b1", "b2")
# In the names of diffusers' hooks that reuse or skip work.
_SHORTCUTS = ("cache", "fbc_", "broadcast", "skip")


def denoisers(pipe: Any) -> list[Any]:
    """As the pipeline holds them, which may be compiled."""
    found = (vars(pipe).get(name) for name in _DENOISERS)
    return [each for each in found if isinstance(each, torch.nn.Module)]


def controls(pipe: Any) -> dict[str, Any]:
    """ControlNets and T2I-Adapters, by the component's name."""
    return {name: vars(pipe)[name] for name in _CONTROLS if vars(pipe).get(name) is not None}


def active_extras(pipe: Any) -> dict[str, list[float]]:
    """Each one's name, and the numbers that it is set to. LoRAs belong to the model's identity."""
    extras: dict[str, list[float]] = {name: [] for name in controls(pipe)}
    for denoiser in map(uncompiled, denoisers(pipe)):
        if freeu := _freeu(denoiser):
            extras["freeu"] = freeu
        if _image_projection(denoiser):
            scales = [getattr(each, "scale", []) for each in _processors(denoiser).values()]
            extras["ip_adapter"] = sorted(set(_numbers(scales)))
        if _takes_shortcuts(denoiser):
            extras["step_cache"] = []
    return extras


@contextmanager
def without_extras(pipe: Any) -> Iterator[None]:
    """For our own runs: no FreeU, IP-Adapter or step cache, LoRAs at scale 1, and no capture.

    The networks are changed in place and put back, so nothing may serve from them meanwhile.
    """
    with not_traffic(), ExitStack() as undo:
        networks: list[Any] = [uncompiled(each) for each in denoisers(pipe)]
        for denoiser in networks:
            if freeu := _freeu(denoiser):
                denoiser.disable_freeu()
                undo.callback(denoiser.enable_freeu, *freeu)
            if projection := _image_projection(denoiser):
                _set_ip_adapter_aside(denoiser, projection, undo)
            if cache := getattr(denoiser, "_cache_config", None):
                denoiser.disable_cache()
                undo.callback(denoiser.enable_cache, cache)
        for layer in _lora_layers(pipe):
            undo.callback(layer.scaling.update, dict(layer.scaling))
            # A fused LoRA's scale is in the weights, which must stay as they are.
            for name in layer.scaling.keys() - set(layer.merged_adapters):
                layer.set_scale(name, 1.0 if layer.scaling[name] else 0.0)
        yield


def _freeu(denoiser: Any) -> list[float]:
    block = next(iter(denoiser._modules.get("up_blocks") or ()), None)
    values = [getattr(block, name, None) for name in _FREEU]
    return _numbers(values) if all(values) else []


def _image_projection(denoiser: Any) -> str | None:
    """The name of the layer through which an IP-Adapter's image comes in."""
    names = ("encoder_hid_proj", "image_proj")
    return next((n for n in names if "IPAdapter" in type(denoiser._modules.get(n)).__name__), None)


def _processors(denoiser: Any) -> dict[str, Any]:
    processors = denoiser.attn_processors.items()
    return {name: each for name, each in processors if "IPAdapter" in type(each).__name__}


def _set_ip_adapter_aside(denoiser: Any, projection: str, undo: ExitStack) -> None:
    from diffusers.models import attention_processor
    from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

    family = type(denoiser).__name__
    plain = attention_processor.AttnProcessor2_0
    plain = attention_processor.JointAttnProcessor2_0 if family.startswith("SD3") else plain
    plain = FluxAttnProcessor if family.startswith("Flux") else plain
    loaded = denoiser.attn_processors
    undo.callback(denoiser.set_attn_processor, dict(loaded))
    denoiser.set_attn_processor(loaded | {name: plain() for name in _processors(denoiser)})
    undo.callback(setattr, denoiser, projection, getattr(denoiser, projection))
    setattr(denoiser, projection, None)


def _takes_shortcuts(denoiser: Any) -> bool:
    """Step caches hook the denoiser or its blocks. Token merging leaves a note on it."""
    lists: list[Any] = [
        each for each in denoiser.children() if isinstance(each, torch.nn.ModuleList)
    ]
    registries = (
        vars(layer).get("_diffusers_hook") for blocks in [[denoiser], *lists] for layer in blocks
    )
    hooks = " ".join(name for each in registries if each for name in each.hooks)
    own = vars(denoiser)
    return bool(own.get("_cache_config") or own.get("_tome_info")) or any(
        word in hooks for word in _SHORTCUTS
    )


def _lora_layers(pipe: Any) -> list[Any]:
    tuned = [each for each in vars(pipe).values() if isinstance(each, torch.nn.Module)]
    layers = (layer for each in tuned if hasattr(each, "peft_config") for layer in each.modules())
    return [layer for layer in layers if "scaling" in vars(layer) and hasattr(layer, "set_scale")]


def _numbers(value: Any) -> list[float]:
    if isinstance(value, list | tuple):
        return [number for each in value for number in _numbers(each)]
    return [float(value)]
