"""Loads bases and adapter files, records them, and keeps the latest bases in memory."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from provider_client.diffusion import loading
from provider_client.models.assembly import with_adapters
from provider_client.models.cards import stated_trigger_words
from provider_client.models.catalogue import Catalogue, Former
from provider_client.models.options import LoadOptions, Source, located
from sentinel_core.documents.model import ModelParts
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike
from sentinel_core.limits import LIMITS
from sentinel_diffusion.digest import Snapshot
from sentinel_diffusion.identity.former import former_digests

# A model and its parent.
_BASES_KEPT = 2


@dataclass(eq=False, repr=False)
class Base:
    """A base as it was loaded, with the digests in the adapter files that were read for it."""

    pipe: Any
    source: Source
    device: str
    digest: str
    files: dict[LoadOptions, tuple[str, ...]] = field(default_factory=dict)


class LoadedBases:
    """A base that is dropped here lives on for as long as an open model uses it."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._kept: list[Base] = []

    def find(self, digest: str, device: str | None) -> Base | None:
        wanted = (digest, loading.own_device(device))
        for base in [each for each in self._kept if (each.digest, each.device) == wanted]:
            self.forget(base)
            # Whoever used it last may have trained it.
            if Snapshot(base.pipe.components).parts.base == digest:
                self._kept.append(base)
                return base
        return None

    def forget(self, base: Base) -> None:
        self._kept = [each for each in self._kept if each is not base]

    def load(self, source: Source, device: str | None) -> Base:
        """Reads the files anew, and records what they hold."""
        self._make_room()
        pipe = loading.load_base(source.location, source.options)
        return self._keep(pipe, source, device)

    def load_as(self, digest: str, source: Source, device: str | None) -> Base:
        """Loads this base, or names the components in which the source differs from it."""
        wanted = self._catalogue.base(digest).components
        self._make_room()
        differences = []
        for options in _readings(source):
            pipe = loading.load_base(source.location, options)
            for name in differing(wanted, Snapshot(pipe.components).components):
                if (origin := source.origins.get(name)) and getattr(pipe, name, None) is not None:
                    with suppress(InputError):
                        loading.replace_network(pipe, name, origin.location, origin.dtype)
                elif name not in wanted:
                    # Such as SD 3's third text encoder, which servers leave out to save memory.
                    setattr(pipe, name, None)
            differences.append(differing(wanted, Snapshot(pipe.components).components))
            if not differences[-1]:
                return self._keep(pipe, replace(source, options=options), device)
        raise mismatch(f"{source.location} in {source.options.dtype}", min(differences, key=len))

    def identify(self, model: PathLike, options: LoadOptions) -> ModelParts:
        """Records a model, and loads its base only if that is not in memory."""
        source = Source(located(model), options.of_base())
        if source.options == LoadOptions():
            source = replace(source, options=self._catalogue.last_options(source.location))
        base = next((each for each in self._kept if each.source == source), None)
        return self.parts(base or self.load(source, "cpu"), options, formers=False)

    def parts(self, base: Base, options: LoadOptions, *, formers: bool) -> ModelParts:
        """Records the base with the options' adapters, and any that it was saved with."""
        # Each LoRA is read once, whatever others it is combined with.
        readings = [LoadOptions(loras=(each,)) for each in options.loras]
        readings.append(LoadOptions(embeddings=options.embeddings))
        for each in readings:
            if each not in base.files:
                base.files[each] = self._read(base, each, formers=formers)
        adapters = {digest for each in readings for digest in base.files[each]}
        if len(adapters) > LIMITS.adapters:
            raise InputError(f"a model can have at most {LIMITS.adapters} active adapters")
        parts = ModelParts(base.digest, tuple(sorted(adapters)))
        self._catalogue.record_parts(parts)
        return parts

    def record_formers(self, pipe: Any, snapshot: Snapshot) -> None:
        """Records the digests of version 1 as names of the same model."""
        # Version 1 refused sequential offload.
        if not any(next(each.module.parameters()).is_meta for each in snapshot.networks.values()):
            for digest, withheld in former_digests(pipe.components):
                self._catalogue.record_former(digest, Former(snapshot.parts.digest, withheld))

    def _read(self, base: Base, files: LoadOptions, *, formers: bool) -> tuple[str, ...]:
        """Lets the library load the files as it would for a server, and records the result."""
        loaded = Snapshot(base.pipe.components)
        if not files.loras and not files.embeddings:
            return loaded.parts.adapters
        pipe = with_adapters(base.pipe, loaded.adapters)
        for location in dict.fromkeys(files.embeddings):
            loading.load_embedding(pipe, location)
        words = [
            w for each in files.loras for w in stated_trigger_words(loading.load_lora(pipe, each))
        ]
        snapshot = Snapshot(pipe.components)
        if snapshot.parts.base != base.digest:
            raise InputError(
                f"{', '.join(files.loras + files.embeddings)} changes the base's own layers; "
                "load it yourself, fuse it, and save the model"
            )
        self._catalogue.record(snapshot)
        if formers:
            self.record_formers(pipe, snapshot)
        for lora in snapshot.loras:
            self._catalogue.record_words(lora.digest, words)
        return tuple(each.digest for each in snapshot.loras or snapshot.embeddings)

    def _make_room(self) -> None:
        if len(self._kept) >= _BASES_KEPT:
            del self._kept[0]
            # Pipelines hold cycles.
            gc.collect()

    def _keep(self, pipe: Any, source: Source, device: str | None) -> Base:
        # Hashed while it is still on the host.
        snapshot = Snapshot(pipe.components)
        self._catalogue.record(snapshot, [source])
        self.record_formers(pipe, snapshot)
        loading.place(pipe, device, offload=source.options.offload)
        base = Base(pipe, source, loading.own_device(device), snapshot.parts.base)
        others = [b for b in self._kept if (b.digest, b.device) != (base.digest, base.device)]
        self._kept = [*others, base]
        return base


def differing(wanted: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """The names of the components that are not the same in both."""
    return sorted(name for name in {*wanted, *found} if wanted.get(name) != found.get(name))


def mismatch(what: str, components: list[str]) -> InputError:
    return InputError(f"{what} has another {', '.join(components) or 'base'}")


def _readings(source: Source) -> Iterator[LoadOptions]:
    """A pipeline does not say which variant of a folder it was loaded from."""
    yield source.options
    if source.options.variant is None:
        variants = loading.variants(Path(source.location))
        if len(variants) > 1:
            yield from (replace(source.options, variant=each) for each in variants if each)
