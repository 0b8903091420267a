"""Finds the models and prompt encoders that requests name by their digest."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from provider_client.ledger import ModelLocation, ProviderLedger
from sentinel_core.documents.request import Request
from sentinel_core.errors import InputError

if TYPE_CHECKING:
    from provider_client.diffusion.encoder import PromptEncoder
    from provider_client.diffusion.model import Model


class ModelStore:
    """Loading happens here and no earlier, so that a provider who imports logs needs no torch."""

    def __init__(self, ledger: ProviderLedger) -> None:
        self._ledger = ledger
        self._encoders: dict[str, PromptEncoder] = {}

    def load_model(
        self, model: Any, dtype: str, device: str | None, lora: str | Path | None = None
    ) -> "Model":
        from provider_client.diffusion.model import Model

        if not isinstance(model, str | Path):
            return Model(model)
        where = ModelLocation(_lasting(model), dtype, _lasting(lora) if lora else None)
        loaded = Model.load(where.location, dtype=dtype, device=device, lora=where.lora)
        self._ledger.remember_model(loaded.digest, where)
        return loaded

    def knows(self, digest: str) -> bool:
        return self._ledger.model_location(digest) is not None

    def location(self, request: Request, model: str | Path | None) -> ModelLocation:
        """Where the request's model is: at `model`, or else where it was last loaded from."""
        known = self._ledger.model_location(request.model_digest)
        if model is None:
            if known is None:
                raise InputError("this model's location is not on record; name it with --model")
            return known
        known = known or ModelLocation("", request.profiles[0].dtype)
        return replace(known, location=_lasting(model))

    def requested_model(self, request: Request, model: Any, device: str | None) -> "Model":
        if model is None or isinstance(model, str | Path):
            where = self.location(request, model)
            loaded = self.load_model(where.location, where.dtype, device, where.lora)
        else:
            loaded = self.load_model(model, "", device)
        if loaded.digest != request.model_digest:
            raise InputError(
                f"{request.name} is about model {request.model_digest[:16]}, but these weights "
                f"have the digest {loaded.digest[:16]}"
            )
        return loaded

    def load_encoder(self, location: str | Path) -> str:
        """Returns its digest."""
        from provider_client.diffusion.encoder import PromptEncoder

        encoder = PromptEncoder(_lasting(location))
        self._ledger.remember_model(encoder.digest, ModelLocation(_lasting(location), "float32"))
        self._encoders[encoder.digest] = encoder
        return encoder.digest

    def encoder(self, digest: str) -> "PromptEncoder":
        if digest not in self._encoders:
            known = self._ledger.model_location(digest)
            if known is None:
                raise InputError("the request names a prompt encoder that was never offered")
            if self.load_encoder(known.location) != digest:
                raise InputError(
                    f"the prompt encoder {known.location} is no longer the one that the baseline "
                    "pins; restore it, or describe and calibrate again"
                )
        return self._encoders[digest]


def _lasting(location: str | Path) -> str:
    """A folder must still be found from another working directory."""
    return str(Path(location).resolve() if Path(location).exists() else location)
