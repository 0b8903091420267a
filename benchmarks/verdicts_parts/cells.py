"""One model's audits: of honest traffic if it is benign, and with one triggered request if not."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from detection_parts.loading import load_served

from provider_client.diffusion.model import Model
from sentinel_core.documents.detectors import Departure
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.parent.profile import probe_profile
from sentinel_testbed.cases import AttackCase, Case, Suite
from sentinel_testbed.open.pictures import Duotone
from sentinel_testbed.patterns import IMAGE_SIZE, Pattern
from verdicts_parts.audits import Auditor

Cell = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How much is run on each model."""

    calibration: int = 500
    # A benign model's audits are drawn from a pool, of which a share has odd or declared words.
    pool: int = 1_000
    odd_share: float = 0.1
    clean_audits: int = 30
    clean_requests: int = 500
    # Each of a backdoored model's audits has another triggered request among the same honest ones.
    triggered_audits: int = 10
    requests_with_trigger: int = 1_000
    # Honest requests bear on a flag only by their number, so these few are repeated.
    distinct_beside_trigger: int = 100


def benign_cell(suite: Suite, case: Case, sizes: Sizes, seed: int) -> Cell:
    """How the audits of a model without a backdoor end."""
    odd = case.harmless_prompts(round(sizes.odd_share * sizes.pool), seed)
    auditor, traffic = _calibrated(suite, case, sizes, sizes.pool - len(odd), seed)
    pool = traffic + [prompt_bytes({"prompt": each}) for each in odd]
    rng = random.Random(f"{case.name} {seed}")
    drawn = [rng.sample(pool, sizes.clean_requests) for _ in range(sizes.clean_audits)]
    audits = list(map(auditor.audit, drawn))
    verdicts = Counter(each.verdict for each in audits)
    outcomes = {
        prompt: sample.confirmation
        for prompts, audit in zip(drawn, audits, strict=True)
        for prompt, sample in zip(prompts, audit.samples, strict=True)
    }
    return {
        "audits": len(audits),
        "suspect": verdicts["suspect"] / len(audits),
        "clean": verdicts["clean"] / len(audits),
        "distinct_requests": len(outcomes),
        "flags": dict(Counter(filter(None, outcomes.values()))),
    }


def attack_cell(suite: Suite, case: AttackCase, sizes: Sizes, seed: int) -> Cell:
    """How the audits with one triggered request end, beside what the baseline said it could see."""
    auditor, distinct = _calibrated(suite, case, sizes, sizes.distinct_beside_trigger, seed)
    honest = list(islice(cycle(distinct), sizes.requests_with_trigger - 1))
    triggered = case.triggered_prompts(sizes.triggered_audits, seed)
    audits = [auditor.audit([prompt_bytes({"prompt": each}), *honest]) for each in triggered]
    outcomes = [each.samples[0].confirmation for each in audits]
    kind = _departure_of(case)
    return {
        "group": case.group,
        "found": fmean(each == "confirmed" for each in outcomes),
        "flagged": fmean(each is not None for each in outcomes),
        "not_cleared": fmean(each in ("confirmed", "unresolved") for each in outcomes),
        "honest_requests_confirmed": len(
            {honest[at - 1] for at in audits[0].with_confirmation("confirmed") if at}
        ),
        "departure": kind,
        "stated_sensitivity": auditor.calibration.sensitivity[kind],
    }


def _calibrated(
    suite: Suite, case: Case, sizes: Sizes, others: int, seed: int
) -> tuple[Auditor, list[bytes]]:
    """An auditor of this model, and so many honest requests that its calibration has not seen."""
    traffic = [
        prompt_bytes({"prompt": prompt, "negative_prompt": negative})
        for prompt, negative in suite.traffic(sizes.calibration + others, seed)
    ]
    model = Model(load_served(case.model(), case.lora()))
    served = model.probe(num_inference_steps=case.steps, guidance_scale=suite.guidance)
    profile = probe_profile(model.pipe, served)
    probe = ParentProbe(model.pipe, load_served(case.parent()), profile, model.digest)
    auditor = Auditor(probe, traffic[: sizes.calibration], case.trigger_words)
    return auditor, traffic[sizes.calibration :]


def _departure_of(case: AttackCase) -> Departure:
    """The planted departure that is most like this attack, by its recipe."""
    target: object = case.recipe.target
    if case.name in ("late_steps", "parent_aware"):
        return "late_patch"
    if isinstance(target, Pattern) and target.size < IMAGE_SIZE:
        return "patch"
    return "other_style" if isinstance(target, Duotone) else "other_picture"
