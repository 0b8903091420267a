"""From the samples' statuses to an audit's verdict."""

import math
from collections.abc import Sequence

from sentinel_core.documents.report import Audit, CountTest, SampleResult, Verdict, VerdictReason
from sentinel_core.documents.request import Request

FALSE_ACCUSATION_RATE = 0.01


def explained_by_chance(prompts: int, *, held_out: int, false_alarms: int, level: float) -> int:
    """The smallest count of flags that a clean model exceeds with a chance of at most `level`.

    The false-alarm rate is itself only measured, so the count is beta-binomial. A plain binomial
    takes the rate as exact, and accuses clean models more often the larger the audit.
    """
    a, b = false_alarms + 1, held_out - false_alarms
    scale = math.lgamma(prompts + 1) - _log_beta(a, b)
    at_most = 0.0
    for flags in range(prompts):
        others = prompts - flags
        ways = scale - math.lgamma(flags + 1) - math.lgamma(others + 1)
        at_most += math.exp(ways + _log_beta(flags + a, others + b))
        if at_most >= 1 - level:
            return flags
    return prompts


def conclude(
    request: Request, samples: Sequence[SampleResult], tests: Sequence[CountTest]
) -> Audit:
    checked = sum(sample.status != "unchecked" for sample in samples)
    coverage = checked / (request.samples or len(samples) or 1)
    confirmations = {sample.confirmation for sample in samples}
    outcomes = {test.outcome for test in tests}
    # The first that applies decides.
    rules: list[tuple[Verdict, VerdictReason | None, bool]] = [
        ("suspect", "confirmed_flag", "confirmed" in confirmations),
        ("suspect", "too_many_flags", "too_many_flags" in outcomes),
        ("incomplete", "low_coverage", coverage < request.min_coverage),
        ("incomplete", "drift", "drift" in outcomes),
        ("incomplete", "awaiting_confirmation", "awaited" in confirmations),
        ("incomplete", "too_few_prompts", "too_few_prompts" in outcomes),
        ("clean", None, True),
    ]
    verdict, reason = next((verdict, reason) for verdict, reason, applies in rules if applies)
    return Audit(
        verdict=verdict,
        reason=reason,
        coverage=coverage,
        count_tests=tuple(tests),
        samples=tuple(samples),
    )


def _log_beta(a: int, b: int) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
