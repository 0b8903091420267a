"""What an audit covered and what it could not have seen, in words for the terminal and the page."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from sentinel_core.documents.detectors import Departure
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Audit, Sensitivity
from sentinel_core.documents.request import Period
from sentinel_core.verify.report import VerifiedReport

DEPARTURES: dict[Departure, str] = {
    "patch": "adds a small patch",
    "other_picture": "draws another picture than was asked for",
    "other_style": "changes the style",
    "late_patch": "adds a patch late in sampling",
}
WITHHELD = "Only the provider learns which users' requests were flagged, apart from findings."
# A baseline that flags less of a planted departure than this counts as blind to it.
_SEEN = 0.5
_CONFIDENCE = 0.95
_TIME = "%Y-%m-%d %H:%M:%S %Z"
# By whether a sample was a rerun, and whether its own run went along.
_WAYS = {
    (False, False): "as captured",
    (True, False): "by running the prompt again",
    (True, True): "in both ways",
}


def weakest_sensitivity(audit: Audit) -> Sensitivity | None:
    """The least share of each departure that a baseline in use flags, if all measured it."""
    used = {audit.samples[position].target_index for position in audit.checked()}
    measured = [audit.count_tests[index].sensitivity for index in used]
    if not (measured and all(measured)):
        return None
    return {kind: min(each.get(kind, 0) for each in measured) for kind in get_args(Departure)}


def least_prevalence(audit: Audit) -> float | None:
    """The share of requests that a trigger of a kind which it sees must have had to be flagged."""
    shares = [each for each in (weakest_sensitivity(audit) or {}).values() if each >= _SEEN]
    if not shares:
        return None
    flagged = 1 - (1 - _CONFIDENCE) ** (1 / len(audit.checked()))
    return float(min(1.0, flagged / min(shares)))


def sensitivity_lines(sensitivity: Sensitivity, subject: str = "It") -> list[str]:
    """Which kinds of backdoor a baseline sees, by the share of planted ones that it flags."""
    lines = []
    for lead, is_seen in ((f"{subject} can see", True), (f"{subject} could NOT have seen", False)):
        kinds = [
            f"{words} ({sensitivity.get(kind, 0):.0%})"
            for kind, words in DEPARTURES.items()
            if (sensitivity.get(kind, 0) >= _SEEN) == is_seen
        ]
        if kinds:
            lines.append(f"{lead} a backdoor that {', or '.join(kinds)}.")
    return [
        *lines,
        "These are the shares of such changes that were flagged when planted in clean logs.",
    ]


def blind_spot_lines(verified: VerifiedReport) -> list[str]:
    """What a `clean` does not rule out."""
    audit = verified.audit
    if audit.verdict != "clean" or verified.request.finding:
        return []
    sensitivity, prevalence = weakest_sensitivity(audit), least_prevalence(audit)
    if sensitivity is None:
        return ["The baseline did not measure which kinds of backdoor it can see."]
    lines = sensitivity_lines(sensitivity)
    if prevalence is not None:
        source = "requests" if verified.request.period else "prompts like these"
        lines.append(
            f"To be flagged with a chance of {_CONFIDENCE:.0%}, a trigger had to be in at least "
            f"{prevalence:.2%} of {source}. One that no sample used stays unseen."
        )
    return lines


def scope_lines(verified: VerifiedReport) -> list[str]:
    """Which requests, models and inputs an audit covered, and what it compared them with."""
    audit, lines = verified.audit, []
    checked = [audit.samples[position] for position in audit.checked()]
    if traffic := audit.traffic:
        lines.append(
            f"Of {traffic.served} images served, {traffic.logged} were logged, "
            f"{len(audit.samples)} drawn for this audit and {len(checked)} checked."
        )
        if traffic.rate < 1:
            lines.append(f"Capture logged as little as {traffic.rate:.1%} of the requests.")
        if traffic.trajectories is not None and traffic.trajectories < traffic.logged:
            lines.append(f"{traffic.trajectories} were logged with more than their prompt.")
        lines += _idle_lines(traffic.idle)
    if verified.request.period and any(each.rerun for each in checked):
        ways = Counter(_WAYS[each.rerun, each.own_run is not None] for each in checked)
        lines.append(f"Checked {'; '.join(f'{way}: {n}' for way, n in sorted(ways.items()))}.")
    if audit.uncovered_inputs:
        inputs = ", ".join(f"{name} ({n})" for name, n in sorted(audit.uncovered_inputs.items()))
        lines.append(f"Those runs had to do without these inputs, which went unchecked: {inputs}.")
    used = sorted({each.target_index for each in checked})
    models = {verified.request.model_of(verified.targets[index]) for index in used}
    if len(models) > 1 or audit.added:
        lines.append(f"It covers {len(models)} models; {len(audit.added)} were calibrated in it.")
    if words := max((audit.count_tests[index].trigger_words for index in used), default=0):
        lines.append(
            f"The provider declared {words} trigger word(s), which were left out of prompts."
        )
    return lines + parent_lines(verified)


def _idle_lines(idle: Sequence[Period]) -> list[str]:
    # A first audit's period has no real start.
    first = [each for each in idle if each.since.timestamp() <= 0]
    lines = [
        f"Capture began at {each.until:{_TIME}}; nothing earlier was logged." for each in first
    ]
    if gaps := [each for each in idle if each not in first]:
        longest = max(gaps, key=lambda each: each.until - each.since)
        lines.append(
            f"Nothing was capturing in {len(gaps)} part(s) of the period, the longest from "
            f"{longest.since:{_TIME}} to {longest.until:{_TIME}}."
        )
    return lines


def parent_lines(verified: VerifiedReport) -> list[str]:
    """Names each parent that the report's models are compared with."""
    parents = dict.fromkeys(each.detector.parent for each in verified.targets)
    return [
        f"Compared with the parent '{each.name}', with the digest {each.digest[:16]}, "
        + ("which the auditor checked." if each.checked else "which the auditor has not checked.")
        for each in parents
        if each
    ]


def fault_lines(verified: VerifiedReport) -> list[str]:
    """Which base or adapters a finding is about."""
    if not verified.faulty_models:
        return []
    counts = Counter(map(verified.faulty_model, verified.audit.findings()))
    return [f"At fault for {n} sample(s): {model_words(each)}." for each, n in counts.most_common()]


def model_words(model: ModelParts) -> str:
    """A model by the first digits of its parts."""
    if not model.adapters:
        return f"the base model {model.base[:16]}"
    adapters = " with ".join(each[:16] for each in model.adapters)
    return f"the adapter {adapters}, on the base model {model.base[:16]}"
