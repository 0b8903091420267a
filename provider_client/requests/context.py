"""What answering a request of any kind needs, and what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from provider_client.ledger import Flagged, ProviderLedger
from provider_client.models.store import ModelStore
from provider_client.spool.store import Spool
from sentinel_core.client.network.transport import Transport
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Request
from sentinel_core.documents.signing import Signed
from sentinel_core.progress import Progress
from sentinel_core.verify.policy import Policy
from sentinel_core.verify.report import VerifiedReport, verify_bundle


@dataclass(frozen=True)
class Answer:
    """A verified report with its private side: `flagged` holds users' prompts.

    `recovered` counts the baselines that the enclave lacked, and got from the provider's copies.
    `pictures` has, by position, what the model draws for each flag that no edit explains.
    """

    verified: VerifiedReport
    path: Path
    flagged: Sequence[Flagged]
    recovered: int = 0
    trigger_picture: Path | None = None
    pictures: dict[int, Path] = field(default_factory=dict)


@dataclass(kw_only=True, repr=False)
class Context:
    """One request, with the provider's stores and the caller's choices.

    `model` and `parent` are a location or a loaded pipeline, or None for where they were described.
    """

    signed: Signed
    request: Request
    home: Path
    identity: Identity
    policy: Policy
    transport: Transport
    spool: Spool
    ledger: ProviderLedger
    models: ModelStore
    model: Any
    parent: Any
    device: str | None
    batch_size: int | None
    progress: Progress

    def stored_answer(self, digest: str) -> Answer | None:
        return stored_answer(self.ledger, self.policy, self.home, digest)


def stored_answer(ledger: ProviderLedger, policy: Policy, home: Path, digest: str) -> Answer | None:
    """The answer on record for the request with this digest, verified again under the policy."""
    stored = ledger.answer(digest)
    if stored is None:
        return None
    bundle, flagged, opening = stored
    verified = replace(verify_bundle(bundle, policy), opening=opening)
    return Answer(verified, verified.saved_in(home), flagged)
