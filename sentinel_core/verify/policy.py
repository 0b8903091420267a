"""What a party trusts and, for a provider, what it agrees to. One TOML file each."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
import tomli_w

from sentinel_core.documents.identity import Card, Identity, Name, Role
from sentinel_core.encoding import Hex256, Record
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, read_text, write_atomically
from sentinel_core.verify.consent_rules import ConsentRules

DEFAULT_ADDRESS = "127.0.0.1:50051"
INSPECTION_PORT = 50052

# Intel's names. No policy can accept the remaining one, Revoked.
TcbStatus = Literal[
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
]
PlatformId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class Party(Record, frozen=True):
    name: Name
    key: Hex256


class SimulatedRules(Record, frozen=True, kw_only=True):
    """Simulated evidence proves nothing, so pinning its measurement is optional."""

    measurements: tuple[Hex256, ...] = ()


class SgxRules(Record, frozen=True, kw_only=True):
    """Without `platforms`, any genuine SGX machine will do."""

    measurements: Annotated[tuple[Hex256, ...], msgspec.Meta(min_length=1)]
    tcb_statuses: Annotated[tuple[TcbStatus, ...], msgspec.Meta(min_length=1)] = ("UpToDate",)
    platforms: tuple[PlatformId, ...] = ()


class Tls(Record, frozen=True, kw_only=True, omit_defaults=True):
    """For a proxy before the enclaves. PEM files, relative to the home.

    Without `ca`, the public authorities are trusted.
    """

    ca: str | None = None
    certificate: str | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("a client certificate and its key must be given together")


class Policy(Record, frozen=True, kw_only=True):
    format: Literal["sentinel-policy/1"]
    role: Role
    enclave: str = DEFAULT_ADDRESS
    inspection_enclave: str | None = None
    auditors: Annotated[tuple[Party, ...], msgspec.Meta(min_length=1)]
    providers: Annotated[tuple[Party, ...], msgspec.Meta(min_length=1)]
    sgx: SgxRules | None = None
    simulated: SimulatedRules | None = None
    consent: ConsentRules | None = None
    tls: Tls | None = None

    def __post_init__(self) -> None:
        # With both, a host could pick the weaker, or slip a forged baseline under real hardware.
        if (self.sgx is None) == (self.simulated is None):
            raise ValueError("it must accept either SGX measurements or simulation, and not both")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            return cls._check(tomllib.loads(read_text(path)), f"the policy {path}")
        except (ValueError, RecursionError) as error:
            raise InputError(f"the policy {path} is not valid TOML: {error}") from None

    @classmethod
    def of(cls, home: PathLike, owner: Identity) -> Self:
        path = policy_path(home, owner.role)
        if not path.exists():
            raise InputError(f"there is no {path}; run `sentinel policy init` first")
        policy = cls.load(path)
        if policy.role != owner.role or owner.card.key not in policy.names(owner.role):
            raise InputError(f"{path} was written for another key than {owner.role}.key")
        return policy

    @classmethod
    def create(
        cls,
        home: PathLike,
        trusted: Sequence[Card],
        *,
        simulated: bool = False,
        measurements: Sequence[str] = (),
        tcb_statuses: Sequence[str] = (),
        platforms: Sequence[str] = (),
        enclave: str = DEFAULT_ADDRESS,
        inspection_enclave: str | None = None,
        allow_inspection: bool = False,
        tls: Mapping[str, str] | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Writes the policy of the party in `home` that deals with the holders of these cards.

        `tcb_statuses` are accepted besides UpToDate. `tls` holds the fields of `Tls`.
        """
        if simulated and (tcb_statuses or platforms):
            raise InputError("a simulated enclave has no TCB status or platform to check")
        if len({card.role for card in trusted}) != 1:
            raise InputError("give the other party's cards only: all auditors or all providers")
        role: Role = "auditor" if trusted[0].role == "provider" else "provider"
        path = policy_path(home, role)
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists; edit it, or pass --overwrite")
        if allow_inspection and role != "provider":
            raise InputError("only a provider can allow the inspection of its weights")
        kinds = ConsentRules().kinds + (("inspect",) if allow_inspection else ())
        own = Identity.load(home, role).card
        rules = {"measurements": list(measurements)}
        if not simulated:
            rules["tcb_statuses"] = list(dict.fromkeys(["UpToDate", *tcb_statuses]))
            rules["platforms"] = list(platforms)
        fields = {
            "format": "sentinel-policy/1",
            "role": role,
            "enclave": enclave,
            "inspection_enclave": inspection_enclave,
            f"{role}s": [Party(own.name, own.key)],
            f"{trusted[0].role}s": [Party(card.name, card.key) for card in trusted],
            "sgx": rules if measurements and not simulated else None,
            "simulated": rules if simulated else None,
            "consent": ConsentRules(kinds=kinds) if role == "provider" else None,
            "tls": tls,
        }
        policy = cls._check(msgspec.to_builtins(fields), "the policy")
        table = {k: v for k, v in msgspec.to_builtins(policy).items() if v is not None}
        write_atomically(path, [tomli_w.dumps(table).encode()])
        return policy

    @classmethod
    def _check(cls, fields: object, what: str) -> Self:
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise InputError(f"{what} is not valid: {error}") from None

    @property
    def inspection_address(self) -> str:
        return self.inspection_enclave or inspection_beside(self.enclave)

    def names(self, role: Role) -> dict[str, str]:
        """The trusted keys of a role, each with the name that this policy gives it."""
        parties = self.auditors if role == "auditor" else self.providers
        return {party.key: party.name for party in parties}


def inspection_beside(address: str) -> str:
    """Where the inspection enclave listens unless told otherwise: on the log enclave's host."""
    return f"{re.sub(r':[0-9]+$', '', address)}:{INSPECTION_PORT}"


def policy_path(home: PathLike, role: Role) -> Path:
    return Path(home, f"{role}-policy.toml")
