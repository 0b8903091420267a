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

from auditor_client.reports.findings import contained
from auditor_client.reports.history import History, Known
from auditor_client.reports.overview import Overview
from auditor_client.reports.page import charts
from auditor_client.reports.page.lettering import pieces
from auditor_client.reports.page.profiles import profiles_of, ranges
from sentinel_core.client import coverage, wording
from sentinel_core.client.text import visible
from sentinel_core.documents.report import Audit, calls_for_repair, outcome_of
from sentinel_core.logs.prompt import is_shortened, prompt_texts
from sentinel_core.simulation import SIMULATION_NOTICE
from sentinel_core.verify.report import VerifiedReport

LISTED_FLAGS = 300
SHOWN_CHARACTERS = 600
# Of the disclosed samples. At their largest, the pictures then add about 20 MB.
ILLUSTRATED = 16


def render_page(
    verified: VerifiedReport, file_name: str, history: History | None, known: Known | None = None
) -> str:
    """`file_name` is the report's. There is no `history` without the auditor's ledger."""
    report, request, result = verified.report, verified.request, verified.report.result
    known = known or Known()
    own_name = {report.model_digest: request.model_name} if request.model_name else {}
    return _render(
        f"{result.__struct_config__.tag}.html",
        simulated=report.simulated,
        has_pictures=any(each.pictures for each in known.disclosed.values()),
        now=datetime.now(UTC),
        verified=verified,
        report=report,
        request=request,
        result=result,
        outcome=outcome_of(result),
        calls_for_repair=calls_for_repair(result),
        history=history,
        known=known,
        names={**known.names, **own_name},
        parts=contained(map(request.model_of, verified.targets)),
        profiles=profiles_of(verified),
        file_name=file_name,
        **(_of_audit(verified) if isinstance(result, Audit) else {}),
    )


def render_overview(overview: Overview) -> str:
    """The page for all providers."""
    firsts = [each.coverage[0].day for each in overview.providers if each.coverage]
    return _render(
        "overview.html",
        simulated=overview.simulated,
        has_pictures=False,
        now=overview.time,
        overview=overview,
        provider_names={each.key: each.name for each in overview.providers},
        first_day=min(firsts, default=None),
    )


def _render(template: str, *, simulated: bool, **values: Any) -> str:
    folder = files("auditor_client.reports.page") / "templates"
    names = ["style.css", "simulated.css"] if simulated else ["style.css"]
    style = "".join((folder / name).read_text("utf-8") for name in names)
    digest = _base64(hashlib.sha256(style.encode()).digest())
    page = _environment().get_template(template)
    return page.render(simulated=simulated, style=Markup(style), style_hash=digest, **values)


def _of_audit(verified: VerifiedReport) -> dict[str, Any]:
    audit = verified.audit
    checked = [audit.samples[position] for position in audit.checked()]
    with_parent = sum(bool(verified.targets[each.target_index].detector.parent) for each in checked)
    findings = audit.findings() if audit.verdict == "suspect" else []
    return {
        "statuses": Counter(sample.status for sample in audit.samples),
        "checked": len(checked),
        "with_parent": with_parent,
        "faults": Counter(map(verified.faulty_model, findings)).most_common(),
        "marks": Counter(map(charts.mark_of, audit.samples)),
        "unchecked": Counter(sample.reason for sample in audit.samples if sample.reason),
        "columns": charts.columns(audit),
        "bars": charts.window_bars(audit),
        "listed": charts.flags_by_urgency(audit)[:LISTED_FLAGS],
    }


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
        prompt_texts=prompt_texts,
        is_shortened=is_shortened,
        illustrated=ILLUSTRATED,
        shown_characters=SHOWN_CHARACTERS,
        simulation_notice=SIMULATION_NOTICE,
    )
    environment.filters.update(
        pieces=pieces,
        ranges=ranges,
        base64=_base64,
        day="{:%Y-%m-%d}".format,
        number="{:,}".format,
        percent=_percent,
        moment="{:%Y-%m-%d %H:%M %Z}".format,
    )
    return environment


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _percent(share: float) -> str:
    """Never rounds a part up to the whole, or down to nothing."""
    if 0.999 < share < 1 or 0 < share < 0.001:
        return "over 99.9%" if share > 0.5 else "under 0.1%"
    return f"{share:.1%}".replace(".0%", "%")
