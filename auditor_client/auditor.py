"""The auditor's operations, as the command line offers them."""

import logging
import secrets
from collections.abc import Sequence, Set
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec

from auditor_client.collection import Collected, Collector
from auditor_client.correspondence import Correspondence
from auditor_client.ledger import FILE_NAME, AuditorLedger, KnownBaseline
from auditor_client.offers import open_offer
from auditor_client.planning.defaults import latest_audit, open_finding, repeated_calibration
from auditor_client.planning.inspection import plan_replay, replayable_profiles, scan_alike
from auditor_client.planning.reaudit import plan_reaudit, repaired_model
from auditor_client.planning.targets import (
    as_target,
    audit_targets,
    calibration_targets,
    chosen_profile,
    other_models,
)
from auditor_client.planning.trials import (
    DEFAULT_SAMPLES,
    Prompts,
    calibration_trials,
    challenge_trials,
)
from auditor_client.standing import Standing
from sentinel_core.client.network.mail import Mail
from sentinel_core.client.network.transport import Transport, transport_for
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.detectors import (
    DEFAULT_FALSE_ALARM_RATE,
)
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.kinds import RequestKind
from sentinel_core.documents.request import Offer, Request, Trial, open_request
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.documents.weights.inspection import DEFAULT_REPLAY_SAMPLES
from sentinel_core.documents.weights.scan import ScanMethod, ScanRule
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError, SentinelError, TransportError, VerificationError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.limits import LIMITS, MIB
from sentinel_core.logs.profile import Dtype
from sentinel_core.verify.policy import Policy
from sentinel_core.verify.report import VerifiedReport, accept_bundle, verify_bundle

logger = logging.getLogger("auditor_client")
DEFAULT_DAYS = 7.0
DEFAULT_COVERAGE = 0.95
_BEGINNING = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Issued:
    """A signed request. `path` is the file to send to the provider, unless it was `posted`."""

    request: Request
    path: Path
    posted: bool = False


@dataclass(frozen=True)
class Received:
    """The reports that came. An audit that came with its confirmation is listed as the latter.

    `unreachable` says which enclaves or replicas could not be asked, and why.
    """

    reports: dict[Path, VerifiedReport]
    rejected: list[str]
    unreachable: list[str]


def verify(report: PathLike, policy: PathLike | Policy) -> VerifiedReport:
    """Verifies a report file offline. Raises VerificationError unless all of it holds."""
    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    return verify_bundle(Bundle.load(report), policy)


class Auditor:
    """Asks providers for audits, and collects the reports.

    `home` holds auditor.key and auditor-policy.toml, and gets the ledger, requests and reports.
    `prompts` is a file or a list. `profile` counts from 1, and is rarely needed.
    A provider has `days` to answer. `seed` makes the choice of prompts and seeds
    repeatable, and so foreseeable to whoever knows it.
    """

    def __init__(
        self,
        home: PathLike = ".",
        *,
        enclave: str | Transport | None = None,
        inspection_enclave: str | Transport | None = None,
        relay: str | None = None,
    ) -> None:
        self.home = Path(home)
        self.identity = Identity.load(home, "auditor")
        self.policy = Policy.of(home, self.identity)
        self.ledger = AuditorLedger(self.home)
        self._simulated = self.policy.simulated is not None
        self._transport = transport_for(self.policy, home, enclave)
        self._inspection = transport_for(self.policy, home, inspection_enclave, inspection=True)
        # The policy's relay belongs to the policy's appliance.
        relay = relay or (None if enclave else self.policy.relay_address)
        mail = Mail(self.home, self.identity, self.policy, relay)
        self.correspondence = Correspondence(
            self.home, self.identity, self.policy, self.ledger, mail
        )
        if self.ledger.is_empty():
            self._refill_ledger()

    def request_calibration(
        self,
        offer: PathLike,
        prompts: Prompts | None = None,
        *,
        traffic: bool = False,
        samples: int = DEFAULT_SAMPLES,
        profile: int | None = None,
        detector: str | None = None,
        false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
        short: bool = False,
        parent: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        days: float = DEFAULT_DAYS,
        seed: int | None = None,
    ) -> Issued:
        """Asks for a baseline, from the auditor's prompts or from a random sample of traffic.

        If the offer has a parent, the default `detector` compares the model with it. `parent` is
        that model's digest as the auditor has it from its public weights, to check the offer by.
        """
        offered = self.open_offer(offer)
        chosen = chosen_profile(offered, profile)
        targets = calibration_targets(
            offered,
            chosen,
            detector=detector,
            false_alarm_rate=false_alarm_rate,
            short=short,
            parent=parent,
        )
        if traffic and prompts is not None:
            raise InputError("calibrate on either prompts or traffic, not on both")
        if not traffic and (since or until):
            raise InputError("a period applies only to a calibration on traffic")
        trials: tuple[Trial, ...] = ()
        if not traffic:
            # A baseline that has seen the trigger would take it for normal.
            suspect = self.ledger.suspect_prompts(offered.provider)
            trials = calibration_trials(chosen, prompts, samples, seed, without=suspect)
        return self._issue(
            offered,
            "calibrate",
            days,
            targets=targets,
            samples=samples,
            trials=trials,
            period=_period(since or _BEGINNING, until) if traffic else None,
        )

    def repeat_calibration(self, offer: PathLike, **given: Any) -> Issued:
        """Asks for a baseline from the prompts of the provider's last calibration on prompts.

        `given` holds arguments of `request_calibration`, which replace the earlier ones.
        """
        return self.request_calibration(offer, **repeated_calibration(self, offer, given))

    def request_challenge(
        self,
        offer: PathLike,
        prompts: Prompts | None = None,
        *,
        samples: int | None = None,
        profile: int | None = None,
        min_coverage: float = 1.0,
        days: float = DEFAULT_DAYS,
        seed: int | None = None,
    ) -> Issued:
        """Asks for an audit of the auditor's prompts: by default, of each once.

        Without a `profile`, they are compared with the parent if that has been calibrated.
        """
        offered = self.open_offer(offer)
        narrowed = offered
        if profile is not None:
            only = (chosen_profile(offered, profile),)
            narrowed = msgspec.structs.replace(offered, profiles=only, parent=None, probe=None)
        usable = audit_targets(narrowed, self._calibrated(offered), prefer="auditor")
        first = min(usable, key=lambda each: not each.target.profile.follows_from_prompt)
        trials = challenge_trials(first.target.profile, prompts, samples, seed)
        return self._issue(
            offered,
            "challenge",
            days,
            targets=[as_target(first, offered)],
            samples=len(trials),
            min_coverage=min_coverage,
            trials=trials,
        )

    def request_traffic(
        self,
        offer: PathLike,
        *,
        samples: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        min_coverage: float = DEFAULT_COVERAGE,
        days: float = DEFAULT_DAYS,
    ) -> Issued:
        """Asks for an audit of real requests: by default, of all that no audit has checked yet.

        It covers every model in the provider's traffic. One without a baseline gets it in this
        audit, under the offered model's calibration.
        """
        offered = self.open_offer(offer)
        calibrated = self._calibrated(offered)
        own = audit_targets(offered, calibrated, prefer="traffic")
        calibration = own[0].calibration
        others = other_models(offered, calibrated, calibration, pinned=len(own))
        start = since or self.ledger.audited_until(
            offered.provider, offered.digests, simulated=self._simulated
        )
        return self._issue(
            offered,
            "traffic",
            days,
            targets=[as_target(each, offered) for each in (*own, *others)],
            samples=samples,
            min_coverage=min_coverage,
            period=_period(start or _BEGINNING, until),
            only_due=since is None,
            calibration=calibration,
        )

    def request_reaudit(
        self, offer: PathLike, report: PathLike | None = None, *, days: float = DEFAULT_DAYS
    ) -> Issued:
        """Asks whether the offered weights still show what a `suspect` report found.

        By default, that is the provider's latest finding that is still open.
        """
        offered, found = self.open_offer(offer), self.verify(report or open_finding(self, offer))
        if order := found.request.inspection:
            repaired_model(found, offered)
            same = [each for each in offered.profiles if scan_alike(each, order.profile)]
            if not same:
                raise InputError(f"the offer lacks the report's profile ({order.profile})")
            repairs = found.report.request_digest
            return self._inspect(offered, days, profile=same[0], scan=order.scan, repairs=repairs)
        usable = self._calibrated(offered, self.ledger.suspect_prompts(offered.provider))
        targets, finding = plan_reaudit(found, offered, usable)
        return self._issue(
            offered,
            "reaudit",
            days,
            targets=targets,
            finding=finding,
            samples=len(finding.suspicions),
            min_coverage=1.0,
        )

    def request_inspection(
        self,
        offer: PathLike,
        report: PathLike | None = None,
        *,
        replay: bool = False,
        scan: bool | None = None,
        method: ScanMethod = "default",
        rule: ScanRule = "three-sigma",
        reference: PathLike | None = None,
        samples: int = DEFAULT_REPLAY_SAMPLES,
        steps: int | None = None,
        trials: Sequence[int] = (),
        autocast: Dtype | None = None,
        profile: int | None = None,
        days: float = DEFAULT_DAYS,
    ) -> Issued:
        """Asks for a scan of the weights and, with a `report`, for a replay of its logs.

        `replay` takes the latest audit of the offered weights as that report. The `trials` at
        these positions are replayed for certain. `autocast` is a precision that the provider
        says it computes in, if that is coarser than the offered one.
        Beside a replay, the default is to scan with the audit's commonest profile, unless that
        has been done.
        `reference` is a file of statistics from benign models, in place of the shipped ones.
        """
        offered = self.open_offer(offer)
        if replay and report is None:
            report = latest_audit(self, offer)
        found = self.verify(report) if report else None
        if not found and (trials or autocast):
            raise InputError("trials and autocast are for a replay, so give a report too")
        order = found and plan_replay(
            found, offered, samples=samples, steps=steps, trials=trials, autocast=autocast
        )
        if found and not profile:
            # An offer's first profile could be one that is never served.
            chosen = replayable_profiles(found, offered)[0]
        else:
            chosen = chosen_profile(offered, profile or 1)
        if scan is None:
            weights = (offered.provider, offered.model_digest)
            scanned = self.ledger.scanned(*weights, simulated=self._simulated)
            scan = not (order and any(scan_alike(each, chosen) for each in scanned))
        return self._inspect(
            offered,
            days,
            profile=chosen,
            scan=scan_settings(method, rule, reference) if scan else None,
            replay=order or None,
        )

    def receive(self, *files: PathLike, set_aside: bool = False) -> Received:
        """Verifies and stores the reports that wait on the appliance, or else those in `files`.

        A file may also be a provider's notice, whose name starts with `declined-`.

        With `set_aside`, a parcel that does not verify is moved from the appliance into the home's
        folder `set-aside`. Its request stays unanswered.
        """
        reports: dict[Path, VerifiedReport] = {}

        def store(bundle: Bundle) -> None:
            reports.update([self._store(bundle)])

        keep = self.home / "set-aside" if set_aside else None
        for file in files:
            if Path(file).name.startswith("declined-"):
                self.correspondence.accept_decline(Signed.load(file))
            else:
                store(Bundle.load(file))
        collected = (
            Collected([], []) if files else self._collect(Collector(self.identity, store, keep))
        )
        superseded = {each.earlier.bundle.report for each in reports.values() if each.earlier}
        current = {path: r for path, r in reports.items() if r.bundle.report not in superseded}
        return Received(current, collected.rejected, collected.unreachable)

    def verify(self, report: PathLike) -> VerifiedReport:
        """Verifies a report file under this auditor's policy."""
        return verify(report, self.policy)

    def status(self) -> list[Standing]:
        return self.ledger.standings(datetime.now(UTC))

    def _collect(self, collector: Collector) -> Collected:
        """Not every appliance has both enclaves, so each is asked only if it can hold a report."""
        standings, now = self.status(), datetime.now(UTC)
        inspections = [each for each in standings if each.kind == "inspect"]
        if standings and len(inspections) == len(standings):
            return collector.everywhere(self._inspection)
        logs = collector.everywhere(self._transport)
        awaited = any(not each.results for each in inspections)
        if not (awaited or any(now <= each.deadline for each in inspections)):
            return logs
        try:
            weights = collector.everywhere(self._inspection)
        except TransportError as error:
            weights = Collected([], [str(error)] if awaited else [])
        return Collected(logs.rejected + weights.rejected, logs.unreachable + weights.unreachable)

    def _inspect(self, offer: Offer, days: float, **order: Any) -> Issued:
        inspection = {"nonce": secrets.token_hex(32), **order}
        return self._issue(
            offer, "inspect", days, targets=[], samples=None, min_coverage=1, inspection=inspection
        )

    def open_offer(self, offer: PathLike) -> Offer:
        return open_offer(Signed.load(offer), self.policy)

    def _calibrated(self, offer: Offer, without: Set[bytes] = frozenset()) -> list[KnownBaseline]:
        return self.ledger.calibrated(offer.provider, simulated=self._simulated, without=without)

    def _refill_ledger(self) -> None:
        """The home's requests and reports are signed, so they can stand in for a lost ledger."""
        requests = sorted(self.home.glob("requests/*.json"))
        reports = sorted(self.home.glob("reports/*.report.json"))
        if requests or reports:
            logger.warning(
                "the ledger %s was lost; making it again from the home's files", FILE_NAME
            )
        for path in (*requests, *reports):
            try:
                if path in requests:
                    signed = Signed.load(path)
                    self.ledger.add_request(open_request(signed, [self.identity.card.key]), signed)
                else:
                    self._store(Bundle.load(path))
            except SentinelError as error:
                logger.warning("%s is left out: %s", path, error)

    def _store(self, bundle: Bundle) -> tuple[Path, VerifiedReport]:
        verified = accept_bundle(bundle, self.policy, self.identity)
        if verified.request.auditor != self.identity.card.key:
            raise VerificationError("the report answers another auditor's request")
        path = verified.save(self.home)
        self.ledger.add_report(verified, path)
        self.correspondence.mail.forget(verified.request.provider, bundle.request.digest)
        return path, verified

    def _issue(self, offer: Offer, kind: RequestKind, days: float, **fields: Any) -> Issued:
        if not 0 < days <= 3650:
            raise InputError("the time to answer must be over 0 and at most 3650 days")
        now = datetime.now(UTC)
        draft = encode(
            {
                "id": secrets.token_hex(16),
                "kind": kind,
                "model_digest": offer.model_digest,
                "model_name": offer.name,
                "auditor": self.identity.card.key,
                "provider": offer.provider,
                "delivery_key": self.identity.card.delivery_key,
                "issued": now,
                "deadline": now + timedelta(days=days),
                "min_coverage": DEFAULT_COVERAGE,
            }
            | fields
        )
        try:
            request = msgspec.json.decode(draft, type=Request)
        except msgspec.ValidationError as error:
            raise InputError(f"cannot make this request: {error}") from None
        signed = sign(request, self.identity.signing_key)
        if len(encode(signed)) > LIMITS.request_bytes:
            raise InputError(f"the request is over the limit of {LIMITS.request_bytes // MIB} MiB")
        self.ledger.add_request(request, signed)
        path = self.home / "requests" / f"{request.name}.json"
        write_atomically(path, signed.to_file())
        posted = self.correspondence.mail.send(offer.provider, "request", signed, request.deadline)
        return Issued(request, path, posted)


def _period(since: datetime, until: datetime | None) -> dict[str, datetime]:
    if any(moment and moment.tzinfo is None for moment in (since, until)):
        raise InputError("a period's times need a time zone")
    try:
        return {
            "since": since.astimezone(UTC),
            "until": (until or datetime.now(UTC)).astimezone(UTC),
        }
    except OverflowError:
        raise InputError("a period's times must lie within the years 1 to 9999") from None
