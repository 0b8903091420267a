"""The inspection enclave's scan, on the provider's own machine. Nothing is sent."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from provider_client.provider import Provider
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.documents.scan import ReversedTrigger, ScanResult, ScanSettings
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.progress import Progress, silently

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model


@dataclass(frozen=True)
class LocalScan:
    """A `suspect` scan has a trigger. `guarded` says that it is now in the provider's ledger."""

    result: ScanResult
    model_digest: str
    trigger: ReversedTrigger | None
    picture: Path | None
    guarded: bool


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
    """`model` is a hub name, a folder or a loaded pipeline. With a `provider`, the guard works."""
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
    """With an `inspect` request's settings, seed and scheduler, as the enclave would run it."""
    from sentinel_diffusion.schedule import scheduler_of

    asked = provider.open_request(request)
    order = asked.inspection
    if not (order and order.scan and order.profile.sampler):
        raise InputError(f"{request} asks for no scan; give an `inspect` request that does")
    loaded = provider.models.requested_model(asked, model, device)
    loaded.pipe.scheduler = scheduler_of(order.profile.sampler)
    shape = order.profile.shape
    return _scan(loaded, order.scan, order.seed("scan"), provider, picture, progress, shape)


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

    try:
        result, trigger = scan(model.pipe, settings, seed=seed, shape=shape, progress=progress)
    except torch.OutOfMemoryError:
        raise InputError("out of device memory; scan in half precision or on the CPU") from None
    if trigger is None:
        return LocalScan(result, model.digest, None, None, guarded=False)
    if provider:
        provider.ledger.store_trigger(trigger, model.digest, unet_fingerprint(model.pipe))
    path = Path(picture) if picture else None
    if path:
        write_atomically(path, [trigger.picture], private=True)
    return LocalScan(result, model.digest, trigger, path, guarded=provider is not None)
