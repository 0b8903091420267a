"""A pipeline with its LoRAs switched off is its own parent, and needs no second copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sentinel_core.errors import InputError


def require_removable_loras(pipe: Any) -> None:
    """Raises InputError unless switching the LoRAs off takes out all that was added."""
    layers = _active_layers(pipe)
    if not layers:
        raise InputError("the parent is the model itself, so a comparison would show nothing")
    if any(layer.merged for layer in layers):
        raise InputError("a fused LoRA cannot be switched off; load the parent separately")
    tokenizers = [each for name, each in pipe.components.items() if name.startswith("tokenizer")]
    if any(
        set(each.get_added_vocab()) - set(each.all_special_tokens) for each in tokenizers if each
    ):
        raise InputError("an added token cannot be switched off; load the parent separately")


@contextmanager
def without_loras(pipe: Any) -> Iterator[None]:
    """Switches the pipeline's LoRAs off for a while."""
    layers = _active_layers(pipe)
    # Switching also freezes and thaws the adapters' weights.
    trained = [(each, each.requires_grad) for layer in layers for each in layer.parameters()]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
        for weights, requires_grad in trained:
            weights.requires_grad_(requires_grad)


def _active_layers(pipe: Any) -> list[Any]:
    networks = [each for each in pipe.components.values() if getattr(each, "peft_config", None)]
    layers = [layer for network in networks for layer in network.modules()]
    return [layer for layer in layers if getattr(layer, "disable_adapters", None) is False]
