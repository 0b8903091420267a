"""A verified report as a table that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator

from msgspec.structs import asdict

from auditor_client.reports.history import History
from sentinel_core.client.text import visible
from sentinel_core.documents.report import Audit, Calibration, Inspection, Window, outcome_of
from sentinel_core.verify.report import VerifiedReport

Row = dict[str, object]

# Spreadsheets spill a cell of over 32,767 characters into the next, where it could be a formula.
_CELL_CHARACTERS = 30_000
# They also round whole numbers of more than 15 digits.
_EXACT_BELOW = 10**15
# Where semicolons separate cells, a quoted cell is split at them too.
_FORMULA_WITHIN = re.compile(r"(?<=;)(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")


def export_csv(verified: VerifiedReport, history: History | None) -> bytes:
    """One row per sample of an audit, or else one. Each row says whether it is simulated."""
    report, result = verified.report, verified.report.result
    shared: Row = {
        "evidence": "SIMULATED" if report.simulated else "sgx",
        "request": verified.request.name,
        "verdict": outcome_of(result),
        "stands_as": history.standing.state if history else None,
    }
    rows: Iterator[Row]
    if isinstance(result, Audit):
        # An audit without samples still has a verdict to show.
        rows = _samples(verified) if result.samples else iter([{"sample": None}])
    else:
        rows = iter([asdict(result) if isinstance(result, Calibration) else _inspection(result)])
    table = io.StringIO()
    writer = csv.writer(table)
    for index, row in enumerate(rows):
        if index == 0:
            writer.writerow([*shared, *row])
        writer.writerow([*shared.values(), *row.values()])
    # Without the byte order mark, Excel does not read UTF-8.
    return table.getvalue().encode("utf-8-sig")


def as_text(text: str) -> str:
    """Others' text, in a form that no spreadsheet takes for a formula, number or date."""
    cell = _FORMULA_WITHIN.sub("'", visible(text))
    if len(cell) > _CELL_CHARACTERS:
        cell = f"{cell[:_CELL_CHARACTERS]}<cut here>"
    return f"'{cell}" if cell else ""


def _samples(verified: VerifiedReport) -> Iterator[Row]:
    trials = verified.request.trials
    no_window = dict.fromkeys(Window.__struct_fields__)
    for position, sample in enumerate(verified.audit.samples):
        row: Row = {
            "sample": position,
            "status": sample.status,
            "confirmation": sample.confirmation,
            "reason": sample.reason,
            "profile": None if sample.target is None else sample.target + 1,
            **(asdict(sample.window) if sample.window else no_window),
            "commitment": sample.commitment,
            "log_digest": sample.log_digest,
        }
        if verified.request.period:
            row["rerun"] = None if sample.target is None else "yes" if sample.rerun else "no"
            target = None if sample.target is None else verified.targets[sample.target]
            row["model"] = target and verified.request.model_of(target).digest
            row["fault"] = sample.fault and sample.fault.digest
        if trials:
            trial = trials[position]
            row["seed"] = trial.seed if trial.seed < _EXACT_BELOW else as_text(str(trial.seed))
            row["prompt"] = as_text(trial.prompt)
            row["negative_prompt"] = as_text(trial.negative_prompt)
        yield row


def _inspection(result: Inspection) -> Row:
    scan = {"scan": result.scan.verdict, "scan_basis": result.scan.basis} if result.scan else {}
    replayed = asdict(result.replayed) if result.replayed else {}
    if result.replayed and result.replayed.matched < result.replayed.drawn:
        # The chances say what a replay in which all matched may have missed.
        replayed |= dict.fromkeys(("escape_chance", "escape_chance_one_step"))
    return {"reason": result.reason, **scan, **replayed}
