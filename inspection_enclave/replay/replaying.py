"""Checks each drawn sample of an earlier report, and says what that rules out."""

import math
from collections import Counter

from inspection_enclave.replay.checking import Checker, PartOutcome, worst
from inspection_enclave.replay.escape import escape_chance
from inspection_enclave.replay.intake import Received
from inspection_enclave.replay.rounding import coarsest
from inspection_enclave.replay.tuning import REPLAY_TUNING
from sentinel_core.documents.report import Replayed
from sentinel_core.documents.weights.inspection import InspectionOrder
from sentinel_core.logs.log import extent_of


def replay(order: InspectionOrder, received: Received) -> Replayed:
    """A sample matches only if every log behind it does."""
    checker, drawn = Checker(order, received), received.draw
    outcomes: Counter[PartOutcome] = Counter()
    checks = from_seed = 0
    for index in sorted(drawn.samples, key=lambda at: drawn.samples[at].parts[0].model.digest):
        sample = drawn.samples[index]
        found = [
            checker.check(index, sample, part, sent)
            for part, sent in zip(sample.parts, received.parts[index], strict=True)
        ]
        outcome = worst(each.outcome for each in found)
        # The counts must not tell how many of the users' requests were flagged.
        if index not in drawn.hidden:
            checks, from_seed = checks + found[0].checks, from_seed + found[0].from_seed
        if index not in drawn.hidden or outcome != "matched":
            outcomes[outcome] += 1

    # A provider who withholds logs has chosen the rest, so these say nothing of the others.
    unchecked = outcomes["unchecked"] + outcomes["unreplayable"]
    random, logs = 0 if unchecked else drawn.random, drawn.replayable
    forged = math.ceil(REPLAY_TUNING.forged_share * logs)
    single = 1.0 if drawn.other_models else escape_chance(logs, random, forged=1)
    return Replayed(
        drawn=outcomes.total(),
        matched=outcomes["matched"],
        mismatched=outcomes["mismatched"],
        unchecked=unchecked,
        from_seed=from_seed,
        checks=checks,
        forged_share=REPLAY_TUNING.forged_share,
        escape_chance=escape_chance(logs, random, forged=forged),
        escape_chance_one_step=escape_chance(
            logs, random, forged=forged, caught=_chance_of_a_step(order, received)
        ),
        escape_chance_single=single,
        precision=coarsest(checker.precisions) if checker.precisions else None,
        other_models=drawn.other_models,
        unreplayable=outcomes["unreplayable"],
    )


def _chance_of_a_step(order: InspectionOrder, received: Received) -> float:
    """The least chance that one given step of a drawn log is recomputed. All of a probe's are."""
    runs = [each for each in received.draw.targets if each.detector.parent is None]
    calls = max((extent_of(each.detector, each.profile).calls for each in runs), default=1)
    return (len(order.drawn_steps(0, calls)) - 1) / (calls - 1) if calls > 1 else 1.0
