"""The model store under its earlier interface, for callers that have not moved to `open` yet."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from provider_client import models
from provider_client.ledger import ModelLocation, ProviderLedger
from provider_client.models.options import LoadOptions, is_location, lasting
from sentinel_core.documents.request import Request
from sentinel_core.errors import InputError

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model


class ModelStore(models.ModelStore):
    def __init__(self, ledger: ProviderLedger) -> None:
        super().__init__(ledger._database._path.parent, ledger)

    def load_model(
        self, model: Any, options: Any = None, device: str | None = None, lora: Any = None
    ) -> "Model":
        if not isinstance(options, LoadOptions):
            options = LoadOptions(dtype=options or None, loras=(str(lora),) if lora else ())
        return super().load_model(model, options, device)

    def knows(self, digest: str) -> bool:
        return self.can_open(digest)

    def location(self, request: Request, model: str | Path | None) -> ModelLocation:
        known = self._ledger.model_location(request.model_digest)
        if source := self.source(request.model_digest):
            known = ModelLocation(source.location, source.options.dtype or "float32")
        if model is None:
            if known is None:
                raise InputError("this model's location is not on record; name it with --model")
            return known
        return replace(
            known or ModelLocation("", request.profiles[0].dtype), location=lasting(model)
        )

    def requested_model(self, request: Request, model: Any, device: str | None) -> "Model":
        dtype = request.profiles[0].dtype if is_location(model) else None
        with self.open(request.model_digest, model, device, dtype=dtype) as opened:
            return opened
