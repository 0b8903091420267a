"""The offers that have reached an auditor through the relay."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sentinel_core.documents.request import Offer
from sentinel_core.documents.signing import Signed
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.files import write_atomically
from sentinel_core.verify.policy import Policy

_LONG_AGO = datetime.min.replace(tzinfo=UTC)
# Each costs the auditor a file and a calibration.
_MOST_OF_ONE_PROVIDER = 2_000


@dataclass(frozen=True)
class KeptOffer:
    """An offer, and its file in the home."""

    offer: Offer
    path: Path


def open_offer(signed: Signed, policy: Policy) -> Offer:
    """The offer, if a provider that the policy trusts has signed it."""
    offer = signed.verify(Offer, policy.names("provider"))
    if offer.provider != signed.signer:
        raise VerificationError("the offer names another provider than its signer")
    return offer


def keep_offer(home: Path, policy: Policy, signed: Signed) -> None:
    """Keeps the latest offer of each model, in whatever order they come."""
    offer = open_offer(signed, policy)
    folder = _folder(home, offer.provider)
    path = folder / f"{offer.model_digest[:16]}.json"
    if path.exists():
        if _issued(open_offer(Signed.load(path), policy)) > _issued(offer):
            return
    elif len(list(folder.glob("*.json"))) >= _MOST_OF_ONE_PROVIDER:
        raise InputError(f"{folder} holds too many offers; remove those of retired models")
    write_atomically(path, signed.to_file())


def kept_offers(home: Path, policy: Policy, provider: str) -> list[KeptOffer]:
    """A provider's offers, the oldest first."""
    paths = _folder(home, provider).glob("*.json")
    kept = [KeptOffer(open_offer(Signed.load(path), policy), path) for path in paths]
    return sorted(kept, key=lambda each: _issued(each.offer))


def _folder(home: Path, provider: str) -> Path:
    return home / "offers" / provider[:16]


def _issued(offer: Offer) -> datetime:
    return offer.issued or _LONG_AGO
