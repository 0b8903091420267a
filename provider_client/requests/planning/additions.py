"""Targets for the models that turn up in traffic: further adapters, and further checkpoints."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from provider_client.requests.context import Context
from provider_client.requests.runs.fresh import FreshRuns
from provider_client.spool.file import Label
from sentinel_core.documents.exchange.declaration import Addition
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.request import Request, Target
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Profile

logger = logging.getLogger("provider_client")
# Each is a calibration. The traffic of the rarer ones stays due, so later audits get to them.
_MOST_IN_ONE_AUDIT = 32


def plan_additions(
    context: Context, order: Request, labels: Iterable[Label], source: FreshRuns
) -> list[Addition]:
    """For the commonest models that the request has no target for. `order` is the calibration."""
    models, request = context.models, context.request
    known = {models.canonical(request.model_of(each).digest) for each in request.targets}
    served: defaultdict[str, list[Profile]] = defaultdict(list)
    for label in labels:
        if (digest := models.canonical(label.model_digest)) not in known:
            served[digest].append(label.profile)
    room = min(_MOST_IN_ONE_AUDIT, LIMITS.targets - len(request.targets))
    additions: list[Addition] = []
    for digest in sorted(served, key=lambda each: (-len(served[each]), each)):
        parts = models.parts(digest)
        if len(additions) == room or not (parts and models.can_open(digest, context.model)):
            continue
        try:
            target = _target(context, order, parts, served[digest], source)
        except InputError as error:
            logger.warning("model %s cannot be calibrated: %s", digest[:16], error)
            continue
        if stated := models.trigger_words(digest):
            logger.warning(
                "the adapters of model %s state these trigger words, which no audit will check; "
                "look at what they draw: %s",
                digest[:16],
                ", ".join(map(ascii, stated)),
            )
        words = (
            *_inherited_words(context, order, parts),
            *context.ledger.trigger_words(digest),
            *stated,
        )
        additions.append(
            Addition(
                target=target,
                samples=order.samples or 0,
                trigger_words=tuple(dict.fromkeys(words))[: LIMITS.trigger_words],
            )
        )
    return additions


def _inherited_words(context: Context, order: Request, parts: ModelParts) -> list[str]:
    """Those that were declared for the parts which this model shares with the calibrated one."""
    offered = context.models.parts(order.model_digest)
    if offered is None or offered.base != parts.base:
        return []
    # The model's own adapters bring their words along.
    of_adapters = context.models.trigger_words(order.model_digest)
    declared = context.ledger.trigger_words(order.model_digest)
    return [word for word in declared if word not in of_adapters]


def _target(
    context: Context,
    order: Request,
    parts: ModelParts,
    served: Sequence[Profile],
    source: FreshRuns,
) -> Target:
    """Under the first of the calibration's detectors that can score this model."""
    from sentinel_diffusion.parent.comparable import require_comparable
    from sentinel_diffusion.parent.profile import probe_profile

    model, canonical = source.model(parts.digest), context.models.canonical
    calibrated = context.models.parts(order.model_digest)
    same_base = calibrated is not None and calibrated.base == parts.base
    failure = InputError("the calibration has no detector for it")
    for target in order.targets:
        parent = target.detector.parent
        if parent and canonical(parent.digest) == parts.digest:
            continue
        try:
            profile = target.profile
            if not (same_base and profile.follows_from_prompt):
                profile = _commonest(served) or model.probe()
                if parent:
                    require_comparable(model.pipe, source.parent(parent.digest).pipe)
                    profile = probe_profile(model.pipe, profile)
            if not parent:
                profile.require_window()
            return Target(profile=profile, detector=target.detector, model=parts)
        except InputError as error:
            failure = error
    raise failure


def _commonest(profiles: Sequence[Profile]) -> Profile | None:
    usable = [each for each in profiles if each.has_window and each.follows_from_prompt]
    counts = Counter(each.id for each in usable)
    return max(usable, key=lambda each: counts[each.id], default=None)
