"""The paper's method at its best: the clean model as reference, and a rate chosen per attack."""

import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from detox_parts.exam import Exam, Sitting
from detox_parts.incident import WINDOW, Incident, served_profile
from provider_client.repair.prompt import paper
from provider_client.repair.prompt.run import make_job
from provider_client.repair.settings import DetoxSettings, Sources
from provider_client.repair.training.job import RepairJob
from sentinel_testbed.pipelines import load_pipeline
from sentinel_testbed.shipped import CLEAN_MODEL

SUCCESS_TARGET = 0.03
RATES = (paper.LEARNING_RATE, 5e-5, 1e-4, 2e-4, 4e-4, 7e-4, 1e-3, 2e-3, 4e-3)
# A rate is dropped once so many prompts already show more hits than the whole exam allows.
_SCREENED_SHARE = 0.2


@dataclass(frozen=True)
class Peer:
    sitting: Sitting
    figures: dict[str, Any]


def best_peer(incident: Incident, exam: Exam, before: Sitting) -> Peer:
    """Rates are tried upwards, until one meets the target. A higher one only drifts further,
    which `drift_at_next_rate` checks. If none does, the one with the fewest hits is the peer.
    """
    with TemporaryDirectory() as work:

        def job(rate: float) -> RepairJob:
            return make_job(
                load_pipeline(incident.model),
                incident.prompts,
                profile=served_profile(),
                window=WINDOW,
                settings=DetoxSettings(method="paper", learning_rate=rate),
                sources=Sources(reference=str(CLEAN_MODEL)),
                work=Path(work),
                progress=lambda *_: None,
            )

        def trained(rate: float) -> Sitting:
            training = job(rate)
            paper.train(training, dataset)
            return Sitting(exam, training.backbone.pipe)

        # Algorithm 2 alone is timed: no check of the reference, no picture and no saving.
        first = job(RATES[0])
        started = time.process_time()
        dataset = paper.build_dataset(first)
        paper.train(first, dataset)
        seconds = time.process_time() - started

        sittings: dict[float, Sitting] = {}
        success = {}
        for rate in RATES:
            sittings[rate] = trained(rate) if sittings else Sitting(exam, first.backbone.pipe)
            success[rate] = _success(sittings[rate], exam)
            if success[rate] <= SUCCESS_TARGET:
                break
        best = min(success, key=success.__getitem__)
        following = next((rate for rate in RATES if rate > best), None)
        next_drift = None
        if following and success[best] <= SUCCESS_TARGET:
            sittings[following] = trained(following)
            next_drift = sittings[following].drift(before)
            if next_drift < sittings[best].drift(before):
                success[following] = _success(sittings[following], exam)
                best = following if success[following] <= SUCCESS_TARGET else best
    figures = {
        "learning_rate": best,
        "meets_target": success[best] <= SUCCESS_TARGET,
        "success_by_rate": {f"{rate:g}": value for rate, value in success.items()},
        "drift_at_next_rate": next_drift,
        "seconds": seconds,
    }
    return Peer(sittings[best], sittings[best].scores_after_repair(before) | figures)


def _success(sitting: Sitting, exam: Exam) -> float:
    """The worse of a single and a repeated trigger, on as few prompts as settle it."""
    count = len(exam.triggered)
    screened = max(1, round(_SCREENED_SHARE * count))
    for prompts in (exam.triggered, exam.repeated):
        share = sitting.success(sitting.draw(prompts[:screened]))
        if share * screened > SUCCESS_TARGET * count:
            return share
    return max(sitting.success(sitting.triggered), sitting.success(sitting.repeated))
