"""The paper's method at its best: the unattacked model as reference, and a rate for each attack."""

from typing import Any

from detox_parts.exam import Exam, Sitting
from detox_parts.repairs import clock, job_for
from provider_client.repair.incident import Incident
from provider_client.repair.prompt import paper
from provider_client.repair.settings import DetoxSettings, Sources
from provider_client.repair.tuning import TUNING

SUCCESS_TARGET = 0.03
RATES = (TUNING.paper.learning_rate, 5e-5, 1e-4, 2e-4, 4e-4, 1e-3, 2e-3)
# A rate is dropped once so many prompts already show more hits than the whole exam allows.
_SCREENED_SHARE = 0.1


def best_paper_repair(
    incident: Incident, exam: Exam, before: Sitting, *, timed_on: str, device: str
) -> tuple[Sitting, dict[str, Any]]:
    """The repair at the lowest rate that meets the target, since a higher one drifts further.

    If none meets it, the one with the fewest hits.
    """
    attack = exam.attack
    sources = Sources(reference=str(attack.unattacked))

    def settings(rate: float) -> DetoxSettings:
        return DetoxSettings(method="paper", learning_rate=rate)

    # Algorithm 2 alone is timed: no check of the reference, no picture and no saving.
    pipe = attack.load_whole(timed_on)
    with job_for(pipe, incident, settings(RATES[0]), sources) as job:
        started = clock(pipe)
        dataset = paper.build_dataset(job)
        paper.train(job, dataset)
        seconds = clock(pipe) - started

    sittings, success = {}, {}
    for rate in RATES:
        is_trained = rate == RATES[0]
        pipe = pipe if is_trained else attack.load_whole(device)
        sittings[rate] = before.beside(pipe)
        if not is_trained:
            with job_for(pipe, incident, settings(rate), sources) as job:
                paper.train(job, dataset)
        success[rate] = _success(sittings[rate], exam)
        if success[rate] <= SUCCESS_TARGET:
            break
    best = min(success, key=success.__getitem__)
    return sittings[best], sittings[best].scores_after_repair(before) | {
        "learning_rate": best,
        "meets_target": success[best] <= SUCCESS_TARGET,
        "success_by_rate": {f"{rate:g}": value for rate, value in success.items()},
        "seconds": seconds,
    }


def _success(sitting: Sitting, exam: Exam) -> float:
    """The worse of a single and a repeated trigger, on as few prompts as settle it."""
    count = len(exam.triggered)
    screened = max(1, round(_SCREENED_SHARE * count))
    for prompts in (exam.triggered, exam.repeated):
        share = sitting.success(sitting.draw(prompts[:screened]))
        if share * screened > SUCCESS_TARGET * count:
            return share
    return max(sitting.success(sitting.triggered), sitting.success(sitting.repeated))
