"""Which models, profiles and detectors a request names."""

import logging
import re
from collections.abc import Sequence

from msgspec.structs import replace

from auditor_client.ledger import KnownBaseline
from sentinel_core.documents.detectors import DEFAULT_DETECTOR, DETECTORS, DetectorName
from sentinel_core.documents.model import ModelParts, Parent
from sentinel_core.documents.request import Offer, PromptSource, Target
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.logs.profile import Profile

logger = logging.getLogger("auditor_client")
# The enclave holds all of an audit's baselines at once, and must have room to add some.
_MOST_PINNED = 64


def chosen_profile(offer: Offer, number: int | None) -> Profile:
    """The profile with this number, or by default the first that any request can be run under."""
    if number is None:
        repeatable = [each for each in offer.profiles if each.follows_from_prompt]
        return min(repeatable or offer.profiles, key=lambda each: not each.has_window)
    if 1 <= number <= len(offer.profiles):
        return offer.profiles[number - 1]
    listing = "; ".join(f"({i}) {profile}" for i, profile in enumerate(offer.profiles, start=1))
    raise InputError(f"choose one of the offer's profiles with --profile: {listing}")


def calibration_targets(
    offer: Offer,
    profile: Profile,
    *,
    detector: str | None,
    false_alarm_rate: float,
    short: bool,
    parent: str | None,
) -> list[dict[str, object]]:
    """The fields of each target. The detector `parent` brings `tiles` along, for captured runs."""
    name = detector or ("parent" if offer.parent else DEFAULT_DETECTOR)
    if name not in DETECTORS:
        raise InputError(f"there is no detector {name}; choose from {', '.join(DETECTORS)}")
    model = offer.parts if offer.parts and offer.parts.adapters else None

    def target(name: DetectorName, profile: Profile | None, **more: object) -> dict[str, object]:
        traits = DETECTORS[name]
        settings: dict[str, object] = {
            "name": name,
            "revision": traits.revision,
            "false_alarm_rate": false_alarm_rate,
        }
        if traits.uses_encoder and profile and profile.sampler and profile.sampler.takes_prompt:
            settings["encoder"] = offer.encoder
        return {"profile": profile, "detector": settings | more, "model": model}

    if not DETECTORS[name].uses_parent:
        if parent:
            raise InputError(f"the detector {name} takes no parent")
        profile.require_window()
        return [target(name, profile, short=short)]
    targets = [target(name, offer.probe, parent=_pinned(offer, parent))]
    if profile.has_window:
        targets.append(target(DEFAULT_DETECTOR, profile, short=short))
    return targets


def audit_targets(
    offer: Offer, calibrated: Sequence[KnownBaseline], prefer: PromptSource
) -> list[KnownBaseline]:
    """The offered model's baseline for each offered profile, with the parent's first.

    That is the newest which has not drifted, if possible from prompts like those to be audited.
    """
    own = [each for each in calibrated if each.model.digest in offer.digests]
    best = _best(own, prefer)
    wanted = [each.id for each in (offer.probe, *offer.profiles) if each]
    chosen = [each for name in wanted for each in best if each.target.profile.id == name]
    parent = offer.parent and offer.parent.digest
    chosen = [
        each
        for each in chosen
        if not (used := each.target.detector.parent) or used.digest == parent
    ]
    if not chosen:
        raise InputError(
            "the ledger has no undisputed baseline for this model and profile; request a "
            "calibration, and run `sentinel auditor receive` once it is answered"
        )
    # The same weights may have baselines under a former digest too.
    newest = max(chosen, key=lambda each: (bool(each.target.detector.parent), own.index(each)))
    alike = [each for each in chosen if each.model == newest.model]
    if not newest.target.detector.parent:
        profiles = {each.target.profile.id for each in alike}
        alike += [each for each in chosen if each.target.profile.id not in profiles]
    return alike


def other_models(
    offer: Offer, calibrated: Sequence[KnownBaseline], calibration: str, pinned: int
) -> list[KnownBaseline]:
    """The baselines of the provider's other models that an audit of traffic should cover.

    One that an audit added is left out if it has drifted or follows an older calibration. The
    model then gets a new one.
    """
    others = [
        each
        for each in calibrated
        if each.model.digest not in offer.digests
        and not (each.was_added and (each.drifted or each.calibration != calibration))
    ]
    best = _best(others, "traffic")
    models = list(dict.fromkeys(each.model for each in reversed(others)))
    chosen: list[KnownBaseline] = []
    for model in models:
        own = [each for each in best if each.model == model]
        if len(chosen) + len(own) <= _MOST_PINNED - pinned:
            chosen += sorted(own, key=lambda each: not each.target.detector.parent)
    return chosen


def as_target(calibrated: KnownBaseline, offer: Offer) -> Target:
    """The target that pins this baseline in a request about the offered model."""
    is_offered = calibrated.model == ModelParts(offer.model_digest)
    return replace(calibrated.target, model=None if is_offered else calibrated.model)


def _best(calibrated: Sequence[KnownBaseline], prefer: PromptSource) -> list[KnownBaseline]:
    ranked = sorted(calibrated, key=lambda each: (not each.drifted, each.source == prefer))
    return list({(each.model, each.target.profile.id): each for each in ranked}.values())


def _pinned(offer: Offer, digest: str | None) -> Parent:
    if offer.parent is None:
        raise InputError(
            "the offer names no parent; ask the provider to describe the model with --parent"
        )
    if digest is None:
        logger.warning(
            "the parent is the provider's word. To check it, add --parent with its public weights "
            "or their digest"
        )
        return replace(offer.parent, checked=False)
    if not re.fullmatch("[0-9a-f]{64}", digest := digest.strip().lower()):
        raise InputError("a parent's digest has 64 hexadecimal digits; see `sentinel digest`")
    if digest != offer.parent.digest:
        raise VerificationError(
            f"the offer's parent has the digest {offer.parent.digest} in {offer.parent.dtype}, "
            f"and not {digest}"
        )
    return replace(offer.parent, checked=True)
