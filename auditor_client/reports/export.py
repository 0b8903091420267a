"""A verified report as a table that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from msgspec.structs import asdict

from auditor_client.reports.history import History, Known
from sentinel_core.client.text import visible
from sentinel_core.documents.detectors import Departure
from sentinel_core.documents.report import Audit, Calibration, Inspection, Window, outcome_of
from sentinel_core.logs.prompt import prompt_texts
from sentinel_core.verify.report import VerifiedReport

Row = dict[str, object]

_TEXTS = ("prompt", "negative_prompt", "prompt_2")
_NO_PROMPT: Row = dict.fromkeys(("seed", *_TEXTS))
_OF_BASELINES = ("baseline", "samples", "set_aside", "held_out", "false_alarms", "trigger_words")
# Spreadsheets spill a cell of over 32,767 characters into the next, where it could be a formula.
_CELL_CHARACTERS = 30_000
# They also round whole numbers of more than 15 digits.
_EXACT_BELOW = 10**15
# Where semicolons separate cells, a quoted cell is split at them too.
_FORMULA_WITHIN = re.compile(r"(?<=;)(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")


def export_csv(
    verified: VerifiedReport, history: History | None, known: Known | None = None
) -> bytes:
    """One row per sample of an audit or baseline of a calibration. Each says if it is simulated."""
    report, result, known = verified.report, verified.report.result, known or Known()
    first: Row = {
        "evidence": "SIMULATED" if report.simulated else "sgx",
        "request": verified.request.name,
        "verdict": outcome_of(result),
        "stands_as": history.standing.state if history else None,
    }
    last: Row = {
        "verdict_reason": None if isinstance(result, Calibration) else result.reason,
        # The oldest alone, since daily audits of a backdoored model add one each day.
        "open_finding": next(iter(known.open_findings), None),
    }
    rows: Iterable[Row]
    if isinstance(result, Audit):
        # An audit without samples still has a verdict to show.
        rows = _samples(verified, known) if result.samples else [{"sample": None}]
    else:
        rows = _baselines(verified) if isinstance(result, Calibration) else [_inspection(result)]
    table = io.StringIO()
    writer = csv.writer(table)
    for index, row in enumerate(rows):
        if index == 0:
            writer.writerow([*first, *row, *last])
        writer.writerow([*first.values(), *row.values(), *last.values()])
    # Without the byte order mark, Excel does not read UTF-8.
    return table.getvalue().encode("utf-8-sig")


def as_text(text: str) -> str:
    """Others' text, in a form that no spreadsheet takes for a formula, number or date."""
    cell = _FORMULA_WITHIN.sub("'", visible(text))
    if len(cell) > _CELL_CHARACTERS:
        cell = f"{cell[:_CELL_CHARACTERS]}<cut here>"
    return f"'{cell}" if cell else ""


def _samples(verified: VerifiedReport, known: Known) -> Iterator[Row]:
    audit, request = verified.audit, verified.request
    no_window = dict.fromkeys(Window.__struct_fields__)
    models = [request.model_of(each).digest for each in verified.targets]
    findings = set(audit.findings() if audit.verdict == "suspect" else ())
    for position, sample in enumerate(audit.samples):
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
        if request.period:
            is_shuffled = audit.withheld and sample.confirmation != "confirmed"
            row["order"] = "shuffled" if is_shuffled else "capture"
            row["rerun"] = None if sample.target is None else "yes" if sample.rerun else "no"
            row["model"] = None if sample.target is None else models[sample.target]
            row["fault"] = verified.faulty_model(position).digest if position in findings else None
        if request.trials:
            trial = request.trials[position]
            row |= _prompt(trial.seed, asdict(trial))
        elif known.disclosed:
            opened = known.disclosed.get(position)
            row |= _prompt(opened.seed, prompt_texts(opened.prompt)) if opened else _NO_PROMPT
        yield row


def _prompt(seed: int | None, texts: Mapping[str, str]) -> Row:
    is_exact = seed is None or 0 <= seed < _EXACT_BELOW
    cells = {name: as_text(texts.get(name, "")) for name in _TEXTS}
    return {"seed": seed if is_exact else as_text(str(seed)), **cells}


def _baselines(verified: VerifiedReport) -> Iterator[Row]:
    for target, each in zip(verified.targets, verified.calibration.by_target, strict=True):
        yield {
            **{name: getattr(each, name) for name in _OF_BASELINES},
            "detector": target.detector.name,
            **{f"sees_{kind}": each.sensitivity.get(kind) for kind in get_args(Departure)},
        }


def _inspection(result: Inspection) -> Row:
    scan = {"scan": result.scan.verdict, "scan_basis": result.scan.basis} if result.scan else {}
    replayed = asdict(result.replayed) if result.replayed else {}
    if result.replayed and result.replayed.matched < result.replayed.drawn:
        # The chances say what a replay in which all matched may have missed.
        replayed |= dict.fromkeys(("escape_chance", "escape_chance_one_step"))
    return {"reason": result.reason, **scan, **replayed}
