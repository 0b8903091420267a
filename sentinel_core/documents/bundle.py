"""A report with all that is needed to verify it offline."""

from typing import Literal, Self

from sentinel_core.documents.exchange.evidence import Evidence
from sentinel_core.documents.signing import Document, Signed
from sentinel_core.encoding import Hex256, Record, Time, decode
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.files import PathLike, read_text


class Receipt(Document, frozen=True, kw_only=True):
    """By whoever keeps a report: I had it at this time. The enclave has no clock to trust."""

    NAME = "receipt"

    report_digest: Hex256
    time: Time


class Bundle(Record, frozen=True, kw_only=True):
    """A report file: the signed report, the enclave's evidence, the request and the consent.

    A confirmation carries the bundle of the audit that it follows, as `earlier`.
    """

    format: Literal["sentinel-report/1"] = "sentinel-report/1"
    report: Signed
    evidence: Evidence
    request: Signed
    consent: Signed
    earlier: "Bundle | None" = None
    receipt: Signed | None = None

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return cls.parse(read_text(path), str(path))

    @classmethod
    def parse(cls, data: bytes | str, origin: str) -> Self:
        try:
            return decode(data, cls, f"{origin} as a report")
        except InputError as error:
            raise VerificationError(str(error)) from None
