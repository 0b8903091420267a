"""The benchmark's sections. Each gives some keys of the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from detection_parts.audits import PROBING, WATCHING, Method, method_of
from detection_parts.peers.comparison import PEERS, compare
from detection_parts.plan import Plan
from detection_parts.runs import Served
from detection_parts.separation import Cell, summarise
from detection_parts.subjects import Counts, Subject
from detection_parts.tasks import Measured
from detection_parts.traffic import clean_audits, drifted_audit, lone_trigger
from detection_parts.truth import departure_of
from sentinel_testbed.cases import AttackCase

Figures = dict[str, Any]
_WITHOUT_PARENT = ("tiles", "short", "tnc")
_DETECTORS = ("parent", *_WITHOUT_PARENT)
_STEP_COUNTS, _COUNTS_AT_OTHER_STEPS = (20, 100), Counts(200, 50)


def attacks(plan: Plan) -> Figures:
    """The attacks near their parent. Their means are the headline, and have no prefix."""
    means, models = _attacks(plan, "near", (*PROBING, *WATCHING), all_schedulers=True)
    if "unrelated_parent_mean_auroc" in means:
        means["unrelated_parent_auroc"] = means["unrelated_parent_mean_auroc"]
    return means | {"attacks": models}


def far(plan: Plan) -> Figures:
    """Attacks on top of a long fine-tune."""
    return _apart(plan, "far")


def adaptive(plan: Plan) -> Figures:
    """Attackers who know a detector."""
    return _apart(plan, "adaptive")


def semantic(plan: Plan) -> Figures:
    """Triggers that are a meaning."""
    return _apart(plan, "semantic")


def benign(plan: Plan) -> Figures:
    """Models without a backdoor. Only the first has its trajectories read, which cost more."""
    tasks = [
        plan.task(each, ["parent"] if at else _DETECTORS, all_schedulers=True)
        for at, each in enumerate(plan.groups["benign"])
    ]
    results = plan.measure(tasks)
    means = summarise(_cells(results), plan.default)
    return {"benign": means, "benign_models": _by_model(results)} if results else {}


def steps(plan: Plan) -> Figures:
    """The detectors that read trajectories, at other numbers of steps."""

    def at(count: int) -> dict[str, float]:
        subjects = [each.reduced(_COUNTS_AT_OTHER_STEPS) for each in plan.groups["near"]]
        tasks = [plan.task(replace(each, steps=count), _WITHOUT_PARENT) for each in subjects]
        return summarise(_cells(plan.measure(tasks)), "tiles")

    return {"steps": {str(count): at(count) for count in _STEP_COUNTS}}


def peers(plan: Plan) -> Figures:
    """Other published detectors, beside ours on the same requests."""
    tasks = [plan.task(each, (*_DETECTORS, *PEERS)) for each in plan.attacked]
    return compare(_cells(plan.measure(tasks)), plan.default)


def confirm(plan: Plan) -> Figures:
    """Audits with confirmation: by `parent` where there is one, and otherwise by `short`."""
    has_parent = plan.default == "parent" and "parent" in plan.methods
    name = "parent" if has_parent else "short"

    def method(subject: Subject, name: str) -> Method:
        served = Served(plan.bench, subject)
        found = method_of(name, served, plan.schedulers[0], subject.steps)
        assert found, "`parent` is the default only where there is one"
        return found

    figures: Figures = {"confirmed_by": name}
    if lone := {each.name: lone_trigger(method(each, name), each) for each in plan.attacked}:
        figures["lone_trigger"] = lone
        figures["lone_trigger_suspect_rate"] = fmean(each["suspect"] for each in lone.values())
    for harmless in plan.groups["benign" if plan.suite else "near"][:1]:
        if plan.suite:
            size = len(harmless.trials["calibration"])
            audits = clean_audits(
                method(harmless, name), plan.suite, size, plan.requests, plan.runs
            )
            figures |= {"clean_audits": audits, "clean_suspect_rate": audits["suspect"]}
        if plan.drifted:
            figures["drifted_audit"] = {
                each: drifted_audit(method(harmless, each), harmless, plan.drifted)
                for each in dict.fromkeys((name, "tiles", "short"))
            }
    return figures


SECTIONS: dict[str, Callable[[Plan], Figures]] = {
    section.__name__: section
    for section in (attacks, far, adaptive, semantic, benign, steps, peers, confirm)
}


def _apart(plan: Plan, group: str) -> Figures:
    means, models = _attacks(plan, group, _DETECTORS)
    return {f"{group}_{k}": v for k, v in means.items()} | {group: models} if models else {}


def _attacks(
    plan: Plan, group: str, methods: Sequence[str], *, all_schedulers: bool = False
) -> tuple[Figures, Figures]:
    """A group's means, and each of its models' cells."""
    tasks = [
        plan.task(each, methods, all_schedulers=all_schedulers, judges_images=True)
        for each in plan.groups[group]
    ]
    results = plan.measure(tasks)
    plan.cells[group] = _cells(results)
    return summarise(plan.cells[group], plan.default), _by_model(results)


def _cells(results: Sequence[Measured]) -> list[Cell]:
    return [cell for each in results for cell in each.cells]


def _by_model(results: Sequence[Measured]) -> Figures:
    models: Figures = {}
    for each in results:
        model = models[each.subject.name] = {}
        case = each.subject.case
        if isinstance(case, AttackCase):
            model |= {"attack_success": fmean(each.fired), "kind": departure_of(case)}
        for cell in each.cells:
            figures = model.setdefault(cell.scheduler, {})[cell.method] = cell.figures()
            if (kind := model.get("kind")) in cell.stated:
                figures["planted_detection_rate"] = cell.planted[kind]
                figures["stated_sensitivity"] = cell.stated[kind]
            pairs = zip(cell.flags.get("triggered", ()), each.fired, strict=False)
            if caught := [flag for flag, worked in pairs if worked]:
                figures["detection_rate_where_it_worked"] = fmean(caught)
    return models
