"""The weights that a finding is about, their parent, and the model that a repair makes of them."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from enclave.audit.baseline import Baseline
from provider_client.models.options import LoadOptions, Source, is_location, lasting
from provider_client.models.store import ModelStore
from provider_client.offering import declared_words, digest_of_model
from provider_client.provider import Provider
from provider_client.repair.incident import Incident
from sentinel_core.documents.model import ModelParts, Parent
from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import main_text

if TYPE_CHECKING:
    from provider_client.repair.finding import NoiseFinding, PromptFinding


class Suspect:
    """Opens the model at fault. `model` and `parent` are where the caller says that they are.

    It has a model store of its own, since a repair changes the weights that a store keeps.
    """

    def __init__(
        self,
        provider: Provider,
        finding: "PromptFinding | NoiseFinding",
        model: Any,
        parent: Any,
        device: str | None,
    ) -> None:
        self._provider, self._verified = provider, finding.verified
        self._digest, self._model, self._parent = finding.model.digest, model, parent
        self._device, self._models = device, self._new_store()

    def locations(self) -> list[str]:
        """Wherever the suspect's base is known, or said, to be."""
        parts, former = self._models.parts(self._digest), self._provider.ledger.model_location
        known = [each.location for each in self._sources(parts)]
        known += [each.location for each in [former(self._digest)] if each]
        return [*known, *([lasting(self._model)] if is_location(self._model) else [])]

    def open(self) -> Any:
        """The pipeline of the model at fault."""
        self._refuse_other_weights()
        dtype = self._verified.request.profiles[0].dtype
        with self._models.open(self._digest, self._model, self._device, dtype=dtype) as opened:
            return opened.pipe

    def close(self) -> None:
        """Forgets the weights, which a repair has changed."""
        self._models = self._new_store()

    def incident(self, finding: "PromptFinding") -> Incident:
        """All that locating and repairing may use. The model must have been opened."""
        provider, verified = self._provider, self._verified
        target, parent = verified.targets[finding.target], self._named_parent(finding)
        audited = verified.request.model_of(target).digest
        baseline, clean = None, []
        if parent and target.detector.parent:
            name = str(target.baseline)
            baseline = Baseline.from_bytes(provider.ledger.recovery_copy(name), name).parameters
        elif parent:
            clean = provider.clean_prompts(verified, finding.target)
        return Incident(
            prompts=finding.prompts,
            profile=target.profile,
            window=finding.window,
            confirmed=finding.confirmed,
            trigger_words=declared_words(
                provider.trigger_words(verified, finding.target),
                (*provider.ledger.trigger_words(audited), *self._models.trigger_words(audited)),
            ),
            adapter_words=self._models.trigger_words(self._digest),
            load_parent=partial(self._open_parent, parent) if parent else None,
            probed_digest=audited,
            baseline=baseline,
            clean_prompts=[main_text(each) for each in clean],
        )

    def digest_of_repair(self, folder: Path) -> str:
        """The digest that a server gets for what a repair wrote, which shows that it loads."""
        if _holds_lora(folder):
            return self.record_repair(folder)
        return digest_of_model(folder, dtype=self._dtype())

    def record_repair(self, folder: Path) -> str:
        """Enters the repaired model in the catalogue, and returns its digest."""
        models = self._new_store()
        if not _holds_lora(folder):
            source = models.source(self._digest)
            options = LoadOptions(
                dtype=self._dtype(), offload=bool(source and source.options.offload)
            )
            return models.load_model(folder, options, "cpu").digest
        from provider_client.diffusion.loading import load_lora
        from provider_client.models.assembly import with_adapters
        from provider_client.models.cards import stated_trigger_words
        from sentinel_diffusion.identity.adapter import EMBEDDING

        # The new LoRA takes the place of all the old ones. Embeddings stay.
        parts = self._parts()
        adapters = map(models.catalogue.adapter, parts.adapters)
        kept = [each for each in adapters if each.description.kind == EMBEDDING]
        with models.open(parts.base, self._model, "cpu") as base:
            pipe = with_adapters(base.pipe, kept)
            words = stated_trigger_words(load_lora(pipe, str(folder)))
            remembered = models.catalogue.remember(pipe)
            for lora in remembered.snapshot.loras:
                models.catalogue.record_words(lora.digest, words)
            return remembered()

    def _named_parent(self, finding: "PromptFinding") -> Parent | None:
        """That of the flag's detector, or else of the model's offer."""
        target = self._verified.targets[finding.target]
        offer = self._provider.ledger.offer(self._verified.request.model_of(target).digest)
        parent = target.detector.parent or (offer.parent if offer else None)
        # The parent of a LoRA is its base, and the base itself may be at fault.
        return parent if parent and parent.digest != self._parts().digest else None

    def _open_parent(self, parent: Parent) -> Any:
        # A LoRA's base is in memory anyway. Any other parent must not stay there during training.
        is_own_base = parent.digest == self._parts().base
        models = self._models if is_own_base else self._new_store()
        given = self._model if is_own_base else self._parent
        if not models.can_open(parent.digest, given):
            raise InputError(f"cannot find the parent {parent.name}; name it with --parent")
        with models.open(parent.digest, given, self._device, dtype=parent.dtype) as opened:
            return opened.pipe

    def _refuse_other_weights(self) -> None:
        """The store would pass over a wrong location in silence, and use the recorded one."""
        from sentinel_diffusion.digest import DENOISERS

        models, verified = self._models, self._verified
        parts = models.parts(self._digest)
        sources = self._sources(parts)
        # In an audit of several checkpoints, the location may be that of another one.
        bases = {verified.request.model_of(each).base for each in verified.targets}
        if not (parts and sources and is_location(self._model)) or len(bases) > 1:
            return
        if lasting(self._model) in (each.location for each in sources):
            return
        options = replace(sources[0].options, variant=None, vae=None)
        found = models.parts(models.load_model(self._model, options, self._device).digest)
        assert found
        ours, theirs = (models.catalogue.base(each.base).components for each in (parts, found))
        if any(ours.get(name) != theirs.get(name) for name in DENOISERS):
            raise InputError(
                f"the report is about the model {parts.base[:16]}, but these weights have the "
                f"digest {found.base[:16]}"
            )

    def _sources(self, parts: ModelParts | None) -> list[Source]:
        return self._models.catalogue.sources(parts.base) if parts else []

    def _parts(self) -> ModelParts:
        parts = self._models.parts(self._digest)
        if parts is None:
            raise InputError(f"model {self._digest[:16]} is not on record; describe it again")
        return parts

    def _dtype(self) -> str:
        return self._models.catalogue.base(self._parts().base).dtype

    def _new_store(self) -> ModelStore:
        return ModelStore(self._provider.home, self._provider.ledger)


def _holds_lora(folder: Path) -> bool:
    return not (folder / "model_index.json").exists()
