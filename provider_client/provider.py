"""The provider's operations, as the command line offers them."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, assert_never

from msgspec.structs import replace

from enclave.audit.baseline import Baseline
from provider_client.correspondence import Correspondence
from provider_client.ledger import ProviderLedger
from provider_client.models.options import is_location
from provider_client.models.store import ModelStore
from provider_client.offering import (
    declared_words,
    load_options,
    model_name,
    offer_behind,
    parent_of,
    parent_options,
    recent_traffic,
    served_dtype,
    served_profile,
)
from provider_client.requests.context import Answer, Context, stored_answer
from provider_client.requests.earlier import expire_prompts
from provider_client.requests.inspection import InspectionRequestHandler
from provider_client.requests.logs import LogRequestHandler
from provider_client.requests.planning.assignment import Assigner, Slot
from provider_client.requests.runs.sharding import ProcessGroup
from provider_client.requests.selection import LogSelection
from provider_client.spool.outside.importing import entries_of, file_digest, weights_digest
from provider_client.spool.outside.request_list import import_requests
from provider_client.spool.store import Spool
from sentinel_core.client.inputs.prompt_list import read_prompts
from sentinel_core.client.inputs.trajectory_file import TrajectoryFile
from sentinel_core.client.network.mail import Mail
from sentinel_core.client.network.transport import Transport, retrying, transport_for
from sentinel_core.documents.detectors import DEFAULT_ENCODER
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.report import new_baselines
from sentinel_core.documents.request import Offer, Request, open_request
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import encode
from sentinel_core.errors import (
    ConsentError,
    DamagedFileError,
    InputError,
    RefusedError,
    SentinelError,
)
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.limits import LIMITS
from sentinel_core.progress import Progress, silently
from sentinel_core.verify.policy import Policy
from sentinel_core.verify.report import VerifiedReport

logger = logging.getLogger("provider_client")


class Provider:
    """Offers models for audit, and answers auditors' requests.

    `home` holds provider.key and provider-policy.toml, and gets the spool, ledger and reports.
    A `model` or a `parent` is a hub name, a folder or a loaded diffusers pipeline.
    """

    def __init__(
        self,
        home: PathLike = ".",
        *,
        enclave: str | Transport | None = None,
        inspection_enclave: str | Transport | None = None,
        relay: str | None = None,
    ) -> None:
        self.home = Path(home)
        self.identity = Identity.load(home, "provider")
        self.spool = Spool(home)
        self.ledger = ProviderLedger(self.home, self.identity)
        self.models = ModelStore(home, self.ledger, partial(served_dtype, self.spool))
        self._enclave, self._inspection_enclave, self._relay = enclave, inspection_enclave, relay
        # A parent that was described as a loaded pipeline, and may have no location.
        self._parent: Any = None
        self.refresh()

    def refresh(self) -> None:
        """Reads the policy again when it is next needed, and removes what has expired."""
        vars(self).pop("policy", None)
        self.spool.retention.sweep_if_due()
        expire_prompts(self.ledger, self.stored_answer, self.spool.retention.days)

    @cached_property
    def policy(self) -> Policy:
        return Policy.of(self.home, self.identity)

    @property
    def correspondence(self) -> Correspondence:
        # The policy's relay belongs to the policy's appliance.
        relay = self._relay or (None if self._enclave else self.policy.relay_address)
        mail = Mail(self.home, self.identity, self.policy, relay)
        return Correspondence(self.home, self.identity, self.policy, self.ledger, mail)

    def describe(
        self,
        model: Any = None,
        *,
        out: PathLike | None = None,
        name: str | None = None,
        parent: Any = None,
        trigger_words: str | Iterable[str] = (),
        encoder: str | Path | None = DEFAULT_ENCODER,
        device: str | None = None,
        **call: Any,
    ) -> tuple[Path, Offer]:
        """Writes a signed offer of a model and the profiles that it serves.

        `call` may hold a `lora` or the fields of `LoadOptions`, and else the pipeline's arguments
        and the name of a `scheduler`. Without those, the profiles are the ones of recent traffic.
        Without a model, so is the model.

        `parent` is the public model that this one was tuned from. With a LoRA it is by default
        the model without the LoRA, and False turns that off. `trigger_words` are the honest ones.
        `encoder` embeds prompts for `tiles`, and must not come from the model under audit.
        The `name` is by default the hub's, or the last part of the model's path.
        """
        options = load_options(call)
        with ExitStack() as held:
            loaded = None if model is None else self.models.load_model(model, options, device)
            digest, profiles = recent_traffic(
                self.spool, self.models, loaded.digest if loaded else None
            )
            parts = self.models.parts(digest) if digest else None
            base = parts.base if parts and parts.adapters and parent is None else None
            can_rerun = any(each.follows_from_prompt for each in profiles)
            if (
                digest
                and not loaded
                and (parent or base or call or not can_rerun)
                and self.models.can_open(digest)
            ):
                loaded = held.enter_context(self.models.open(digest, None, device))
            if call and not loaded:
                raise InputError("sampling settings need a model to run them on")
            if loaded and call:
                profiles = [served_profile(loaded, call)]
            elif loaded and not can_rerun:
                default = served_profile(loaded, {})
                # Other requests are run again under this one.
                if default.follows_from_prompt or not profiles:
                    profiles = [default, *profiles][: LIMITS.profiles]
            if digest is None or not profiles or (parent and not loaded):
                raise InputError(
                    "the spool holds no usable log; name a model, or capture or import some"
                )

            named = probe = None
            if loaded and parent:
                trusted = self.models.load_model(
                    parent, parent_options(options, loaded, parent), device
                )
                named, probe = parent_of(loaded, trusted, parent, profiles)
                if not is_location(parent):
                    self._parent = parent
            elif loaded and base:
                trusted = held.enter_context(self.models.open(base, model, device))
                named, probe = parent_of(loaded, trusted, model, profiles)
                logger.info(
                    "the parent is the model without its adapters, so that model itself is taken "
                    "on trust; to have it checked too, name its own parent with --parent"
                )
            elif parent is None and (suggested := model and self.models.suggested_parent(model)):
                logger.warning(
                    "the model card names the base %s; add --parent %s, since an audit sees far "
                    "more with it",
                    suggested,
                    suggested,
                )
            if not probe and profiles[0].sampler and profiles[0].calls:
                profiles[0].require_window()

        words = declared_words(trigger_words, self.models.trigger_words(digest))
        prompted = any(profile.sampler and profile.sampler.takes_prompt for profile in profiles)
        offer = Offer(
            model_digest=digest,
            provider=self.identity.card.key,
            profiles=tuple(profiles),
            encoder=self.models.load_encoder(encoder) if encoder and prompted else None,
            parts=parts,
            parent=named,
            probe=probe,
            trigger_words=len(words),
            name=(name or model_name(self.models, digest))[-200:],
            former_digests=tuple(self.models.former_digests(digest))[-LIMITS.profiles :],
        )
        return self.publish(offer, Path(out or self.home / "offer.json"), words), offer

    def publish(self, offer: Offer, path: Path, trigger_words: Sequence[str] = ()) -> Path:
        """Signs an offer, and enters it in the ledger, since requests are checked against that."""
        offer = replace(offer, issued=datetime.now(UTC))
        self.ledger.remember_offer(offer, trigger_words)
        write_atomically(path, sign(offer, self.identity.signing_key).to_file())
        return path

    def offer_repaired(self, old_digest: str, new_digest: str, path: Path) -> Path:
        """Offers a repaired model with the profiles, parent, encoder and words of the old one."""
        for answer in filter(None, map(self.stored_answer, self.ledger.answered())):
            verified = answer.verified
            faulty = {each.digest for each in verified.faulty_models}
            if old_digest not in faulty:
                continue
            offered = self._offer_of(old_digest) or self._offer_of(verified.request.model_digest)
            found = verified.audit.findings() if verified.request.targets else []
            targets = {
                verified.audit.samples[each].flag_target
                for each in found
                if verified.faulty_model(each).digest == old_digest
            }
            words = declared_words(
                self.ledger.trigger_words(offered.model_digest) if offered else (),
                (
                    word
                    for target in sorted(targets)
                    for word in self.trigger_words(verified, target)
                ),
            )
            offer = replace(
                offer_behind(verified, old_digest, offered),
                model_digest=new_digest,
                parts=self.models.parts(new_digest),
                trigger_words=len(words),
                former_digests=(),
                replaces=old_digest,
                name=f"{model_name(self.models, old_digest)}, repaired"[-200:],
            )
            return self.publish(offer, path, words)
        raise InputError(f"no finding in this ledger is about the model {old_digest[:16]}")

    def run(
        self,
        request: PathLike | Signed,
        model: Any = None,
        *,
        parent: Any = None,
        batch_size: int | None = None,
        device: str | None = None,
        progress: Progress = silently,
        group: ProcessGroup | None = None,
    ) -> Answer:
        """Answers any request: generates the logs that it lacks, submits, and confirms flags.

        Run again, it resumes. `model` and `parent` default to where `describe` found them. With a
        `group`, its other processes call `assist`.
        """
        context = self._context(request, model, parent, batch_size, device, progress)
        return self._answer(context, group, generate=True)

    def assist(
        self,
        request: PathLike | Signed,
        model: Any = None,
        *,
        group: ProcessGroup,
        parent: Any = None,
        batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        """Generates what the leader of `group`, which calls `run`, asks of this process."""
        context = self._context(request, model, parent, batch_size, device, silently)
        handler = LogRequestHandler(**vars(context), group=group)
        with handler.source:
            handler.assist(group)

    def submit(
        self,
        request: PathLike,
        model: Any = None,
        *,
        parent: Any = None,
        batch_size: int | None = None,
        device: str | None = None,
        progress: Progress = silently,
    ) -> Answer:
        """Answers a request whose own prompts, if it has any, have their logs in the spool.

        Where it has the model, it runs users' prompts again and confirms flags, as `run` does.
        """
        context = self._context(request, model, parent, batch_size, device, progress)
        return self._answer(context, None, generate=False)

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

    def import_requests(self, requests: PathLike, **options: Any) -> int:
        """Adds a server's list of requests to the spool as traffic of now, and returns how many."""
        return import_requests(self.spool, requests, **options)

    def import_answer(self, trajectories: PathLike, *, request: PathLike) -> int:
        """Takes a trajectory file as the logs of a request's prompts and seeds, in their order."""
        signed, asked = self._open(request)
        file = TrajectoryFile(trajectories)
        if not asked.trials:
            raise InputError("this request is for traffic; import the file without --request")
        target = asked.targets[0]
        slot = Slot(target, asked.model_of(target), (), can_run=False)
        assigner = Assigner([slot], self.spool, signed.digest, signed.digest)
        for position, entry in enumerate(entries_of(file, slot.model.digest, asked.trials)):
            if assigner.own_target(entry.label) is None:
                raise InputError(
                    f"{file.path} does not fit the profile: {assigner.misfit(entry.label)}"
                )
            self.spool.write(self.spool.request_path(signed.digest, position), entry)
        return len(file)

    def stored_answer(self, digest: str) -> Answer | None:
        """The answer on record for the request with this digest, verified again."""
        return stored_answer(self.ledger, self.policy, self.home, digest)

    def trigger_words(self, verified: VerifiedReport, target: int) -> tuple[str, ...]:
        """The declared words that the baseline of this target of an audit was made with."""
        name = str(verified.targets[target].baseline)
        return Baseline.from_bytes(self.ledger.recovery_copy(name), name).header.trigger_words

    def clean_prompts(self, verified: VerifiedReport, target: int) -> list[bytes]:
        """Prompts without a trigger: those of a target's calibration, and of clean samples."""
        baseline, request = verified.targets[target].baseline, verified.request
        prompts: list[bytes] = []
        for answer in filter(None, map(self.stored_answer, self.ledger.answered())):
            report = answer.verified.report
            is_origin = report.request_digest == request.calibration
            if is_origin or (
                report.kind == "calibrate" and baseline in new_baselines(report.result)
            ):
                prompts = [each.prompt_bytes() for each in answer.verified.request.trials]
                break
        selection = LogSelection(request, verified.report.request_digest, self.spool, self.identity)
        clean = verified.audit.positions("clean")[: LIMITS.calibration_samples]
        return prompts + [each.prompt for each in map(selection.label, clean) if each]

    def open_request(self, request: PathLike) -> Request:
        """Verifies a request without answering it."""
        return self._open(request)[1]

    def _open(self, source: PathLike | Signed) -> tuple[Signed, Request]:
        signed = source if isinstance(source, Signed) else Signed.load(source)
        request = open_request(signed, self.policy.names("auditor"))
        if request.provider != self.identity.card.key:
            raise ConsentError("the request is addressed to another provider's key")
        return signed, request

    def _offer_of(self, digest: str) -> Offer | None:
        if offer := self.ledger.offer(digest):
            return offer
        # A ledger of format 1 kept no offers.
        with suppress(SentinelError):
            offer = Signed.load(self.home / "offer.json").verify(Offer, [self.identity.card.key])
        return offer if offer and digest in offer.digests else None

    def _context(
        self,
        source: PathLike | Signed,
        model: Any,
        parent: Any,
        batch_size: int | None,
        device: str | None,
        progress: Progress,
    ) -> Context:
        signed, request = self._open(source)
        inspection = request.traits.enclave == "inspection"
        address = self._inspection_enclave if inspection else self._enclave
        return Context(
            signed=signed,
            request=request,
            home=self.home,
            identity=self.identity,
            policy=self.policy,
            transport=transport_for(self.policy, self.home, address, inspection=inspection),
            spool=self.spool,
            ledger=self.ledger,
            models=self.models,
            model=model,
            parent=self._parent if parent is None else parent,
            device=device,
            batch_size=batch_size,
            progress=progress,
        )

    def _answer(self, context: Context, group: ProcessGroup | None, *, generate: bool) -> Answer:
        # Each attempt resumes the one before, with the model still loaded.
        try:
            match context.request.traits.enclave:
                case "inspection":
                    return retrying(InspectionRequestHandler(**vars(context)).answer)
                case "log":
                    handler = LogRequestHandler(**vars(context), group=group)
                    with handler.source:
                        return retrying(partial(handler.answer, generate=generate))
                case _:
                    assert_never(context.request.traits.enclave)
        except (ConsentError, InputError, RefusedError, DamagedFileError, OSError):
            self.ledger.note_refusal(context.signed.digest)
            raise
