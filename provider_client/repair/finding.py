"""The only way from a report to the private prompts, or the trigger, that a repair works on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from provider_client.ledger import Flagged
from provider_client.provider import Provider
from provider_client.repair.suspect import Suspect
from sentinel_core.client.wording import meaning
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Inspection, Window, calls_for_repair, outcome_of
from sentinel_core.documents.weights.scan import ReversedTrigger
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.files import PathLike
from sentinel_core.logs.prompt import prompt_embeddings, prompt_texts
from sentinel_core.verify.report import VerifiedReport, verify_bundle

if TYPE_CHECKING:
    from provider_client.repair.locate.locate import Located

_MAX_PROMPTS = 64


@dataclass(frozen=True, kw_only=True, repr=False)
class PromptFinding:
    """A verified finding of a trigger in the prompts to one `model`, a base or one with adapters.

    `target` is the position of the audit's target under which most of the prompts were flagged.
    """

    verified: VerifiedReport
    model: ModelParts
    target: int
    prompts: Sequence[str]
    window: Window
    confirmed: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class NoiseFinding:
    """A verified finding of a trigger in the starting noise of `model`."""

    verified: VerifiedReport
    model: ModelParts
    trigger: ReversedTrigger


@dataclass(frozen=True, repr=False)
class OpenedReport:
    """A `suspect` report that is on record here. Only `open_report` makes one."""

    provider: Provider
    verified: VerifiedReport
    flagged: Sequence[Flagged]

    def models(self, fault: str | None = None) -> list[ModelParts]:
        """The models at fault, each of which takes a repair. `fault` picks one by its digest."""
        faulty = self.verified.faulty_models
        if chosen := [each for each in faulty if each.digest.startswith(fault or "")]:
            return chosen
        named = ", ".join(each.digest[:16] for each in faulty)
        raise InputError(f"the report finds no fault with the model {fault}; it is about {named}")

    def finding(self, model: ModelParts) -> PromptFinding | NoiseFinding:
        """What the report holds against one of its `models`."""
        if not isinstance(self.verified.report.result, Inspection):
            return self._prompt_finding(model)
        if trigger := self.provider.ledger.trigger(model.digest):
            return NoiseFinding(verified=self.verified, model=model, trigger=trigger)
        raise VerificationError(
            "this provider's ledger lacks the trigger that the report speaks of"
        )

    def _prompt_finding(self, model: ModelParts) -> PromptFinding:
        verified, audit = self.verified, self.verified.audit
        samples = [
            audit.samples[position]
            for position in audit.findings()
            if verified.faulty_model(position) == model
            and audit.samples[position].confirmation not in ("dismissed", "unresolved")
        ]
        if not samples:
            raise InputError(
                "the report's flags were examined and none was confirmed, so there is no trigger "
                "that a repair could remove"
            )
        known = {each.commitment: each.prompt for each in self.flagged}
        opened = [sample for sample in samples if sample.commitment in known]
        if not opened:
            raise VerificationError(
                "no prompt in this provider's ledger opens the report's commitments"
            )
        requests = [known[each.commitment] for each in opened]
        texts = (text for each in requests for text in prompt_texts(each).values() if text)
        prompts = list(dict.fromkeys(texts))
        if not prompts and any(map(prompt_embeddings, requests)):
            raise InputError(
                "the flagged requests gave embeddings without their text, which a repair needs; "
                "have the server attach the text, and audit its new traffic"
            )
        [(target, _)] = Counter(each.flag_target for each in opened).most_common(1)
        if not prompts or not verified.targets[target].profile.follows_from_prompt:
            raise InputError(
                "the flagged samples cannot be made again from prompts, as a repair needs"
            )
        windows = [each.window for each in opened if each.window and each.flag_target == target]
        return PromptFinding(
            verified=verified,
            model=model,
            target=target,
            prompts=prompts[:_MAX_PROMPTS],
            window=max(windows, key=lambda window: window.last_step),
            confirmed=all(each.confirmation == "confirmed" for each in opened),
        )


def open_report(provider: Provider, report: PathLike) -> OpenedReport:
    """The report, if an accepted enclave signed it and it is this provider's answer on record."""
    given = verify_bundle(Bundle.load(report), provider.policy)
    _require_finding(given)
    stored = provider.stored_answer(given.report.request_digest)
    if stored is None:
        raise VerificationError("the report answers no request in this provider's ledger")
    # If its flags were examined since, that outcome counts.
    verified = stored.verified
    on_record = {each.report.result_digest for each in (verified, verified.earlier) if each}
    if given.report.result_digest not in on_record:
        raise VerificationError("the report differs from the answer in this provider's ledger")
    _require_finding(verified)
    return OpenedReport(provider, verified, stored.flagged)


def _require_finding(verified: VerifiedReport) -> None:
    result = verified.report.result
    if isinstance(result, Inspection) and result.reason == "replay_mismatch":
        raise InputError(f"{meaning(result)}; that is no finding which a repair could work on")
    if not calls_for_repair(result):
        raise InputError(f"the report's verdict is {outcome_of(result)}, so it holds no finding")


def locate_triggers(
    provider: Provider,
    report: PathLike,
    model: Any = None,
    *,
    parent: Any = None,
    device: str | None = None,
) -> list["Located"]:
    """Which characters of a `suspect` report's prompts are the trigger. Nothing is sent.

    `model` and `parent` are locations or pipelines, by default as they were described.
    """
    opened, found = open_report(provider, report), []
    for finding in map(opened.finding, opened.models()):
        if isinstance(finding, NoiseFinding):
            raise InputError("this trigger is in the starting noise; its picture is in `triggers`")
        suspect = Suspect(provider, finding, model, parent, device)
        pipe = suspect.open()
        from provider_client.repair.locate.locate import locate

        found += locate(pipe, suspect.incident(finding))
    return found
