"""A provider and an auditor with synthetic traffic, for timing everything but the model."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import numpy as np

from auditor_client import Auditor
from provider_client import Provider
from provider_client.spool.store import Entry, Label
from sentinel_core.documents.identity import Identity
from sentinel_core.logs.log import Log
from sentinel_core.logs.profile import Profile, make_profile
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_core.verify.policy import Policy, policy_path

SHAPES = {"sd": (4, 64, 64), "sdxl": (4, 128, 128), "flux": (4096, 64)}
_CALIBRATION = 60


def profile_of(shape: tuple[int, ...]) -> Profile:
    """50 steps in half precision, of which 31 are logged."""
    timestep = np.linspace(981, 1, 50)
    sigma = 0.03 + 0.96 * timestep / 1000
    return make_profile(
        prediction_type="epsilon",
        timestep=timestep.tolist(),
        alpha=np.sqrt(1 - sigma**2).tolist(),
        sigma=sigma.tolist(),
        shape=shape,
        dtype="float16",
    )


def random_logs(profile: Profile) -> Iterator[Log]:
    """Shifted views of one pool of noise: drawing each anew would take longer than auditing it."""
    size, rng = profile.calls * int(np.prod(profile.shape)), np.random.default_rng(0)
    pool = rng.standard_normal(3 * size, np.float32).astype(np.float16)
    while True:
        first, second = (pool[start : start + size] for start in rng.integers(2 * size, size=2))
        yield Log(*(each.reshape(profile.calls, *profile.shape) for each in (first, second)))


class Rig:
    def __init__(self, folder: Path, profile: Profile, detector: str) -> None:
        self.folder, self.profile, self._detector = folder, profile, detector
        self.cards = [
            Identity.create(folder / "provider", "provider").card,
            Identity.create(folder / "auditor", "auditor").card,
        ]
        self._since = datetime.now(UTC)

    def connect(self, address: str) -> None:
        for own, other in (self.cards, self.cards[::-1]):
            home = self.folder / own.role
            Policy.create(home, [other], simulated=True, enclave=address, overwrite=True)
        # Each round audits the same traffic.
        policy = policy_path(self.folder / "provider", "provider")
        policy.write_text(re.sub(r"max_repeats = \d+", "max_repeats = 1000", policy.read_text()))
        self.provider = Provider(self.folder / "provider")
        self.auditor = Auditor(self.folder / "auditor")

    def calibrate(self) -> None:
        self.serve(_CALIBRATION)
        self._offer, _ = self.provider.describe()
        issued = self.auditor.request_calibration(
            self._offer, traffic=True, samples=_CALIBRATION, detector=self._detector
        )
        self.provider.submit(issued.path)
        self.auditor.receive()

    def serve(self, count: int) -> None:
        """Replaces the spool's traffic."""
        for path in self.provider.spool.traffic():
            path.unlink()
        self.provider.spool.add_traffic(
            Entry(Label("0" * 64, self.profile, prompt_bytes({"prompt": str(number)}), None), log)
            for number, log in enumerate(islice(random_logs(self.profile), count))
        )

    def request(self) -> Path:
        return self.auditor.request_traffic(self._offer, since=self._since).path

    def audit(self, request: Path) -> None:
        """From the spool to a report that the auditor has verified."""
        self.provider.submit(request)
        self.auditor.receive()
