"""Finds the models and prompt encoders that requests name by their digest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from provider_client.ledger import ModelLocation, ProviderLedger
from provider_client.models import cards
from provider_client.models.catalogue import Catalogue
from provider_client.models.options import (
    LoadOptions,
    Source,
    is_hub_name,
    is_location,
    lasting,
    located,
)
from sentinel_core.documents.model import ModelParts
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike

if TYPE_CHECKING:
    from provider_client.diffusion.encoder import PromptEncoder
    from provider_client.diffusion.model import Model
    from provider_client.diffusion.shipping import SerialisedModel
    from provider_client.models.opening import Opener


class ModelStore:
    """Loading happens here and no earlier, so that a provider who imports logs needs no torch.

    `served_dtype` gives the default precision. A digest may be of version 1 wherever one is taken.
    """

    def __init__(
        self,
        home: PathLike,
        ledger: ProviderLedger,
        served_dtype: Callable[[], str] = lambda: "float32",
    ) -> None:
        self.catalogue = Catalogue(home)
        self._ledger, self._served_dtype = ledger, served_dtype
        self._encoders: dict[str, PromptEncoder] = {}

    def load_model(
        self,
        model: Any,
        options: LoadOptions = LoadOptions(),  # noqa: B008
        device: str | None = None,
    ) -> "Model":
        """Loads a location or takes a pipeline, and records the model."""
        if is_location(model):
            options = replace(options, dtype=options.dtype or self._served_dtype())
            return _model(self._opener.load(located(model), options, device))
        if replace(options, dtype=None) != LoadOptions():
            raise InputError(
                "a LoRA or another load option needs a model's location, not a pipeline"
            )
        return _model(self._opener.take(model))

    @contextmanager
    def open(
        self,
        digest: str,
        given: Any = None,
        device: str | None = None,
        *,
        dtype: str | None = None,
        writable: bool = False,
    ) -> Iterator["Model"]:
        """Any known model, with its adapters at scale 1.

        `given` is a location or a pipeline, which is used if its base fits and is never changed.
        Open models share their base's weights, so one that will be changed must be `writable`.
        `dtype` is the precision in which to try a location for a model that is not on record.
        """
        if self.parts(digest) is None:
            self._learn(digest, given, device, dtype)
        parts = self.parts(digest)
        assert parts
        yield _model(self._opener.open(parts, given, device, writable=writable))

    def can_open(self, digest: str, given: Any = None) -> bool:
        """Whether there is anything to open it from. Only loading shows if a location fits."""
        if given is not None and not is_location(given):
            self._opener.take(given, formers=self.parts(digest) is None)
        parts = self.parts(digest)
        if parts is None:
            return is_location(given) or self._ledger.model_location(digest) is not None
        if not all(map(self.catalogue.has_adapter, parts.adapters)):
            return False
        if is_location(given) or self.source(digest):
            return True
        return given is not None and self._opener.fits(given, parts)

    def parts(self, digest: str) -> ModelParts | None:
        """None for a model that is not in the catalogue."""
        return self.catalogue.parts(self.canonical(digest))

    def canonical(self, digest: str) -> str:
        """The present digest for one of version 1, once its model has been loaded."""
        former = self.catalogue.former(digest)
        return former.model if former else digest

    def former_digests(self, digest: str) -> list[str]:
        """The digests of version 1 that are known to name the same model."""
        model = self.canonical(digest)
        return [each for each, former in self.catalogue.formers().items() if former.model == model]

    def trigger_words(self, digest: str) -> list[str]:
        """The words that the model's LoRAs declare, and those that call its embeddings."""
        parts = self.parts(digest)
        adapters = parts.adapters if parts else ()
        return sorted({word for adapter in adapters for word in self.catalogue.words(adapter)})

    def source(self, digest: str) -> Source | None:
        """Where and how the model's base was last loaded, of the places that are still there."""
        parts = self.parts(digest)
        sources = self.catalogue.sources(parts.base) if parts else []
        return next((s for s in sources if s.is_present or is_hub_name(s.location)), None)

    def suggested_parent(self, model: Any) -> str | None:
        """The hub name that the card of a location or a pipeline gives as its `base_model`."""
        return cards.suggested_parent(model)

    def packed(self, digest: str, model: "Model") -> "SerialisedModel":
        """An open model for the inspection enclave, in the form that has this digest."""
        from provider_client.diffusion.shipping import SerialisedModel

        former = self.catalogue.former(digest)
        withheld = former.withheld if former else None
        return SerialisedModel(model.pipe.components, model.pipe.config, withheld)

    def load_encoder(self, location: PathLike) -> str:
        """Returns its digest."""
        from provider_client.diffusion.encoder import PromptEncoder

        encoder = PromptEncoder(location)
        self._ledger.remember_model(encoder.digest, ModelLocation(lasting(location), "float32"))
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

    @cached_property
    def _opener(self) -> "Opener":
        import provider_client.diffusion  # noqa: F401  (names the extra, if it is missing)
        from provider_client.models.opening import Opener

        return Opener(self.catalogue)

    def _learn(self, digest: str, given: Any, device: str | None, dtype: str | None) -> None:
        """Loads what may be a model from before the catalogue, which records its digests."""
        row = self._ledger.model_location(digest)
        loras = (row.lora,) if row and row.lora else ()
        options = LoadOptions(dtype=row.dtype if row else dtype, loras=loras)
        candidates = [each for each in (given, row.location if row else None) if each is not None]
        if not candidates:
            raise InputError(f"model {digest[:16]} is not on record; name it with --model")
        for each in candidates:
            found = self.load_model(each, options if is_location(each) else LoadOptions(), device)
            if self.parts(digest):
                return
        raise InputError(
            f"model {digest[:16]} is wanted, but these weights have the digest {found.digest[:16]}"
        )


def _model(pipe: Any) -> "Model":
    from provider_client.diffusion.model import Model

    return Model(pipe)
