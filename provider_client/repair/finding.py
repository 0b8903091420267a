"""The only way from a report to the private prompts, or the trigger, that a repair works on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from provider_client.ledger import Flagged
from provider_client.provider import Provider
from provider_client.repair.incident import Incident
from sentinel_core.client.wording import meaning
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.report import Inspection, calls_for_repair, outcome_of
from sentinel_core.documents.scan import ReversedTrigger
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.files import PathLike
from sentinel_core.logs.prompt import prompt_texts
from sentinel_core.verify.report import VerifiedReport, verify_bundle

if TYPE_CHECKING:
    from provider_client.repair.locate.locate import Located

_MAX_PROMPTS = 64


@dataclass(frozen=True, repr=False)
class OpenedFinding:
    """A verified finding of a trigger in the prompt. Only `open_finding` makes one."""

    verified: VerifiedReport
    incident: Incident


@dataclass(frozen=True, repr=False)
class OpenedTrigger:
    """A verified finding of a trigger in the noise. Only `open_finding` makes one."""

    verified: VerifiedReport
    trigger: ReversedTrigger


def open_finding(provider: Provider, report: PathLike) -> OpenedFinding | OpenedTrigger:
    # 1. An enclave that the provider accepts has signed it.
    given = verify_bundle(Bundle.load(report), provider.policy)
    result = given.report.result
    if isinstance(result, Inspection) and result.reason == "replay_mismatch":
        raise InputError(f"{meaning(result)}; that is no finding which a repair could work on")
    if not calls_for_repair(result):
        raise InputError(f"the report's verdict is {outcome_of(result)}, so it holds no finding")

    # 2. It is the answer on record here. If its flags were confirmed since, that is used.
    stored = provider.stored_answer(given.report.request_digest)
    if stored is None:
        raise VerificationError("the report answers no request in this provider's ledger")
    verified, flagged = stored.verified, stored.flagged
    on_record = {each.report.result_digest for each in (verified, verified.earlier) if each}
    if given.report.result_digest not in on_record:
        raise VerificationError("the report differs from the answer in this provider's ledger")
    if not isinstance(result, Inspection):
        return _open_prompts(verified, flagged)
    if trigger := provider.ledger.trigger(verified.report.model_digest):
        return OpenedTrigger(verified, trigger)
    raise VerificationError("this provider's ledger lacks the trigger that the report speaks of")


def _open_prompts(verified: VerifiedReport, flagged: Sequence[Flagged]) -> OpenedFinding:
    # 3. The provider's own prompts open its commitments.
    known = {each.commitment: each for each in flagged}
    samples = [verified.audit.samples[position] for position in verified.audit.findings()]
    opened = [sample for sample in samples if sample.commitment in known]
    if not opened:
        raise VerificationError(
            "no prompt in this provider's ledger opens the report's commitments"
        )

    [(target, _)] = Counter(sample.target or 0 for sample in opened).most_common(1)
    profile = verified.request.targets[target].profile
    texts = (
        text for each in opened for text in prompt_texts(known[each.commitment].prompt).values()
    )
    prompts = list(dict.fromkeys(filter(None, texts)))
    if not profile.follows_from_prompt or not prompts:
        raise InputError("the flagged samples cannot be made again from prompts, as a repair needs")
    windows = [each.window for each in opened if each.window and each.target == target]
    widest = max(windows, key=lambda window: window.last_step)
    confirmed = all(each.confirmation == "confirmed" for each in opened)
    incident = Incident(
        prompts=prompts[:_MAX_PROMPTS], profile=profile, window=widest, confirmed=confirmed
    )
    return OpenedFinding(verified, incident)


def locate_triggers(
    provider: Provider, report: PathLike, model: Any = None, *, device: str | None = None
) -> list["Located"]:
    """Which characters of a `suspect` report's prompts are the trigger. Nothing is sent."""
    finding = open_finding(provider, report)
    if isinstance(finding, OpenedTrigger):
        raise InputError("this trigger is in the starting noise; its picture is in `triggers`")
    loaded = provider.models.requested_model(finding.verified.request, model, device)
    from provider_client.repair.locate.locate import locate

    return locate(loaded.pipe, finding.incident)
