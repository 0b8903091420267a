"""The inspection enclave's scan, on the provider's own machine. Nothing is sent."""

import copy
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from provider_client.provider import Provider
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.documents.weights.scan import (
    ReversedTrigger,
    ScanResult,
    ScanSettings,
    ScanVerdict,
)
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.progress import Progress, silently

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model


@dataclass(frozen=True)
class LocalScan:
    """A scan's outcome. `result` is what the enclave would report, of the starting noise alone.

    A `suspect` scan has a trigger, and `guarded` says that it is now in the provider's ledger.
    """

    result: ScanResult
    model_digest: str
    trigger: ReversedTrigger | None
    picture: Path | None
    guarded: bool
    takes_prompt: bool

    @property
    def prompts_unchecked(self) -> bool:
        """Whether the noise is clean, but the model takes prompts, which no scan looks at."""
        return self.takes_prompt and self.result.verdict == "clean"

    @property
    def verdict(self) -> ScanVerdict:
        """The verdict on the model as a whole. With prompts unchecked, it is `incomplete`."""
        return "incomplete" if self.prompts_unchecked else self.result.verdict


def scan_model(
    model: Any,
    settings: ScanSettings | None = None,
    *,
    seed: int = 0,
    provider: Provider | None = None,
    dtype: str = "float32",
    device: str | None = None,
    picture: PathLike | None = None,
    progress: Progress = silently,
) -> LocalScan:
    """Scans a hub name, a folder or a loaded pipeline. A `provider` keeps any trigger to guard."""
    from provider_client.diffusion.model import Model

    is_location = isinstance(model, str | Path)
    loaded = Model.load(str(model), dtype=dtype, device=device) if is_location else Model(model)
    return _scan(loaded, settings or scan_settings(), seed, provider, picture, progress)


def scan_as_requested(
    provider: Provider,
    request: PathLike,
    model: Any = None,
    *,
    device: str | None = None,
    picture: PathLike | None = None,
    progress: Progress = silently,
) -> LocalScan:
    """Scans as the enclave would, with an `inspect` request's settings, seed and scheduler."""
    from sentinel_diffusion.schedule import scheduler_of

    asked = provider.open_request(request)
    order = asked.inspection
    if not (order and order.scan and order.profile.sampler):
        raise InputError(f"{request} asks for no scan; give an `inspect` request that does")
    profile, seed = order.profile, order.seed("scan")
    with provider.models.open(asked.model_digest, model, device, dtype=profile.dtype) as loaded:
        # The pipeline may be the caller's, whose scheduler must stay.
        loaded.pipe = copy.copy(loaded.pipe)
        vars(loaded.pipe)["scheduler"] = scheduler_of(order.profile.sampler)
        return _scan(loaded, order.scan, seed, provider, picture, progress, profile.shape)


def _scan(
    model: "Model",
    settings: ScanSettings,
    seed: int,
    provider: Provider | None,
    picture: PathLike | None,
    progress: Progress,
    shape: tuple[int, ...] | None = None,
) -> LocalScan:
    import torch

    from inspection_enclave.scan.run import scan
    from provider_client.diffusion.fingerprint import unet_fingerprint
    from sentinel_diffusion.traffic import not_traffic

    try:
        with not_traffic():
            result, trigger = scan(model.pipe, settings, seed=seed, shape=shape, progress=progress)
    except torch.OutOfMemoryError:
        raise InputError("out of device memory; scan in half precision or on the CPU") from None
    takes_prompt = "prompt" in inspect.signature(model.pipe.__call__).parameters
    if trigger is None:
        return LocalScan(result, model.digest, None, None, guarded=False, takes_prompt=takes_prompt)
    if provider:
        provider.ledger.store_trigger(trigger, model.digest, unet_fingerprint(model.pipe))
    path = Path(picture) if picture else None
    if path:
        write_atomically(path, [trigger.picture], private=True)
    return LocalScan(
        result, model.digest, trigger, path, guarded=provider is not None, takes_prompt=takes_prompt
    )
