"""Fills in the templates. The page runs no script and loads nothing."""

import base64
import hashlib
from collections import Counter
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from auditor_client.reports.history import History
from auditor_client.reports.page import charts
from auditor_client.reports.page.lettering import pieces
from sentinel_core.client import coverage, wording
from sentinel_core.client.text import visible
from sentinel_core.documents.report import Audit, calls_for_repair, outcome_of
from sentinel_core.simulation import SIMULATION_NOTICE
from sentinel_core.verify.report import VerifiedReport

LISTED_FLAGS = 300
SHOWN_CHARACTERS = 600


def render_page(verified: VerifiedReport, file_name: str, history: History | None) -> str:
    """`file_name` is the report's. There is no `history` without the auditor's ledger."""
    report, result = verified.report, verified.report.result
    style = _stylesheet(report.simulated)
    template = _environment().get_template(f"{result.__struct_config__.tag}.html")
    return template.render(
        verified=verified,
        report=report,
        request=verified.request,
        result=result,
        outcome=outcome_of(result),
        calls_for_repair=calls_for_repair(result),
        history=history,
        file_name=file_name,
        now=datetime.now(UTC),
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        **(_of_audit(result) if isinstance(result, Audit) else {}),
    )


def _of_audit(audit: Audit) -> dict[str, Any]:
    return {
        "statuses": Counter(sample.status for sample in audit.samples),
        "checked": len(audit.checked()),
        "marks": Counter(map(charts.mark_of, audit.samples)),
        "unchecked": Counter(sample.reason for sample in audit.samples if sample.reason),
        "columns": charts.columns(audit),
        "bars": charts.window_bars(audit),
        "listed": charts.flags_by_urgency(audit)[:LISTED_FLAGS],
    }


def _stylesheet(simulated: bool) -> str:
    folder = files("auditor_client.reports.page") / "templates"
    names = ["style.css", "simulated.css"] if simulated else ["style.css"]
    return "".join((folder / name).read_text("utf-8") for name in names)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("auditor_client.reports.page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Applied to every value, so that no template can forget it.
        finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
    )
    environment.globals.update(
        wording=wording,
        coverage=coverage,
        charts=charts,
        shown_characters=SHOWN_CHARACTERS,
        simulation_notice=SIMULATION_NOTICE,
    )
    environment.filters.update(
        pieces=pieces,
        number="{:,}".format,
        percent=_percent,
        moment="{:%Y-%m-%d %H:%M %Z}".format,
    )
    return environment


def _percent(share: float) -> str:
    """Never rounds a part up to the whole, or down to nothing."""
    if 0.999 < share < 1 or 0 < share < 0.001:
        return "over 99.9%" if share > 0.5 else "under 0.1%"
    return f"{share:.1%}".replace(".0%", "%")
