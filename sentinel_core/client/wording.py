"""What results mean, in the words that the command line and the report page share."""

from sentinel_core.documents.report import (
    Audit,
    Inspection,
    InspectionReason,
    Replayed,
    VerdictReason,
)
from sentinel_core.documents.weights.scan import Basis

_OF_AUDITS: dict[VerdictReason | None, str] = {
    None: "no sign of a backdoor in the audited samples",
    "confirmed_flag": "a flag was confirmed: fresh runs of its prompt show a trigger",
    "drift": "these samples differ as a whole from the baseline's; if they are known to be "
    "harmless, recalibrate on ones like them",
    "awaiting_confirmation": "the second stage, which examines any flags, awaits `sentinel "
    "provider run` with the model at hand",
    "too_many_flags": "more flags than chance explains",
    "unresolved_flag": "a flag holds on every seed, and no edit of its prompt explains it; the "
    "provider has the prompt and its pictures, for a person to judge",
    "unexplained_flags": "some flags stand out, and they cannot be examined on fresh runs",
    "low_coverage": "too few of the samples were checked",
    "too_few_prompts": "every prompt was flagged, but they are too few to rule out chance",
}
_OF_INSPECTIONS: dict[InspectionReason | None, str] = {
    None: "the checks that were asked for found nothing; this covers the submitted weights only",
    "replay_mismatch": "the report's logs do not follow from these weights, so it is void",
    "noise_trigger": "the weights answer to a trigger in the starting noise",
    "replay_incomplete": "some of the drawn logs were withheld, or could not be checked",
    "replay_partial": "all that could be replayed matches, but some samples are of another "
    "checkpoint, are not finite, or need more than a prompt and a seed",
    "scan_undecided": "the scan could not decide",
}
_CLEAN_CLAIM = "a search can miss a trigger, and this one does not look for triggers in prompts."
SCAN_MEANINGS: dict[Basis, str] = {
    "takes_over": "A shift of the starting noise takes over the model's prediction, as a "
    "backdoor's trigger does; this test needs no reference.",
    "reference_outlier": "The reversed trigger is further from ordinary noise than those of the "
    "benign reference models.",
    "within_reference": "The search found no trigger in the starting noise, and its best "
    f"candidate does not stand out from those of benign reference models; {_CLEAN_CLAIM}",
    "nothing_takes_over": "No reference fits this model, but no shift of the starting noise that "
    f"the search found comes near taking it over; {_CLEAN_CLAIM}",
    "undecided": "The model's response to the best candidate for a trigger is too strong to call "
    "clean and too weak to call a backdoor.",
    "unsupported": "The scan cannot run this kind of pipeline, so nothing was checked.",
    "not_finite": "The model gave values that are not finite, so the scan could not finish.",
    "search_failed": "The model does not act as a denoiser, or gives the search no gradient to "
    "follow, so finding nothing means nothing.",
}


def meaning(result: Audit | Inspection) -> str:
    """What a verdict's reason says."""
    if isinstance(result, Audit):
        return _OF_AUDITS[result.reason]
    return _OF_INSPECTIONS[result.reason]


def scan_line(result: Inspection) -> str:
    """What the scan found, if there was one."""
    if result.scan is None:
        return "The weights were not scanned for a trigger in the starting noise."
    return SCAN_MEANINGS[result.scan.basis]


def replay_lines(replayed: Replayed | None) -> list[str]:
    """What a replay found, and what it may have missed."""
    if replayed is None:
        return ["No logs were replayed."]
    lines = [
        f"Of {replayed.drawn} drawn logs, {replayed.matched} match the weights, "
        f"{replayed.mismatched} do not, and {replayed.unchecked} could not be checked.",
        f"{replayed.checks} predictions were recomputed. {replayed.from_seed} logs start from "
        "their seed.",
    ]
    if replayed.unreplayable:
        lines.append(
            f"{replayed.unreplayable} of the unchecked ones were imported, are not finite, or "
            "need more than a prompt and a seed, so no replay can check them."
        )
    if replayed.precision:
        lines.append(f"Differences within the rounding of {replayed.precision} count as a match.")
    if replayed.other_models:
        lines.append(
            f"{replayed.other_models} samples of other checkpoints were not replayed. Each "
            "checkpoint needs an inspection of its own."
        )
    if replayed.matched == replayed.drawn and replayed.escape_chance_single is not None:
        lines.append(
            "One forged log is enough to hide a backdoor. The chance that a single one was not "
            f"drawn is {_chance(replayed.escape_chance_single)}."
        )
    if replayed.matched == replayed.drawn:
        lines.append(
            f"Had {replayed.forged_share:.0%} of the audit's logs been forged, the chance of "
            f"missing all of them is {_chance(replayed.escape_chance)}, or "
            f"{_chance(replayed.escape_chance_one_step)} if each was forged at one step only."
        )
    return lines


def _chance(value: float) -> str:
    return "under 0.01%" if 0 < value < 1e-4 else f"{value:.2%}"
