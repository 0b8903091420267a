"""Answers an `inspect` request: sends the weights, and the logs that its nonce draws."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from provider_client.locking import exclusively
from provider_client.requests.consent import require_consent, require_few_inspections
from provider_client.requests.context import Answer, Context
from provider_client.requests.protocol import check_enclave, exchange
from provider_client.requests.selection import LogSelection
from sentinel_core.crypto import cipher
from sentinel_core.documents.inspection import ReplayOrder
from sentinel_core.documents.scan import ReversedTrigger
from sentinel_core.encoding import decode, encode
from sentinel_core.errors import ConsentError, DamagedFileError
from sentinel_core.files import write_atomically
from sentinel_core.v1.inspection_pb2 import Resent
from sentinel_core.verify.report import VerifiedReport

logger = logging.getLogger("provider_client")


@dataclass(kw_only=True, repr=False)
class InspectionRequestHandler(Context):
    """Answers one request for the inspection enclave."""

    def answer(self) -> Answer:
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

    @cached_property
    def _pipe(self) -> Any:
        # The weights are only read, so they need no GPU.
        dtype = self.request.profiles[0].dtype
        digest, device = self.request.model_digest, self.device or "cpu"
        with self.models.open(digest, self.model, device, dtype=dtype) as model:
            return model.pipe

    def _inspect(self) -> VerifiedReport:
        request, digest = self.request, self.signed.digest
        assert request.inspection
        require_consent(request, digest, self.policy, self.ledger, datetime.now(UTC))
        audited = self._audited(request.inspection.replay) if request.inspection.replay else None
        check_enclave(self.transport, self.policy)
        from inspection_enclave.model.shipment import as_blob
        from provider_client.diffusion.fingerprint import unet_fingerprint
        from provider_client.diffusion.shipping import SerialisedModel

        model = SerialisedModel(self._pipe.components, self._pipe.config)
        encoders = audited.request.encoders if audited else []
        packed_encoders = [
            SerialisedModel(self.models.encoder(each).components) for each in encoders
        ]

        def plaintext(_: object) -> Iterator[cipher.Bytes]:
            require_few_inspections(request, digest, self.policy, self.ledger, keep=True)
            logger.info("sending the weights; on the enclave's CPU, a large model takes hours")
            yield from model.plaintext()
            if audited:
                yield from as_blob(encode(audited.bundle.request))
                yield from as_blob(encode(audited.audit))
                for encoder in packed_encoders:
                    yield from encoder.plaintext()
                yield from self._drawn_logs(audited)

        verified, private = exchange(
            self.transport, self.policy, self.identity, self.signed, plaintext
        )
        if private:
            trigger = decode(private, ReversedTrigger, "the reversed trigger")
            self.ledger.store_trigger(trigger, request.model_digest, unet_fingerprint(self._pipe))
        self.ledger.store_answer(verified, [])
        return verified

    def _audited(self, order: ReplayOrder) -> VerifiedReport:
        if stored := self.stored_answer(order.request_digest):
            verified = stored.verified
            audited = verified.earlier or verified
            # Another auditor would learn about logs that it never had a report on.
            if (audited.request.auditor, audited.report.result_digest) == (
                self.request.auditor,
                order.result_digest,
            ):
                return audited
        raise ConsentError(
            "the report to replay is not in this provider's ledger; if that audit broke off, "
            "answer its request again"
        )

    def _drawn_logs(self, audited: VerifiedReport) -> Iterator[cipher.Bytes]:
        assert self.request.inspection
        digest = audited.report.request_digest
        selection = LogSelection(audited.request, digest, self.spool, self.identity)
        drawn = self.request.inspection.drawn_samples(audited.audit.checked())
        for done, position in enumerate(drawn, start=1):
            try:
                label, log = selection.resend(position)
            except DamagedFileError:
                logger.warning("the log of sample %d is gone, and goes unchecked", position)
                yield cipher.framed(Resent())
                continue
            salt, condition = selection.sample_salt(position), log.condition_bytes()
            yield cipher.framed(
                Resent(prompt=label.prompt, seed=label.seed, salt=salt, condition=condition)
            )
            yield from log.tensors()
            self.progress("Sending logs to replay", done, len(drawn))
