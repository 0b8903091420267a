"""From a report file to a page or a table, and from a ledger to the page for all providers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path

from auditor_client.auditor import Auditor, verify
from auditor_client.disclosure import disclosed_samples
from auditor_client.reports.export import export_csv
from auditor_client.reports.findings import findings_about, model_names
from auditor_client.reports.history import History, Known, history_of, standings_in
from auditor_client.reports.overview import Overview, overview_of
from auditor_client.standing import Standing
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.verify.policy import Policy, policy_path
from sentinel_core.verify.report import VerifiedReport

_PAGE_SUFFIXES = (".html", ".htm")


@dataclass(frozen=True)
class Presented:
    """`path` is the page or table, and `source` the report that it shows.

    Where the latest report was asked for, `awaited` names the later requests that have none yet.
    """

    path: Path
    source: Path
    verified: VerifiedReport
    history: History | None
    awaited: list[str]
    known: Known


@dataclass(frozen=True)
class PresentedAll:
    """`path` is the page for all providers, and `overview` what it shows."""

    path: Path
    overview: Overview


def present(
    report: PathLike | None = None,
    policy: PathLike | Policy | None = None,
    *,
    home: PathLike = ".",
    out: PathLike | None = None,
    csv: bool = False,
) -> Presented:
    """Verifies a report, and writes it as an HTML page or a CSV table, by default beside it.

    `home` supplies what is left out: the policy, and the report of the latest answered request.
    Its ledger, if it has one, says what became of the report. No key is needed.
    """
    now = datetime.now(UTC)
    standings = _standings(Path(home), now)
    source = Path(report) if report else _latest(standings, Path(home))
    beside = source.with_name(source.stem.removesuffix(".report") + (".csv" if csv else ".html"))
    path = Path(out or beside)
    suffix = path.suffix.lower()
    if suffix not in ((".csv",) if csv else (*_PAGE_SUFFIXES, ".csv")):
        raise InputError(f"the name {path} must end in {'.csv' if csv else '.html or .csv'}")
    if path.resolve() == source.resolve():
        raise InputError(f"{path} is the report itself; name another file to write")
    verified = verify(source, policy or policy_path(home, "auditor"))
    history = history_of(verified, standings)
    known = Known(
        findings=findings_about(verified, standings, Path(home), now),
        names=model_names(standings, verified.report.provider),
        disclosed=disclosed_samples(verified, Path(home)),
    )
    if suffix == ".csv":
        content = export_csv(verified, history, known)
    else:
        # Imported here, so that verification alone does not wait for the template engine.
        from auditor_client.reports.page.render import render_page

        content = render_page(verified, source.name, history, known).encode()
    write_atomically(path, [content], private=bool(known.disclosed))
    later = () if report else takewhile(lambda each: not each.reports, reversed(standings))
    awaited = [each.request for each in later if each.state != "withdrawn"]
    return Presented(path, source, verified, history, awaited, known)


def present_all(
    policy: PathLike | Policy | None = None, *, home: PathLike = ".", out: PathLike | None = None
) -> PresentedAll:
    """Writes one HTML page for all providers, by default as overview.html in `home`.

    It shows the ledger, whose reports were verified when they were received. No key is needed.
    """
    from auditor_client.reports.page.render import render_overview

    path = Path(out or Path(home) / "overview.html")
    if path.suffix.lower() not in _PAGE_SUFFIXES:
        raise InputError(f"the name {path} must end in .html")
    rules = policy or policy_path(home, "auditor")
    rules = rules if isinstance(rules, Policy) else Policy.load(rules)
    now = datetime.now(UTC)
    overview = overview_of(_standings(Path(home), now), Path(home), rules, now)
    write_atomically(path, [render_overview(overview).encode()])
    return PresentedAll(path, overview)


def _standings(home: Path, now: datetime) -> list[Standing]:
    """A lost ledger must not read as one without findings, so its owner makes it again."""
    standings = standings_in(home, now)
    has_files = any((home / folder).is_dir() for folder in ("requests", "reports"))
    if not standings and has_files and (home / "auditor.key").exists():
        return Auditor(home).status()
    return standings


def _latest(standings: Sequence[Standing], home: Path) -> Path:
    for standing in reversed(standings):
        if standing.reports:
            return standing.reports[-1]
    raise InputError(
        f"no report has been received in {home.resolve()}; run `sentinel auditor receive`, or "
        "name a report file"
    )
