"""From an answered audit to a private picture of its curves. Nothing is sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enclave.audit.scorer import scorers_of
from provider_client.plots.curves import Curves, curves_of
from provider_client.provider import Provider
from provider_client.requests.selection import LogSelection
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.report import Audit
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.verify.report import VerifiedReport, verify_bundle

# Of the flagged logs, and of the clean ones. More lines would only blacken the picture.
MOST_DRAWN = 150
_FORMATS = ("png", "svg", "pdf")


@dataclass(frozen=True, repr=False)
class Plot:
    """`gone` counts the logs that were chosen, but are no longer in the spool."""

    path: Path
    verified: VerifiedReport
    curves: list[Curves]
    gone: int

    @property
    def drawn(self) -> int:
        return sum(len(each.marks) for each in self.curves)


def plot_curves(
    provider: Provider, report: PathLike | None = None, *, out: PathLike | None = None
) -> Plot:
    """Draws the logs of a challenge or traffic audit, by default the latest, and their baseline.

    `out` ends in .png, .svg or .pdf. Only its owner can read the file.
    """
    verified = _answer(provider, report)
    path = Path(out or provider.home / "plots" / f"{verified.request.name}.png")
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in _FORMATS:
        raise InputError(f"a plot's name must end in .png, .svg or .pdf, and {path} does not")
    chosen = _chosen(verified.audit)
    curves = list(_measure(provider, verified, chosen))
    plot = Plot(path, verified, curves, len(chosen) - sum(len(each.marks) for each in curves))
    if not curves:
        raise InputError(f"the spool holds no checked log of {verified.request.name} to plot")
    # It takes half a second to load, and is not in the base install.
    from provider_client.plots.figure import draw

    write_atomically(path, [draw(verified, curves, suffix)], private=True)
    return plot


def _answer(provider: Provider, report: PathLike | None) -> VerifiedReport:
    """The ledger's answer, which includes any confirmation since the report was written."""
    policy = provider.policy
    if report is None:
        digests = provider.ledger.answered()
    else:
        digests = [verify_bundle(Bundle.load(report), policy).report.request_digest]
    for answer in filter(None, map(provider.stored_answer, digests)):
        if answer.verified.request.traits.audits_logs:
            return answer.verified
    which = "this report is no" if report else "there is no"
    raise InputError(
        f"{which} challenge or traffic audit that this provider has answered, and only their "
        "logs are kept"
    )


def _chosen(audit: Audit) -> list[int]:
    confirmed = audit.with_confirmation("confirmed")
    others = sorted(set(audit.positions("flagged")).difference(confirmed))
    flagged = _spread(confirmed, MOST_DRAWN)
    flagged += _spread(others, MOST_DRAWN - len(flagged))
    return sorted(flagged + _spread(audit.positions("clean"), MOST_DRAWN))


def _spread(positions: Sequence[int], most: int) -> list[int]:
    count = min(most, len(positions))
    return [positions[index * len(positions) // count] for index in range(count)]


def _measure(provider: Provider, verified: VerifiedReport, chosen: list[int]) -> Iterator[Curves]:
    request, samples = verified.request, verified.audit.samples
    digest = verified.report.request_digest
    selection = LogSelection(request, digest, provider.spool, provider.identity)
    names = [str(target.baseline) for target in verified.targets]
    baselines = {name: provider.ledger.recovery_copy(name) for name in names}
    scorers = scorers_of(request, baselines, verified.audit.added)
    for target, scorer in enumerate(scorers):
        features, marks = [], []
        for position in (at for at in chosen if samples[at].target == target):
            try:
                _, log = selection.resend(position)
            except DamagedFileError:
                continue
            features.append(scorer.detector.features(log))
            marks.append(samples[position].confirmation or str(samples[position].status))
        if features:
            yield curves_of(scorer, np.array(features), marks)
