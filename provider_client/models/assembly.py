"""Makes the pipeline of one model from a loaded base, which stays as it is."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from provider_client.diffusion.loading import failing_as
from provider_client.models.served import prompt_class
from sentinel_diffusion.digest import Snapshot
from sentinel_diffusion.identity.adapter import Adapter
from sentinel_diffusion.identity.twin import attach, bare_twin

_OFFLOAD_STATE = ("_all_hooks", "_offload_device", "_offload_gpu_id")


def serves_as(snapshot: Snapshot, adapters: Sequence[str]) -> bool:
    """Whether a pipeline already has just these adapters, at scale 1, and no IP-Adapter."""
    plain = not snapshot.scales and "ip_adapter" not in snapshot.other_inputs
    return plain and snapshot.parts.adapters == tuple(adapters)


def for_prompts(pipe: Any) -> Any:
    """The pipeline, or one around the same networks that needs nothing but a prompt."""
    if _runs_prompts(pipe):
        return pipe
    own = _around(pipe, _components(pipe))
    # With these, the end of its runs takes offloaded networks off the device again.
    vars(own).update({name: vars(pipe)[name] for name in _OFFLOAD_STATE if name in vars(pipe)})
    return own


def with_adapters(pipe: Any, adapters: Sequence[Adapter], *, own_weights: bool = False) -> Any:
    """A pipeline with networks of its own around the same base weights, or around copies."""
    with failing_as("cannot rebuild the model from its base and adapters"):
        components = bare_twin(_components(pipe), own_weights=own_weights)
        attach(components, adapters)
        twin = _around(pipe, components)
        if device := getattr(pipe, "_offload_device", None):
            if getattr(pipe, "_all_hooks", None):
                twin.enable_model_cpu_offload(device=device)
            else:
                twin.enable_sequential_cpu_offload(device=device)
    return twin


def _runs_prompts(pipe: Any) -> bool:
    return isinstance(pipe, prompt_class(type(pipe)))


def _components(pipe: Any) -> dict[str, Any]:
    if _runs_prompts(pipe):
        return dict(pipe.components)
    taken = inspect.signature(prompt_class(type(pipe))).parameters
    return {name: each for name, each in pipe.components.items() if name in taken}


def _around(pipe: Any, components: Mapping[str, Any]) -> Any:
    if _runs_prompts(pipe):
        twin = copy.copy(pipe)
        vars(twin).update(components, _all_hooks=[])
        return twin
    kind = prompt_class(type(pipe))
    taken = inspect.signature(kind).parameters
    absent = {name: None for name, each in taken.items() if each.default is each.empty}
    settings = {name: each for name, each in pipe.config.items() if name in taken}
    # Some pipelines amend the scheduler that they are given.
    return kind(
        **absent | settings | dict(components) | {"scheduler": copy.deepcopy(pipe.scheduler)}
    )
