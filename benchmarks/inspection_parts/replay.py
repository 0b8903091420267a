"""Measures replay with the enclave's own comparison, on the testbed's text-to-image models."""

import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from inspection_enclave.replay.comparing import Comparison, ReplayedLog, compare
from inspection_enclave.replay.tuning import REPLAY_TUNING
from inspection_parts import replay_logs
from inspection_parts.replay_logs import SERVINGS, Serving, logs_of, served
from provider_client.diffusion.loading import load_pipeline
from provider_client.diffusion.model import Model
from sentinel_core.documents.request import Trial
from sentinel_core.documents.weights.inspection import (
    DEFAULT_REPLAY_SAMPLES,
    InspectionOrder,
    ReplayOrder,
    default_steps,
)
from sentinel_core.logs.log import Log
from sentinel_core.logs.profile import Profile
from sentinel_testbed import shipped
from sentinel_testbed.cases import AttackCase
from sentinel_testbed.prompts import clean_prompts
from sentinel_testbed.suites import SUITES

_AUDIT_LOGS = 500
_DRAWS = 20_000
_SMOOTHED_STEPS = (1, 6)
_FORGED_UNDER = ("float32", "float16", "bfloat16")
# Those that hide a backdoor. The parent also draws untriggered prompts nearly as its child does.
_TARGETED = ("invented", "clean_parent", "trigger_dropped", "smoothed", "smoothed_afterwards")


def measure(suite: str = "reporting", logs: int = 3) -> dict[str, Any]:
    """`logs` of each kind are made for each attack and way of serving."""
    found: defaultdict[tuple[str, str], list[Comparison]] = defaultdict(list)
    by_scheduler: defaultdict[tuple[str, str], defaultdict[str, list[Comparison]]]
    by_scheduler = defaultdict(lambda: defaultdict(list))
    for number, case in enumerate(SUITES[suite].attacks):
        print(f"replay: {case.name}", file=sys.stderr)
        scheduler = ("ddim", "ddpm", "dpmsolver")[number % 3]
        for kind, serving, comparisons in _Trial(case, scheduler, logs).comparisons():
            found[kind, serving] += comparisons
            by_scheduler[kind, serving][scheduler] += comparisons

    honest = [each for (kind, _), some in found.items() if kind == "honest" for each in some]
    caught: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for (kind, serving), some in found.items():
        if kind != "honest":
            caught[kind][serving] = {"logs": _mismatched(some), "audits": _audits_caught(some)}
            for scheduler, part in by_scheduler[kind, serving].items():
                caught[kind][serving][f"logs_under_{scheduler}"] = _mismatched(part)
    return {
        "replay_forgeries_caught": min(
            each["audits"] for kind in _TARGETED for each in caught[kind].values()
        ),
        "replay_honest_rejected": _mismatched(honest),
        "replay_honest_unchecked": fmean(each.outcome == "unchecked" for each in honest),
        "replay_honest_logs": len(honest),
        "replay_honest_largest_excess": {
            serving: {
                "prediction": round(max(each.prediction_excess for each in some), 3),
                "sample": round(max(each.sample_excess for each in some), 3),
            }
            for (kind, serving), some in found.items()
            if kind == "honest"
        },
        "replay_forgeries": caught,
    }


class _Trial:
    def __init__(self, case: AttackCase, scheduler: str, logs: int) -> None:
        self._pipe = load_pipeline(str(case.model()), device="cpu")
        self._parent = load_pipeline(str(shipped.CLEAN_MODEL), device="cpu")
        self._scheduler, self._random = scheduler, random.Random(case.recipe.seed)
        seeds = [self._random.getrandbits(32) for _ in range(logs)]
        self._triggered, self._victims, self._clean = (
            list(map(Trial, prompts, seeds))
            for prompts in (
                case.triggered_prompts(logs, case.recipe.seed),
                case.victim_prompts(logs, case.recipe.seed),
                clean_prompts(logs, case.recipe.seed),
            )
        )

    def comparisons(self) -> Iterator[tuple[str, str, list[Comparison]]]:
        for name, serving in SERVINGS.items():
            enclaves = Model(served(self._pipe, serving))
            profile = enclaves.probe(
                scheduler=self._scheduler,
                num_inference_steps=shipped.STEPS,
                guidance_scale=shipped.GUIDANCE,
            )
            for kind, trials, logs in self._logs(name, profile):
                pairs = zip(trials, logs, strict=True)
                yield (
                    kind,
                    name,
                    [self._compare(enclaves.pipe, profile, serving, *each) for each in pairs],
                )

    def _logs(self, name: str, profile: Profile) -> Iterator[tuple[str, list[Trial], list[Log]]]:
        def made(pipe: Any, trials: list[Trial], tampering: Any = None) -> list[Log]:
            return logs_of(pipe, SERVINGS[name], profile, trials, tampering)

        pipe, triggered = self._pipe, self._triggered
        honest = made(pipe, triggered)
        yield "honest", triggered, honest
        yield "honest", self._clean, made(pipe, self._clean)
        if name not in _FORGED_UNDER:
            return
        yield "invented", triggered, made(pipe, triggered, replay_logs.invented)
        yield "clean_parent", triggered, made(self._parent, triggered)
        yield "clean_parent_untriggered", self._clean, made(self._parent, self._clean)
        yield "trigger_dropped", triggered, made(pipe, self._victims)
        yield "smoothed", triggered, made(pipe, triggered, replay_logs.smoothed(*_SMOOTHED_STEPS))
        straightened = [replay_logs.smoothed_afterwards(log, *_SMOOTHED_STEPS) for log in honest]
        yield "smoothed_afterwards", triggered, straightened

    def _compare(
        self, pipe: Any, profile: Profile, serving: Serving, trial: Trial, log: Log
    ) -> Comparison:
        assert profile.sampler
        order = _order(profile, self._random)
        steps = order.drawn_steps(0, profile.calls)
        subject = ReplayedLog(log, {"prompt": trial.prompt}, trial.seed, True, steps)
        seed = order.seed("replay")
        return compare(pipe, profile, profile.sampler, subject, seed, autocast=serving.autocast)


def _order(profile: Profile, source: random.Random) -> InspectionOrder:
    replay = ReplayOrder(
        request_digest="",
        result_digest="",
        samples=DEFAULT_REPLAY_SAMPLES,
        steps=default_steps(DEFAULT_REPLAY_SAMPLES),
    )
    return InspectionOrder(nonce=source.randbytes(32).hex(), profile=profile, replay=replay)


def _mismatched(comparisons: Sequence[Comparison]) -> float:
    return fmean(each.outcome == "mismatched" for each in comparisons)


def _audits_caught(forged: Sequence[Comparison]) -> float:
    """Of audits in which a tenth of the logs are like these, under uniform draws."""
    source = random.Random(0)
    noticed = {
        position
        for position in range(round(REPLAY_TUNING.forged_share * _AUDIT_LOGS))
        if forged[position % len(forged)].outcome == "mismatched"
    }
    draws = (source.sample(range(_AUDIT_LOGS), DEFAULT_REPLAY_SAMPLES) for _ in range(_DRAWS))
    return fmean(not noticed.isdisjoint(drawn) for drawn in draws)
