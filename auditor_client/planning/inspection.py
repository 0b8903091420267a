"""What an inspection may rest on."""

from collections import Counter

from msgspec.structs import replace

from sentinel_core.documents.inspection import default_steps
from sentinel_core.documents.report import Audit
from sentinel_core.documents.request import Offer
from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Profile
from sentinel_core.verify.report import VerifiedReport


def plan_replay(
    found: VerifiedReport, offer: Offer, samples: int, steps: int | None
) -> dict[str, object]:
    """The fields of a ReplayOrder. A confirmation stands for the audit that it follows."""
    audited = found.earlier or found
    request, result = audited.request, audited.report.result
    if not request.traits.audits_logs or not isinstance(result, Audit):
        raise InputError("only the report of a challenge or of traffic can be replayed")
    if (request.provider, request.model_digest) != (offer.provider, offer.model_digest):
        raise InputError(
            "the offer is not for the provider and the weights that the report is about"
        )
    if not replayable_profiles(found):
        raise InputError(
            "the report has no log that can be replayed: each is unchecked, imported, or made from "
            "an image or an embedding"
        )
    return {
        "request_digest": audited.report.request_digest,
        "result_digest": audited.report.result_digest,
        "samples": samples,
        "steps": default_steps(min(samples, len(result.checked()))) if steps is None else steps,
    }


def replayable_profiles(found: VerifiedReport) -> list[Profile]:
    """Of an audit's checked logs, the commonest first."""
    audited = found.earlier or found
    audit, targets = audited.audit, audited.targets
    used = Counter(audit.samples[position].target_index for position in audit.checked())
    profiles = (targets[index].profile for index, _ in used.most_common())
    return [each for each in profiles if each.repeatable_sampler]


def scan_alike(one: Profile, other: Profile) -> bool:
    """A call's arguments do not reach the scan."""
    first, second = (
        (each.shape, each.sampler and replace(each.sampler, arguments={}, opaque_inputs=()))
        for each in (one, other)
    )
    return first == second
