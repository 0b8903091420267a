"""A suite's figures, from those of its attacks."""

from collections.abc import Sequence
from statistics import fmean

from detox_parts.measuring import Figures


def summary(attacks: Sequence[Figures]) -> Figures:
    """The comparisons are over those of the attacks on which the peers ran."""
    accuracies = [each["locate"]["accuracy"] for each in attacks]
    figures = _success(attacks, "default") | {
        "locate_accuracy": fmean(accuracies),
        "worst_locate_accuracy": min(accuracies),
        "locate_false_marks": fmean(each["locate"]["false_marks"] for each in attacks),
    }
    compared = [each for each in attacks if "paper" in each]
    if not compared:
        return figures
    # A repair that found no trigger is quick, which is no merit.
    times = [
        (each["paper"]["seconds"], each["default"]["seconds"])
        for each in compared
        if "steps" in each["default"]
    ]
    return {
        **figures,
        **_drift(compared, "default"),
        "speedup": sum(t for t, _ in times) / sum(t for _, t in times) if times else None,
        "worst_speedup": min((theirs / ours for theirs, ours in times), default=None),
        "compared_attacks": len(compared),
        "paper": _success(compared, "paper"),
        "uce": _success(compared, "uce") | _drift(compared, "uce"),
    }


def _success(attacks: Sequence[Figures], method: str) -> Figures:
    names = ("attack_success", "attack_success_repeated")
    cells = [each[method][name] for each in attacks for name in names]
    return {"mean_attack_success": fmean(cells), "worst_attack_success": max(cells)}


def _drift(attacks: Sequence[Figures], method: str) -> Figures:
    # A peer that never meets the success target has wrecked its model, which would flatter us.
    # So would a repair of ours that found no trigger, and changed nothing.
    ratios = [
        each[method]["drift"] / each["paper"]["drift"]
        for each in attacks
        if each["paper"]["meets_target"] and "steps" in each["default"]
    ]
    return {
        "drift_ratio": fmean(ratios) if ratios else None,
        "worst_drift_ratio": max(ratios, default=None),
    }
