"""The demo's provider, auditor and appliance."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from auditor_client import Auditor, Issued, verify
from enclave.runtime.names import RuntimeName
from provider_client import Provider
from sentinel_cli.output import note, progress_bars
from sentinel_core.documents.identity import Identity
from sentinel_core.errors import InputError
from sentinel_core.verify.policy import Policy, policy_path
from sentinel_core.verify.report import VerifiedReport
from sentinel_host.gramine.collateral import CollateralSource
from sentinel_host.process import EnclaveProcess, prepare_image


@dataclass(frozen=True)
class CollectedReport:
    """The auditor's copy of a report, and whether the enclave needed the provider's baseline."""

    path: Path
    verified: VerifiedReport
    recovered: bool
    as_provider_sees_it: VerifiedReport


class Parties:
    def __init__(
        self,
        out: Path,
        runtime: RuntimeName,
        collateral: CollateralSource | None,
        tcb_statuses: Sequence[str],
    ) -> None:
        self._out, self._runtime = out, runtime
        self._collateral, self._tcb_statuses = collateral, tcb_statuses
        self._image = prepare_image(runtime, out / "build-1", log=note)
        self._running = ExitStack()
        self._measurements: list[str] = []
        self._cards = [
            Identity.create(out / "provider", "provider", "Demo provider").card,
            Identity.create(out / "auditor", "auditor", "Demo auditor").card,
        ]
        self.policy = policy_path(out / "auditor", "auditor")

    def start(self) -> None:
        """Starts the enclave, or starts it again, and has both parties pin it."""
        self.stop()
        process = EnclaveProcess(
            state=self._out / "enclave",
            listen="127.0.0.1:0",
            admitted=self._cards,
            log=note,
            image=self._image,
            collateral=self._collateral,
        )
        started = self._running.enter_context(process).started
        if started.measurement not in self._measurements:
            self._measurements.append(started.measurement)
        for own, other in (self._cards, self._cards[::-1]):
            Policy.create(
                self._out / own.role,
                [other],
                simulated=started.simulated,
                measurements=self._measurements,
                tcb_statuses=self._tcb_statuses,
                enclave=started.address,
                overwrite=True,
            )
        self.provider = Provider(self._out / "provider")
        self.auditor = Auditor(self._out / "auditor")

    @property
    def can_upgrade(self) -> bool:
        """The native runtime has no builds."""
        return self._image is not None

    def upgrade(self) -> None:
        self._image = prepare_image(self._runtime, self._out / "build-2", version=2, log=note)
        self.start()

    def stop(self) -> None:
        self._running.close()

    def carry_out(self, label: str, issued: Issued, model: Any = None) -> CollectedReport:
        note(label)
        with progress_bars() as progress:
            answer = self.provider.run(issued.path, model, progress=progress)
        (path,) = self.auditor.receive().reports
        return CollectedReport(
            path, verify(path, self.policy), answer.recovered > 0, answer.verified
        )


def fresh_folder(out: Path | None) -> Path:
    if out is None:
        names = (Path("sentinel-demo" + (f"-{n}" if n > 1 else "")) for n in count(1))
        out = next(name for name in names if not name.exists())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder; name another with --out")
    out.mkdir(parents=True, exist_ok=True)
    return out.resolve()
