"""Makes the pipeline of one model from a loaded base, which stays as it is."""

from collections.abc import Sequence
from typing import Any

from provider_client.diffusion.loading import failing_as
from provider_client.diffusion.text_to_image import text_to_image
from sentinel_diffusion.digest import Snapshot
from sentinel_diffusion.identity.adapter import Adapter
from sentinel_diffusion.identity.twin import attach, bare_twin


def serves_as(snapshot: Snapshot, adapters: Sequence[str]) -> bool:
    """Whether a pipeline already has just these adapters, at scale 1, and no IP-Adapter."""
    plain = not snapshot.scales and "ip_adapter" not in snapshot.other_inputs
    return plain and snapshot.parts.adapters == tuple(adapters)


def with_adapters(pipe: Any, adapters: Sequence[Adapter], *, own_weights: bool = False) -> Any:
    """A pipeline with networks of its own around the same base weights, or around copies."""
    with failing_as("cannot rebuild the model from its base and adapters"):
        twin = text_to_image(pipe)
        components = bare_twin(twin.components, own_weights=own_weights)
        attach(components, adapters)
        vars(twin).update(components, _all_hooks=[])
        if device := getattr(pipe, "_offload_device", None):
            if getattr(pipe, "_all_hooks", None):
                twin.enable_model_cpu_offload(device=device)
            else:
                twin.enable_sequential_cpu_offload(device=device)
    return twin
