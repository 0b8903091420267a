"""Gets Intel's collateral for a quote, from where the operator says and nowhere else."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

import dcap_qvl

from sentinel_core.documents.exchange.evidence import Collateral
from sentinel_core.encoding import decode, encode_for_people
from sentinel_core.errors import InputError, TransportError
from sentinel_core.files import read_text, write_atomically
from sentinel_core.verify.quotes import VerifiedQuote, verify_quote
from sentinel_host.gramine.pccs_relay import relayed, trusting_only

CollateralSource = Callable[[bytes], Collateral]
_IF_TLS_FAILED = (
    ". If it is reachable, its TLS certificate was probably not accepted: name a self-signed one, "
    "as Intel's installer makes, with --pccs-certificate. Or fetch from Intel itself, with "
    f"--pccs {dcap_qvl.INTEL_PCS_URL}"
)


def collateral_source(
    file: Path | None, pccs: str | None, certificate: Path | None = None
) -> CollateralSource | None:
    """The source that the operator's options name, if any."""
    if file and pccs:
        raise InputError("give either --collateral or --pccs, not both")
    if pccs is not None or certificate:
        return pccs_source(pccs or "", certificate)
    return (lambda quote: _parse(read_text(file), str(file))) if file else None


def pccs_source(url: str, certificate: Path | None = None) -> CollateralSource:
    """A PCCS as a source. With a `certificate`, TLS trusts that one alone."""
    is_tls = url.startswith("https://")
    if not (is_tls or url.startswith("http://")):
        raise InputError(f"the PCCS must be a URL such as https://HOST:8081, not {url!r}")
    if certificate and not is_tls:
        raise InputError("--pccs-certificate is for a PCCS whose URL starts with https://")
    context = trusting_only(certificate) if certificate else None

    async def download(quote: bytes) -> str:
        try:
            with relayed(url, context) if context else nullcontext(url) as address:
                return str((await dcap_qvl.get_collateral(address, quote)).to_json())
        except ValueError as error:
            # The library drops the cause of a failed connection.
            advice = _IF_TLS_FAILED if is_tls and "error sending request" in str(error) else ""
            raise TransportError(f"the PCCS at {url} gave no collateral: {error}{advice}") from None

    return lambda quote: _parse(asyncio.run(download(quote)), f"the answer of {url}")


def save_collateral(source: CollateralSource, quote: Path, out: Path) -> VerifiedQuote:
    """Writes the collateral for the quote in a file, for a host that reaches no PCCS."""
    collateral, verified = current_collateral(source, quote.read_bytes())
    write_atomically(out, [encode_for_people(collateral)])
    return verified


def current_collateral(source: CollateralSource, quote: bytes) -> tuple[Collateral, VerifiedQuote]:
    """Fetches and verifies collateral, so that the operator is the first to learn of a fault."""
    collateral = source(quote)
    return collateral, verify_quote(quote, collateral, datetime.now(UTC))


def describe_platform(quote: VerifiedQuote) -> str:
    """One line on the machine behind a quote."""
    advisories = ", ".join(quote.advisories) or "none"
    return f"SGX platform {quote.platform}: {quote.tcb_status}; advisories: {advisories}"


def _parse(text: str, origin: str) -> Collateral:
    fields = decode(text, dict[str, str | None], f"{origin} as collateral")
    return {name: value for name, value in fields.items() if value is not None}
