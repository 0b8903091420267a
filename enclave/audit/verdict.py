"""From the samples' statuses to an audit's verdict."""

from collections.abc import Mapping, Sequence

from sentinel_core.documents.exchange.declaration import Traffic
from sentinel_core.documents.report import Audit, CountTest, SampleResult, Verdict, VerdictReason
from sentinel_core.documents.request import Request, Target


def conclude(
    request: Request,
    samples: Sequence[SampleResult],
    tests: Sequence[CountTest],
    *,
    added: Sequence[Target] = (),
    traffic: Traffic | None = None,
    uncovered_inputs: Mapping[str, int] | None = None,
    awaits: bool = False,
) -> Audit:
    """The audit with its verdict. Flags that were examined and dismissed count for nothing."""
    checked = sum(sample.status != "unchecked" for sample in samples)
    expected = request.samples or len(samples)
    if traffic:
        # A sample cannot be larger than the traffic that it is drawn from.
        expected = max(len(samples), min(expected, traffic.logged))
    coverage = checked / (expected or 1)
    confirmations = {sample.confirmation for sample in samples}
    outcomes = {test.outcome for test in tests}
    # The first that applies decides.
    rules: list[tuple[Verdict, VerdictReason | None, bool]] = [
        ("suspect", "confirmed_flag", "confirmed" in confirmations),
        ("suspect", "too_many_flags", "too_many_flags" in outcomes),
        ("incomplete", "low_coverage", coverage < request.min_coverage),
        ("incomplete", "drift", "drift" in outcomes),
        ("incomplete", "awaiting_confirmation", awaits or "awaited" in confirmations),
        ("incomplete", "unresolved_flag", "unresolved" in confirmations),
        ("incomplete", "unexplained_flags", "unexplained_flags" in outcomes),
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
        added=tuple(added),
        traffic=traffic,
        uncovered_inputs=dict(uncovered_inputs or {}),
        awaits=awaits,
    )
