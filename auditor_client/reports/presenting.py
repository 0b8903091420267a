"""From a report file to a page or a table, by way of its verification."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path

from auditor_client.auditor import verify
from auditor_client.ledger import FILE_NAME, AuditorLedger
from auditor_client.reports.export import export_csv
from auditor_client.reports.history import History, history_of
from auditor_client.standing import Standing
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.verify.policy import Policy, policy_path
from sentinel_core.verify.report import VerifiedReport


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
    standings = _standings(Path(home))
    source = Path(report) if report else _latest(standings, Path(home))
    beside = source.with_name(source.stem.removesuffix(".report") + (".csv" if csv else ".html"))
    path = Path(out or beside)
    suffix = path.suffix.lower()
    if suffix not in ((".csv",) if csv else (".html", ".htm", ".csv")):
        raise InputError(f"the name {path} must end in {'.csv' if csv else '.html or .csv'}")
    if path.resolve() == source.resolve():
        raise InputError(f"{path} is the report itself; name another file to write")
    verified = verify(source, policy or policy_path(home, "auditor"))
    history = history_of(verified, standings)
    if suffix == ".csv":
        content = export_csv(verified, history)
    else:
        # Imported here, so that verification alone does not wait for the template engine.
        from auditor_client.reports.page.render import render_page

        content = render_page(verified, source.name, history).encode()
    write_atomically(path, [content])
    later = () if report else takewhile(lambda each: not each.reports, reversed(standings))
    return Presented(path, source, verified, history, [each.request for each in later])


def _standings(home: Path) -> list[Standing]:
    # Opening a ledger would make one.
    if not (home / FILE_NAME).exists():
        return []
    return AuditorLedger(home).standings(datetime.now(UTC))


def _latest(standings: Sequence[Standing], home: Path) -> Path:
    for standing in reversed(standings):
        if standing.reports:
            return standing.reports[-1]
    raise InputError(
        f"no report has been received in {home.resolve()}; run `sentinel auditor receive`, or "
        "name a report file"
    )
