"""Answers an `inspect` request.

1. Checks it against the consent rules. A replay must be of this auditor's own report.
2. Packs the weights, and for a replay the encoders, adapters and parents behind the drawn logs.
3. Sends them, and then the logs.
4. Stores the report, and any trigger that the scan found.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import TYPE_CHECKING

from provider_client.requests.consent import consent_rules, require_consent, require_few_inspections
from provider_client.requests.context import Answer, Context
from provider_client.requests.protocol import check_enclave, exchange
from provider_client.requests.resending import Resender
from provider_client.requests.selection import LogSelection
from sentinel_core.client.locking import exclusively
from sentinel_core.crypto import cipher
from sentinel_core.documents.request import Request
from sentinel_core.documents.weights.inspection import ReplayOrder
from sentinel_core.documents.weights.replay import draw
from sentinel_core.documents.weights.scan import ReversedTrigger
from sentinel_core.encoding import decode, encode
from sentinel_core.errors import ConsentError, DamagedFileError, InputError
from sentinel_core.files import write_atomically
from sentinel_core.verify.report import VerifiedReport

if TYPE_CHECKING:
    from provider_client.diffusion.shipping import SerialisedModel

logger = logging.getLogger("provider_client")


@dataclass(kw_only=True, repr=False)
class InspectionRequestHandler(Context):
    """Answers one request for the inspection enclave."""

    def answer(self) -> Answer:
        """The answer on record, or else a new one."""
        with exclusively(self.home, self.signed.digest):
            if stored := self.stored_answer(self.signed.digest):
                logger.info("this request was answered before; the weights are not sent again")
                verified = stored.verified
            else:
                verified = self._inspect()
            scan = verified.inspection.scan
            trigger = self.ledger.trigger(self.request.model_digest)
            picture = None
            if trigger and scan and scan.verdict == "suspect":
                picture = self.home / "triggers" / f"{self.request.name}.png"
                write_atomically(picture, [trigger.picture], private=True)
            return Answer(verified, verified.save(self.home), [], trigger_picture=picture)

    def _inspect(self) -> VerifiedReport:
        # 1.
        request, digest, order = self.request, self.signed.digest, self.request.inspection
        assert order
        require_consent(request, digest, self.policy, self.ledger, datetime.now(UTC))
        audited = self._audited(order.replay) if order.replay else None
        check_enclave(self.transport, self.policy, "inspection")

        # 2.
        with self.models.open(
            request.model_digest, self.model, self._device, dtype=order.profile.dtype
        ) as model:
            from provider_client.diffusion.fingerprint import unet_fingerprint

            packed = self.models.packed(request.model_digest, model)
            replay = self._replay(audited) if audited else ()

            def plaintext(_: object) -> Iterator[cipher.Bytes]:
                require_few_inspections(request, digest, self.policy, self.ledger, keep=True)
                logger.info("sending the weights; on the enclave's CPU, a large model takes hours")
                yield from chain(packed.plaintext(), replay)

            # 3.
            verified, private = exchange(
                self.transport,
                self.policy,
                self.identity,
                self.signed,
                plaintext,
                None,
                "inspection",
            )
            # 4.
            if private:
                trigger = decode(private, ReversedTrigger, "the reversed trigger")
                fingerprint = unet_fingerprint(model.pipe)
                self.ledger.store_trigger(trigger, request.model_digest, fingerprint)
        self.ledger.store_answer(verified, [])
        return verified

    @property
    def _device(self) -> str:
        # The weights are only read, so they need no GPU.
        return self.device or "cpu"

    def _audited(self, order: ReplayOrder) -> VerifiedReport:
        stored = self.stored_answer(order.request_digest)
        for audited in (stored.verified, stored.verified.earlier) if stored else ():
            # Another auditor would learn about logs that it never had a report on.
            wanted = (self.request.auditor, order.result_digest)
            if audited and (audited.request.auditor, audited.report.result_digest) == wanted:
                # Only the latest report's withheld statuses are kept.
                if audited.request.period and stored and audited is stored.verified.earlier:
                    raise ConsentError(
                        "this audit of traffic has been confirmed since; the auditor should ask "
                        "for a replay of the confirmation's report"
                    )
                self._require_consent_for_prompts(audited.request)
                return audited
        raise ConsentError(
            "the report to replay is not in this provider's ledger; if that audit broke off, "
            "answer its request again"
        )

    def _require_consent_for_prompts(self, audited: Request) -> None:
        # A re-audit runs the prompts of its finding.
        found = self.stored_answer(audited.finding.request_digest) if audited.finding else None
        origin = found.verified.request if found else audited
        if not (origin.trials or consent_rules(self.policy).replay_traffic):
            raise ConsentError(
                "this replay would send users' prompts to the inspection enclave, where the host "
                "may learn parts of them by watching its memory. To agree, set "
                "`replay_traffic = true` under [consent] in the policy"
            )

    def _replay(self, audited: VerifiedReport) -> Iterator[cipher.Bytes]:
        """Loads every model now, since the enclave does not wait long once the stream has begun."""
        from inspection_enclave.model.shipment import as_blob
        from provider_client.diffusion.shipping import SerialisedModel

        inspected, order, asked = (
            self.request.model_digest,
            self.request.inspection,
            audited.request,
        )
        assert order
        result = audited.calibration if asked.kind == "calibrate" else audited.audit
        drawn = draw(order, inspected, asked, result)
        encoders = [
            SerialisedModel(self.models.encoder(each).components) for each in drawn.encoders
        ]
        further = [self._further(digest) for digest in drawn.models_besides(inspected)]
        documents = (encode(audited.bundle.request), encode(audited.report.result), audited.opening)
        selection = LogSelection(asked, audited.report.request_digest, self.spool, self.identity)
        return chain(
            *map(as_blob, documents),
            *(each.plaintext() if each else as_blob(b"") for each in (*encoders, *further)),
            Resender(selection, self.spool).plaintext(drawn, self.progress),
        )

    def _further(self, digest: str) -> "SerialisedModel | None":
        """A parent, or the inspected base with other adapters. None if it cannot be had."""
        from provider_client.diffusion.shipping import SerialisedModel

        parts, inspected = map(self.models.parts, (digest, self.request.model_digest))
        try:
            if parts and inspected and parts.base == inspected.base and parts.digest == digest:
                adapters = map(self.models.catalogue.adapter, parts.adapters)
                return SerialisedModel.on_the_same_base(list(adapters))
            with self.models.open(digest, self.parent, self._device) as model:
                return self.models.packed(digest, model)
        except (InputError, DamagedFileError) as error:
            logger.warning("logs that need model %s go unchecked: %s", digest[:16], error)
            return None
