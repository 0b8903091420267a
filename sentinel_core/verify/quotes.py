"""What Intel's signatures say about an SGX quote. Whether that suffices is a policy's affair."""

from dataclasses import dataclass
from datetime import datetime

import dcap_qvl

from sentinel_core.encoding import encode
from sentinel_core.errors import VerificationError

_MODE_64_BIT = 0x04


@dataclass(frozen=True, kw_only=True)
class VerifiedQuote:
    measurement: str
    report_data: bytes
    tcb_status: str
    advisories: tuple[str, ...]
    platform: str


def verify_quote(quote: bytes, collateral: dict[str, str], at: datetime) -> VerifiedQuote:
    """Refuses a foreign root, stale collateral, anything revoked and a debug enclave.

    An out-of-date platform passes, with that status.
    """
    try:
        parsed = dcap_qvl.QuoteCollateralV3.from_json(encode(collateral).decode())
        verified = dcap_qvl.verify(quote, parsed, max(0, int(at.timestamp())))
        body = dcap_qvl.parse_quote(quote).report
    except ValueError as error:
        cause = " ".join(str(error).split())[:300]
        raise VerificationError(
            "the SGX quote and its collateral do not hold under Intel's root as of "
            f"{at:%Y-%m-%d %H:%M %Z}: {cause}"
        ) from None
    if not isinstance(body, dcap_qvl.SgxEnclaveReport):
        raise VerificationError("the quote is of a TDX machine, not of an SGX enclave")
    # The mode is outside MRENCLAVE, and in another mode the same bytes are another program.
    if not body.attributes[0] & _MODE_64_BIT:
        raise VerificationError("the enclave was not started in 64-bit mode")
    return VerifiedQuote(
        measurement=body.mr_enclave.hex(),
        report_data=body.report_data,
        tcb_status=verified.status,
        advisories=tuple(verified.advisory_ids),
        platform=verified.ppid.hex(),
    )
