"""What a loaded pipeline says of where it came from, and the class to load it as."""

import re
from pathlib import Path
from typing import Any

import diffusers

from provider_client.models.options import LoadOptions, Origin, Source, lasting
from sentinel_diffusion.digest import DENOISERS, Snapshot

# diffusers names a pipeline after its family, and then after its further networks and its task.
_CONTROLS = re.compile("ControlNet(Union)?|Adapter|(?<=Inpaint)ing")


def loadable_class(kind: type) -> Any:
    """The class of diffusers for the same task, without a ControlNet or a T2I-Adapter."""
    for each in kind.__mro__:
        if each.__module__.startswith("diffusers.") and hasattr(diffusers, each.__name__):
            stock = getattr(diffusers, each.__name__)
            return getattr(diffusers, _CONTROLS.sub("", each.__name__), stock)
    return kind


class Served:
    """Is made before a call. Only `sources` looks at the disk."""

    def __init__(self, pipe: Any, snapshot: Snapshot) -> None:
        self._name = str(getattr(pipe, "name_or_path", None) or "")
        self._kind, self._offload = type(pipe), bool(getattr(pipe, "_offload_device", None))
        self._origins = {
            name: Origin(each.origin, str(each.dtype).removeprefix("torch."))
            for name, each in snapshot.networks.items()
        }

    def sources(self) -> list[Source]:
        denoiser = next((self._origins[name] for name in DENOISERS if name in self._origins), None)
        if denoiser is None:
            return []
        options = LoadOptions(
            dtype=denoiser.dtype,
            pipeline=loadable_class(self._kind).__name__,
            offload=self._offload,
        )
        origins = {
            name: Origin(lasting(each.location), each.dtype)
            for name, each in self._origins.items()
            if each.location
        }
        # For a hub name, this is the very revision in the cache. And a pipeline that was put
        # together from components has no name of its own.
        above = Path(denoiser.location).parent
        folders = [above] if denoiser.location and (above / "model_index.json").exists() else []
        # A folder that has been removed since must not pass for a hub name.
        name = above if Path(self._name) == above else self._name
        locations = dict.fromkeys(lasting(each) for each in (self._name and name, *folders) if each)
        return [Source(location, options, origins) for location in locations]
