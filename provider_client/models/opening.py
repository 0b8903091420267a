"""Gets a model's pipeline from what the caller has, from memory or from the recorded sources."""

from typing import Any

from msgspec.structs import replace

from provider_client.models.assembly import serves_as, with_adapters
from provider_client.models.bases import Base, LoadedBases, differing, mismatch
from provider_client.models.catalogue import Catalogue
from provider_client.models.options import LoadOptions, Source, is_location, located
from sentinel_core.documents.model import ModelParts
from sentinel_core.errors import InputError
from sentinel_diffusion.digest import Snapshot
from sentinel_diffusion.identity.fused import fused_layers


class Opener:
    """The part of the model store that needs torch. Its methods return pipelines."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._bases = catalogue, LoadedBases(catalogue)

    def load(self, location: str, options: LoadOptions, device: str | None) -> Any:
        base = self._bases.load(Source(location, options.of_base()), device)
        return self._assemble(base.pipe, self._bases.parts(base, options, formers=True))

    def take(self, pipe: Any, *, formers: bool = True) -> Any:
        """Records a pipeline that the caller has loaded."""
        if not hasattr(pipe, "components"):
            raise InputError(f"a {type(pipe).__name__} is neither a location nor a pipeline")
        remembered = self._catalogue.remember(pipe)
        remembered()
        if formers:
            self._bases.record_formers(pipe, remembered.snapshot)
        return pipe

    def fits(self, pipe: Any, parts: ModelParts) -> bool:
        return self._misfit(pipe, parts, writable=False) is None

    def open(self, parts: ModelParts, given: Any, device: str | None, *, writable: bool) -> Any:
        failures = []
        if given is not None and not is_location(given):
            self.take(given, formers=False)
            if (misfit := self._misfit(given, parts, writable=writable)) is None:
                return self._assemble(given, parts, own_weights=writable)
            failures.append(misfit)
        location = located(given) if is_location(given) else None
        kept = self._bases.find(parts.base, device)
        base = kept or self._load(parts, location, device, failures)
        if writable:
            self._bases.forget(base)
        # Open models may share the weights that were in memory already.
        return self._assemble(base.pipe, parts, own_weights=writable and kept is not None)

    def _load(
        self,
        parts: ModelParts,
        location: str | None,
        device: str | None,
        failures: list[InputError],
    ) -> Base:
        sources = self._catalogue.sources(parts.base)
        if location and all(each.location != location for each in sources):
            options = LoadOptions(dtype=self._catalogue.base(parts.base).dtype)
            moved = replace(sources[0], location=location) if sources else Source(location, options)
            # Another checkpoint's location is not worth loading while this one's own may do.
            sources.append(moved)
        for source in sorted(sources, key=lambda each: not each.is_present):
            try:
                return self._bases.load_as(parts.base, source, device)
            except InputError as error:
                failures.append(error)
        reasons = "; ".join(dict.fromkeys(map(str, failures))) or "its location is not on record"
        raise InputError(f"cannot open model {parts.digest[:16]}: {reasons}; name it with --model")

    def _misfit(self, pipe: Any, parts: ModelParts, *, writable: bool) -> InputError | None:
        snapshot = Snapshot(pipe.components)
        if snapshot.parts.base != parts.base:
            wanted = self._catalogue.base(parts.base).components
            return mismatch("the given pipeline", differing(wanted, snapshot.components))
        fused = any(fused_layers(each.layers) for each in snapshot.networks.values())
        if fused and (writable or not serves_as(snapshot, parts.adapters)):
            return InputError("a LoRA is fused into the given pipeline")
        return None

    def _assemble(self, pipe: Any, parts: ModelParts, *, own_weights: bool = False) -> Any:
        if not own_weights and serves_as(Snapshot(pipe.components), parts.adapters):
            return pipe
        adapters = [self._catalogue.adapter(each) for each in parts.adapters]
        built = with_adapters(pipe, adapters, own_weights=own_weights)
        if Snapshot(built.components).parts != parts:
            raise InputError(f"model {parts.digest[:16]} cannot be rebuilt from its parts")
        return built
