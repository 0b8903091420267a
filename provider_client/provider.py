"""The provider's operations, as the command line offers them."""

import logging
from collections import Counter
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from provider_client.ledger import ProviderLedger
from provider_client.model_store import ModelStore
from provider_client.requests.context import Answer, stored_answer
from provider_client.requests.generation import generate_shares
from provider_client.requests.inspection import InspectionRequestHandler
from provider_client.requests.logs import LogRequestHandler
from provider_client.requests.selection import LogSelection
from provider_client.requests.sharding import ProcessGroup
from provider_client.spool.importing import entries_of, file_digest, weights_digest
from provider_client.spool.store import Spool
from sentinel_core.client.prompt_list import read_prompts
from sentinel_core.client.trajectory_file import TrajectoryFile
from sentinel_core.client.transport import Transport, retrying, transport_for
from sentinel_core.documents.detectors import DEFAULT_ENCODER
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Offer, Request, open_request
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import encode
from sentinel_core.errors import ConsentError, InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Profile
from sentinel_core.progress import Progress, silently
from sentinel_core.verify.policy import Policy

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model

logger = logging.getLogger("provider_client")
_RECENT_TRAFFIC = 2_000


class Provider:
    """`home` holds provider.key and provider-policy.toml, and gets the spool, ledger and reports.

    Where a method takes a `model`, it is a hub name, a folder or a loaded diffusers pipeline.
    """

    def __init__(
        self,
        home: PathLike = ".",
        *,
        enclave: str | Transport | None = None,
        inspection_enclave: str | Transport | None = None,
    ) -> None:
        self.home = Path(home)
        self.identity = Identity.load(home, "provider")
        self.spool = Spool(home)
        self.ledger = ProviderLedger(self.home, self.identity)
        self.models = ModelStore(self.ledger)
        self._enclave, self._inspection_enclave = enclave, inspection_enclave

    @cached_property
    def policy(self) -> Policy:
        return Policy.of(self.home, self.identity)

    def describe(
        self,
        model: Any = None,
        *,
        out: PathLike | None = None,
        encoder: str | Path | None = DEFAULT_ENCODER,
        lora: str | Path | None = None,
        dtype: str = "float32",
        device: str | None = None,
        **call: Any,
    ) -> tuple[Path, Offer]:
        """Writes a signed offer of a model and the profiles that it serves.

        `call` holds the pipeline's arguments, and may name a `scheduler`. Without any, the
        profiles are those of recent traffic. Without a model, so is the model. `encoder` embeds
        prompts for the detector, and must not come from the model under audit.
        """
        if model is None and call:
            raise InputError("sampling settings need a model to run them on")
        if lora and not isinstance(model, str | Path):
            raise InputError("a LoRA needs a model's folder or hub name to be loaded onto")
        loaded = None if model is None else self.models.load_model(model, dtype, device, lora)
        digest, profiles = self._recent_traffic(loaded.digest if loaded else None)
        if loaded and (call or not profiles):
            profiles = [_profile_of(loaded, call)]
        if digest is None or not profiles:
            raise InputError(
                "the spool holds no usable log; name a model, or capture or import some"
            )
        prompted = any(profile.sampler and profile.sampler.takes_prompt for profile in profiles)
        offer = Offer(
            model_digest=digest,
            provider=self.identity.card.key,
            profiles=tuple(profiles),
            encoder=self.models.load_encoder(encoder) if encoder and prompted else None,
        )
        return self.publish(offer, Path(out or self.home / "offer.json")), offer

    def publish(self, offer: Offer, path: Path) -> Path:
        self.ledger.remember_offer(offer)
        write_atomically(path, sign(offer, self.identity.signing_key).to_file())
        return path

    def run(
        self,
        request: PathLike | Signed,
        model: Any = None,
        *,
        batch_size: int | None = None,
        device: str | None = None,
        progress: Progress = silently,
        group: ProcessGroup | None = None,
    ) -> Answer:
        """Answers any request: generates the logs that it lacks, submits, and confirms flags.

        Run again, it resumes. `model` defaults to where `describe` found it. With a `group`, its
        other processes call `assist`.
        """
        return self._answer(request, model, batch_size, device, progress, group, generate=True)

    def assist(
        self,
        request: PathLike | Signed,
        model: Any = None,
        *,
        group: ProcessGroup,
        batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        """Generates what the leader of `group`, which calls `run`, asks of this process."""
        _, selection = self._open(request)
        load = cache(partial(self.models.requested_model, selection.request, model, device))
        generate_shares(selection, self.spool, load, batch_size, group)

    def submit(
        self,
        request: PathLike,
        model: Any = None,
        *,
        batch_size: int | None = None,
        device: str | None = None,
        progress: Progress = silently,
    ) -> Answer:
        """Answers a request from what the spool holds, and confirms flags if it has the model."""
        return self._answer(request, model, batch_size, device, progress, generate=False)

    def import_traffic(
        self, trajectories: PathLike, *, weights: PathLike, prompts: PathLike | None = None
    ) -> int:
        """Adds a trajectory file to the spool as traffic of now, and returns its number of logs."""
        file = TrajectoryFile(trajectories)
        listed = read_prompts(prompts) if prompts else None
        digest = weights_digest(Path(weights))
        source = [digest, *(file_digest(Path(each)) for each in (trajectories, prompts) if each)]
        self.spool.add_imported(entries_of(file, digest, listed), encode(source))
        return len(file)

    def import_answer(self, trajectories: PathLike, *, request: PathLike) -> int:
        """Takes a trajectory file as the logs of a request's prompts and seeds, in their order."""
        _, selection = self._open(request)
        asked, file = selection.request, TrajectoryFile(trajectories)
        if not asked.trials:
            raise InputError("this request is for traffic; import the file without --request")
        for position, entry in enumerate(entries_of(file, asked.model_digest, asked.trials)):
            if selection.target_of(entry.label) is None:
                raise InputError(
                    f"{file.path} does not fit the profile: {selection.misfit(entry.label)}"
                )
            self.spool.write(selection.trial_path(position), entry)
        return len(file)

    def stored_answer(self, digest: str) -> Answer | None:
        """The answer on record for the request with this digest, verified again."""
        return stored_answer(self.ledger, self.policy, self.home, digest)

    def open_request(self, request: PathLike) -> Request:
        """Verifies a request without answering it."""
        return self._open(request)[1].request

    def _open(self, source: PathLike | Signed) -> tuple[Signed, LogSelection]:
        signed = source if isinstance(source, Signed) else Signed.load(source)
        request = open_request(signed, self.policy.names("auditor"))
        if request.provider != self.identity.card.key:
            raise ConsentError("the request is addressed to another provider's key")
        return signed, LogSelection(request, signed.digest, self.spool, self.identity)

    def _answer(
        self,
        source: PathLike | Signed,
        model: Any,
        batch_size: int | None,
        device: str | None,
        progress: Progress,
        group: ProcessGroup | None = None,
        *,
        generate: bool,
    ) -> Answer:
        signed, selection = self._open(source)
        inspection = selection.request.inspection is not None
        address = self._inspection_enclave if inspection else self._enclave
        # Each attempt resumes the one before, with the model still loaded.
        shared: dict[str, Any] = {
            "signed": signed,
            "home": self.home,
            "identity": self.identity,
            "policy": self.policy,
            "transport": transport_for(self.policy, self.home, address, inspection=inspection),
            "spool": self.spool,
            "ledger": self.ledger,
            "models": self.models,
            "model": model,
            "device": device,
            "progress": progress,
        }
        if inspection:
            return retrying(InspectionRequestHandler(request=selection.request, **shared).answer)
        answering = LogRequestHandler(
            selection=selection, batch_size=batch_size, group=group, **shared
        )
        return retrying(partial(answering.answer, generate=generate))

    def _recent_traffic(self, digest: str | None) -> tuple[str | None, list[Profile]]:
        """A model, by default the latest, and its profiles, the commonest first."""
        profiles: dict[str, Profile] = {}
        counts: Counter[str] = Counter()
        for label in map(self.spool.label, reversed(self.spool.traffic()[-_RECENT_TRAFFIC:])):
            if label and label.profile.has_window and digest in (None, label.model_digest):
                digest = label.model_digest
                profiles[label.profile.id] = label.profile
                counts[label.profile.id] += 1
        return digest, [profiles[name] for name, _ in counts.most_common(LIMITS.profiles)]


def _profile_of(model: "Model", call: dict[str, Any]) -> Profile:
    from provider_client.diffusion.outline import unlogged_profile
    from sentinel_diffusion.schedule import is_supported

    if "scheduler" in call or is_supported(model.pipe.scheduler):
        return model.probe(**call)
    scheduler = type(model.pipe.scheduler).__name__
    logger.warning("%s cannot be captured, so this offer serves inspections only", scheduler)
    return unlogged_profile(model.pipe, call)
