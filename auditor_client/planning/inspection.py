"""What an inspection may rest on."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from sentinel_core.documents.report import Inspection
from sentinel_core.documents.request import Offer
from sentinel_core.documents.weights.inspection import default_steps
from sentinel_core.documents.weights.replay import Replayable, replayable_samples
from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Dtype, Profile
from sentinel_core.verify.report import VerifiedReport


def plan_replay(
    found: VerifiedReport,
    offer: Offer,
    *,
    samples: int,
    steps: int | None,
    trials: Sequence[int] = (),
    autocast: Dtype | None = None,
) -> dict[str, object]:
    """The fields of a ReplayOrder for this report, or an error that says why it has none."""
    request, replayable = found.request, _replayable(found)
    models = {request.model_of(each).digest for each in found.targets}
    if request.provider != offer.provider or offer.model_digest not in models:
        raise InputError(
            "the offer is not for the provider and the weights that the report is about"
        )
    if not replayable_profiles(found, offer):
        raise InputError(
            "the report has no log that can be replayed: each is unchecked, imported, made from "
            "an image, or from a release that did not record it"
        )
    if trials and not request.trials:
        raise InputError("only the auditor's own trials can be named, and this report has none")
    if outside := [each for each in trials if not 0 <= each < len(request.trials)]:
        raise InputError(
            f"the report has no trial {outside[0]}; they run from 0 to {len(request.trials) - 1}"
        )
    if absent := set(trials) - {each.position for each in replayable}:
        raise InputError(f"trial {min(absent)} went unchecked, so it has no log to replay")
    return {
        "request_digest": found.report.request_digest,
        "result_digest": found.report.result_digest,
        "samples": samples,
        "steps": default_steps(min(samples, len(replayable))) if steps is None else steps,
        "named": sorted(set(trials)),
        "autocast": autocast,
    }


def replayable_profiles(found: VerifiedReport, offer: Offer) -> list[Profile]:
    """The profiles under which the report's replayable logs were sampled, the commonest first."""
    parts = [part for each in _replayable(found) for part in each.parts if part.digest]
    targets = {part.target.profile.digest: part.target for part in parts}
    used = Counter(part.target.profile.digest for part in parts)
    profiles = []
    for target in (targets[digest] for digest, _ in used.most_common()):
        sampler = target.profile.repeatable_sampler
        if sampler and target.detector.parent:
            # A probe is no sampling run. It stands for the offered profile that it was made from.
            alike = [each for each in offer.profiles if each.sampler == sampler]
            profiles.append((alike or offer.profiles)[0])
        elif sampler:
            profiles.append(target.profile)
    return profiles


def _replayable(found: VerifiedReport) -> list[Replayable]:
    result = found.report.result
    if isinstance(result, Inspection):
        raise InputError("an inspection has no logs to replay; give the report of an audit")
    return replayable_samples(found.request, result)


def scan_alike(one: Profile, other: Profile) -> bool:
    """A call's arguments do not reach the scan."""
    first, second = (
        (each.shape, each.sampler and replace(each.sampler, arguments={}, opaque_inputs=()))
        for each in (one, other)
    )
    return first == second
