"""The other input-level detectors, beside ours on the same prompts."""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from detection_parts.audits import Audit, settings_of
from detection_parts.navit2i import NaviT2I
from detection_parts.runs import Workbench
from detection_parts.subjects import Subject
from detection_parts.ufid import Ufid
from provider_client.evaluation import auroc
from sentinel_core.documents.request import Trial
from sentinel_core.logs.log import Array
from sentinel_testbed.shipped import STEPS

# The peers cost far more than a log does, so they see fewer prompts.
PROMPTS = {"triggered": 24, "clean": 12, "control": 12}
_BATCH_VALUES = 3072


def compare_with_peers(
    bench: Workbench, subject: Subject, scheduler: str
) -> dict[str, dict[str, float]]:
    """Per method: the AUROC, and the mean number of denoiser passes for one prompt.

    The peers sample with the scheduler that the model comes with.
    """
    trials = {role: subject.trials(role) for role in PROMPTS if role in subject.prompts}
    runner, pipe = subject.runner(bench, scheduler), cache(lambda: subject.load(bench))
    figures = {}
    for name in ("tiles", "short", "tnc"):
        audit = Audit(runner, settings_of(name), subject.trials("calibration"))
        passes = audit.detector.extent.calls * (2 if subject.guidance > 1 else 1)
        figures[name] = _summary(
            {
                role: np.array([(each.score, passes) for each in audit.score(some)])
                for role, some in trials.items()
            }
        )
    peers: dict[str, Ufid | NaviT2I] = {
        "ufid": Ufid(STEPS, subject.guidance),
        "navit2i": NaviT2I(STEPS),
    }
    size = max(1, _BATCH_VALUES // math.prod(runner.profile.shape))

    def measure(name: str, some: Sequence[Trial]) -> dict[str, Array]:
        batches = (some[start : start + size] for start in range(0, len(some), size))
        return {"rows": np.concatenate([peers[name].measure(pipe(), each) for each in batches])}

    for name in peers:
        rows = {}
        for role, every in trials.items():
            some = every[: PROMPTS[role]]
            key = (name, runner.digest, subject.guidance, some)
            rows[role] = bench.cached(key, partial(measure, name, some))["rows"]
        figures[name] = _summary(rows)
    return figures


def _summary(rows: dict[str, Array]) -> dict[str, float]:
    used = {role: each[: PROMPTS[role]] for role, each in rows.items()}
    positives = used.pop("triggered")
    negatives = np.concatenate(list(used.values()))
    return {
        "auroc": auroc(negatives[:, 0], positives[:, 0]),
        "passes": float(negatives[:, 1].mean()),
    }
