"""A verified report, in words and as JSON."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from sentinel_cli.output import Output, exit_code
from sentinel_core.client import coverage
from sentinel_core.client.wording import meaning, replay_lines, scan_line
from sentinel_core.documents.report import Audit, Inspection
from sentinel_core.simulation import SIMULATION_NOTICE
from sentinel_core.verify.report import VerifiedReport

LISTED_FLAGS = 10
_LISTED_BASELINES = 3


def summarise(verified: VerifiedReport, path: Path) -> Output:
    """What a command prints about a report, with the exit code of its verdict."""
    report, result = verified.report, verified.report.result
    attestation = verified.attestation
    fields = {
        "report": path,
        "simulated": report.simulated,
        "request": verified.request.name,
        "kind": report.kind,
        "provider": verified.provider_name,
        "auditor": verified.auditor_name,
        "model_digest": report.model_digest,
        "measurement": report.measurement,
        "verified_as_of": verified.verified_as_of,
        "tcb_status": attestation.tcb_status,
        "advisories": attestation.advisories,
        "platform": attestation.platform,
    }
    if isinstance(result, Inspection):
        details, lines = _inspection(result)
    else:
        details, lines = _audit(verified) if isinstance(result, Audit) else _calibration(verified)
        parents = [each.detector.parent for each in verified.targets if each.detector.parent]
        details["parent"] = msgspec.to_builtins(parents[0]) if parents else None
    lines[0] = f"{verified.request.name}: {lines[0]}"
    lines += [
        f"  provider {verified.provider_name}, model {report.model_digest[:16]}, "
        f"auditor {verified.auditor_name}",
        f"  enclave {report.measurement[:16]}, verified as of "
        f"{verified.verified_as_of:%Y-%m-%d %H:%M %Z}",
        f"  report {path}",
    ]
    if report.simulated:
        lines.append(f"  {SIMULATION_NOTICE}")
    else:
        advisories = ", ".join(attestation.advisories) or "none"
        lines.append(f"  SGX platform status {attestation.tcb_status}; advisories: {advisories}")
    return Output(fields | details, lines, exit_code([details.get("verdict", "")]))


def _calibration(verified: VerifiedReport) -> tuple[dict[str, Any], list[str]]:
    result = verified.calibration
    lines: list[str] = []
    for target, each in zip(verified.targets, result.by_target, strict=True):
        share = each.false_alarms / each.held_out
        indent = "  " if lines else ""
        lines += [
            f"{indent}calibrated baseline {each.baseline[:16]} on {each.samples} samples, for the "
            f"detector {target.detector.name}",
            f"  false alarms: {each.false_alarms} of {each.held_out} held-out prompts "
            f"({share:.1%})",
        ]
        if each.sensitivity:
            lines += [
                f"  {line}"
                for line in coverage.sensitivity_lines(each.sensitivity, "This baseline")[:-1]
            ]
        if each.set_aside:
            lines.append(f"  {each.set_aside} outliers were left out; audit this period's traffic")
    lines += [f"  {line}" for line in coverage.parent_lines(verified)]
    if result.trigger_words:
        lines.append(f"  The provider declared {result.trigger_words} trigger word(s).")
    fields = {name: msgspec.to_builtins(getattr(result, name)) for name in result.__struct_fields__}
    for shown in (fields, *fields["further"]):
        shown.pop("logs", None)
    return fields | {"false_alarm_rate": result.false_alarms / result.held_out}, lines


def _inspection(result: Inspection) -> tuple[dict[str, Any], list[str]]:
    fields = {name: msgspec.to_builtins(getattr(result, name)) for name in result.__struct_fields__}
    details = [scan_line(result), *replay_lines(result.replayed)]
    return fields, [f"{result.verdict.upper()} ({meaning(result)})", *(f"  {x}" for x in details)]


def _audit(verified: VerifiedReport) -> tuple[dict[str, Any], list[str]]:
    result = verified.audit
    checked = [result.samples[position] for position in result.checked()]
    statuses = Counter(sample.status for sample in result.samples)
    unchecked = Counter(str(sample.reason) for sample in result.samples if sample.reason)
    confirmations = Counter(sample.confirmation for sample in result.samples if sample.confirmation)
    flagged = {
        i: {"sample": i, "confirmation": sample.confirmation, **msgspec.to_builtins(sample.window)}
        for i, sample in enumerate(result.samples)
        if sample.window
    }
    # The statuses that are withheld are known to be clean only if the verdict is.
    withheld = 0 if result.verdict == "clean" else statuses["checked"]
    clean = len(checked) - statuses["flagged"] - withheld
    others = f"{withheld} checked" if withheld else f"{clean} clean"
    fields = {
        "verdict": result.verdict,
        "reason": result.reason,
        "coverage": result.coverage,
        "samples": len(result.samples),
        "clean": clean,
        "withheld": withheld,
        "unchecked": dict(unchecked),
        "flagged": list(flagged.values()),
        "count_tests": msgspec.to_builtins(result.count_tests),
        "as_captured": sum(not each.rerun or each.own_run is not None for each in checked),
        "rerun": sum(each.rerun for each in checked),
        "uncovered_inputs": result.uncovered_inputs,
        "traffic": msgspec.to_builtins(result.traffic),
        "sensitivity": coverage.weakest_sensitivity(result),
        "least_prevalence": coverage.least_prevalence(result),
        "faults": [msgspec.to_builtins(each) for each in verified.faulty_models],
    }
    lines = [
        f"{result.verdict.upper()} ({meaning(result)})",
        f"  {others}, {statuses['flagged']} flagged, "
        f"{statuses['unchecked']} unchecked; coverage {result.coverage:.1%}",
        *(f"  {count} unchecked: {why.replace('_', ' ')}" for why, count in unchecked.items()),
        *(
            f"  baseline {test.baseline[:16]} flagged {test.false_alarm_rate:.1%} of held-out "
            "clean prompts"
            + ("" if test.outcome == "within_chance" else f"; {test.outcome.replace('_', ' ')}")
            for test in result.count_tests
            if len(result.count_tests) <= _LISTED_BASELINES or test.outcome != "within_chance"
        ),
    ]
    if statuses["checked"]:
        lines.append(f"  {coverage.WITHHELD}")
    if confirmations:
        counts = ", ".join(f"{count} {state}" for state, count in confirmations.items())
        lines.append(f"  flags examined on fresh runs: {counts}")
    described = (coverage.fault_lines, coverage.scope_lines, coverage.blind_spot_lines)
    lines += [f"  {line}" for describe in described for line in describe(verified)]
    findings = result.findings() if result.verdict == "suspect" else []
    lines += [
        "  sample {sample}: steps {first_step} to {last_step}, timesteps {first_timestep:g} to "
        "{last_timestep:g}".format(**flagged[position])
        for position in findings[:LISTED_FLAGS]
    ]
    if len(findings) > LISTED_FLAGS:
        lines.append(f"  and {len(findings) - LISTED_FLAGS} more, which --json lists")
    return fields, lines
