"""What must hold after a kill. Each function gives the faults that it finds."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from auditor_client import Auditor, verify
from enclave.runtime.native import native_runtime
from provider_client import Provider, Spool
from sentinel_core.documents.report import Calibration
from sentinel_core.encoding import sha256
from sentinel_core.errors import SentinelError
from sentinel_core.logs.log import Extent
from sentinel_core.verify.report import VerifiedReport


def damaged_logs(spool: Spool) -> Iterator[str]:
    """Every file is decrypted to its end."""
    for path in spool.folder.rglob("*.log"):
        try:
            with spool.open(path) as entry:
                entry.log(Extent(calls=entry.label.profile.calls, sample=True))
        except SentinelError as error:
            yield str(error)


def held_logs(spool: Spool) -> set[tuple[bytes, int | None]]:
    labels = map(spool.label, spool.folder.rglob("*.log"))
    return {(label.prompt, label.seed) for label in labels if label}


def lost_reports(auditor: Auditor, acknowledged: Mapping[str, VerifiedReport]) -> Iterator[str]:
    """The auditor holds, as a file that verifies, the one result that the provider was shown."""
    standings = {each.request: each for each in auditor.status()}
    for name, shown in acknowledged.items():
        try:
            files = [verify(path, auditor.policy) for path in standings[name].reports]
        except SentinelError as error:
            yield f"{name}: {error}"
            continue
        if [each.report.result_digest for each in files] != [shown.report.result_digest]:
            yield f"{name}: the auditor has {len(files)} results, and not just the provider's"


def lost_baselines(
    provider: Provider, state: Path, acknowledged: Mapping[str, VerifiedReport]
) -> Iterator[str]:
    sealed = native_runtime(state).baselines
    for name, shown in acknowledged.items():
        if isinstance(result := shown.report.result, Calibration):
            for who, load in [
                ("enclave", sealed.load),
                ("provider", provider.ledger.recovery_copy),
            ]:
                try:
                    if sha256(load(result.baseline) or b"") != result.baseline:
                        yield f"{name}: the {who} lacks the baseline"
                except SentinelError as error:
                    yield f"{name}: {error}"
