"""What a party trusts and, for a provider, what it agrees to. One TOML file each."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
import tomli_w

from sentinel_core.documents.identity import Card, Identity, Name, Role
from sentinel_core.encoding import Hex256, Record, Time
from sentinel_core.errors import InputError, VerificationError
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
EnclaveRole = Literal["log", "inspection"]
PlatformId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class Party(Record, frozen=True):
    """A trusted key, with the name that this policy gives it."""

    name: Name
    key: Hex256


class SimulatedRules(Record, frozen=True, kw_only=True):
    """Simulated evidence proves nothing, so pinning its measurement is optional."""

    measurements: tuple[Hex256, ...] = ()
    inspection_measurements: tuple[Hex256, ...] = ()


class SgxRules(Record, frozen=True, kw_only=True):
    """The builds of the log enclave and of the inspection enclave, and where they may run.

    Without `platforms`, any genuine SGX machine will do.
    """

    measurements: Annotated[tuple[Hex256, ...], msgspec.Meta(min_length=1)]
    inspection_measurements: tuple[Hex256, ...] = ()
    tcb_statuses: Annotated[tuple[TcbStatus, ...], msgspec.Meta(min_length=1)] = ("UpToDate",)
    platforms: tuple[PlatformId, ...] = ()


class Retired(Record, frozen=True):
    """A build that is sent nothing `since` that time. Reports received before it still verify."""

    measurement: Hex256
    since: Time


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
    """One party's policy file."""

    format: Literal["sentinel-policy/1", "sentinel-policy/2"]
    role: Role
    enclave: str = DEFAULT_ADDRESS
    inspection_enclave: str | None = None
    # An address, or "off" for a party that passes files.
    relay: str | None = None
    auditors: Annotated[tuple[Party, ...], msgspec.Meta(min_length=1)]
    providers: Annotated[tuple[Party, ...], msgspec.Meta(min_length=1)]
    sgx: SgxRules | None = None
    simulated: SimulatedRules | None = None
    consent: ConsentRules | None = None
    tls: Tls | None = None
    retired: tuple[Retired, ...] = ()

    def __post_init__(self) -> None:
        # With both, a host could pick the weaker, or slip a forged baseline under real hardware.
        if (self.sgx is None) == (self.simulated is None):
            raise ValueError("it must accept either SGX measurements or simulation, and not both")
        log, inspection = self._pinned
        if both := set(log) & set(inspection):
            raise ValueError(f"the measurement {min(both)} is listed for both enclaves")
        # A mistyped one would leave the real build in service.
        if unknown := {each.measurement for each in self.retired} - {*log, *inspection}:
            raise ValueError(f"the retired measurement {min(unknown)} is not one that it lists")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return cls._parse(read_text(path), f"the policy {path}")

    @classmethod
    def _parse(cls, text: str, what: str) -> Self:
        try:
            return cls._check(tomllib.loads(text), what)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{what} is not valid TOML: {error}") from None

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
        inspection_measurements: Sequence[str] = (),
        tcb_statuses: Sequence[str] = (),
        platforms: Sequence[str] = (),
        enclave: str = DEFAULT_ADDRESS,
        inspection_enclave: str | None = None,
        relay: str | None = None,
        allow_inspection: bool = False,
        allow_traffic_replay: bool = False,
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
        if allow_traffic_replay and not allow_inspection:
            raise InputError("a replay of traffic is an inspection; allow inspections too")
        kinds = ConsentRules().kinds + (("inspect",) if allow_inspection else ())
        own = Identity.load(home, role).card
        consent = ConsentRules(kinds=kinds, replay_traffic=allow_traffic_replay)
        rules = {
            "measurements": list(measurements),
            "inspection_measurements": list(inspection_measurements),
        }
        if not simulated:
            rules["tcb_statuses"] = list(dict.fromkeys(["UpToDate", *tcb_statuses]))
            rules["platforms"] = list(platforms)
        fields = {
            "format": "sentinel-policy/2",
            "role": role,
            "enclave": enclave,
            "inspection_enclave": inspection_enclave,
            "relay": relay,
            f"{role}s": [Party(own.name, own.key)],
            f"{trusted[0].role}s": [Party(card.name, card.key) for card in trusted],
            "sgx": rules if measurements and not simulated else None,
            "simulated": rules if simulated else None,
            "consent": consent if role == "provider" else None,
            "tls": tls,
        }
        policy = cls._check(msgspec.to_builtins(fields), "the policy")
        table = {k: v for k, v in msgspec.to_builtins(policy).items() if v not in (None, ())}
        for card in trusted:
            card.save(card_path(home, card.key))
        write_atomically(path, [tomli_w.dumps(table).encode()])
        return policy

    @classmethod
    def add(cls, home: PathLike, card: Card) -> Path:
        """Has the other role's policy trust this card too. The file's comments stay."""
        import tomlkit

        path = policy_path(home, "auditor" if card.role == "provider" else "provider")
        if not path.exists():
            raise InputError(f"there is no {path} to add this {card.role} to")
        names = cls.load(path).names(card.role)
        if card.key not in names:
            if card.name in names.values():
                raise InputError(f"{path} already trusts another key under the name {card.name}")
            document = tomlkit.parse(read_text(path))
            document[f"{card.role}s"].append({"name": card.name, "key": card.key})
            cls._parse(text := tomlkit.dumps(document), f"with that card, the policy {path}")
            write_atomically(path, [text.encode()])
        card.save(card_path(home, card.key))
        return path

    @classmethod
    def _check(cls, fields: object, what: str) -> Self:
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise InputError(f"{what} is not valid: {error}") from None

    @property
    def inspection_address(self) -> str:
        return self.inspection_enclave or inspection_beside(self.enclave)

    @property
    def relay_address(self) -> str | None:
        return None if self.relay == "off" else self.relay or relay_beside(self.enclave)

    @property
    def _pinned(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        rules = self.sgx or self.simulated
        assert rules
        return rules.measurements, rules.inspection_measurements

    def require_measurement(self, measurement: str, role: EnclaveRole, at: datetime) -> None:
        """Raises VerificationError unless this build may do this enclave's work at that time."""
        log, inspection = self._pinned
        # Policies from before there were roles have one list for both enclaves.
        accepted = (inspection or log) if role == "inspection" else log
        if measurement in inspection and role == "log":
            raise VerificationError(
                f"the measurement {measurement} is in the policy for the inspection enclave, and "
                "this is the log enclave's work"
            )
        if accepted and measurement not in accepted:
            key = "measurements" if role == "log" else "inspection_measurements"
            raise VerificationError(
                f"the enclave's measurement {measurement} is not in the policy's `{key}`"
            )
        for each in self.retired:
            if each.measurement == measurement and at >= each.since:
                raise VerificationError(
                    f"the measurement {measurement} was retired on {each.since:%Y-%m-%d %H:%M %Z}. "
                    "Only reports that your side received before then still verify"
                )

    @classmethod
    def retire(cls, path: PathLike, measurement: str) -> Retired:
        """Retires a build as of now. It appends to the file, so that its comments stay."""
        for each in cls.load(path).retired:
            if each.measurement == measurement:
                return each
        retired = Retired(measurement, datetime.now(UTC))
        text = f"{read_text(path)}\n[[retired]]\n{tomli_w.dumps(msgspec.structs.asdict(retired))}"
        cls._parse(text, f"with that build retired, the policy {path}")
        write_atomically(Path(path), [text.encode()])
        return retired

    def names(self, role: Role) -> dict[str, str]:
        """The trusted keys of a role, each with the name that this policy gives it."""
        parties = self.auditors if role == "auditor" else self.providers
        return {party.key: party.name for party in parties}


def inspection_beside(address: str) -> str:
    """Where the inspection enclave listens unless told otherwise: on the log enclave's host."""
    return f"{re.sub(r':[0-9]+$', '', address)}:{INSPECTION_PORT}"


def relay_beside(address: str) -> str | None:
    """Where the relay listens unless told otherwise: two ports above the log enclave."""
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) and int(port) + 2}" if port.isdecimal() else None


def card_path(home: PathLike, key: str) -> Path:
    """Where a home keeps another party's card, for the key that letters are encrypted to."""
    return Path(home, "cards", f"{key}.card")


def policy_path(home: PathLike, role: Role) -> Path:
    """Where a home keeps this role's policy."""
    return Path(home, f"{role}-policy.toml")
