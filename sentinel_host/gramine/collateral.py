"""Gets Intel's collateral for a quote, from where the operator says and nowhere else."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import dcap_qvl

from sentinel_core.documents.evidence import Collateral
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError, TransportError
from sentinel_core.files import read_text
from sentinel_core.verify.quotes import VerifiedQuote, verify_quote

CollateralSource = Callable[[bytes], Collateral]


def collateral_source(file: Path | None, pccs: str | None) -> CollateralSource | None:
    if file and pccs:
        raise InputError("give either --collateral or --pccs, not both")
    if file:
        return lambda quote: _parse(read_text(file), str(file))
    return None if pccs is None else pccs_source(pccs)


def pccs_source(url: str) -> CollateralSource:
    if not url.startswith(("https://", "http://")):
        raise InputError(f"the PCCS must be a URL such as https://HOST:8081, not {url!r}")

    async def download(quote: bytes) -> str:
        try:
            return str((await dcap_qvl.get_collateral(url, quote)).to_json())
        except ValueError as error:
            raise TransportError(f"the PCCS at {url} gave no collateral: {error}") from None

    return lambda quote: _parse(asyncio.run(download(quote)), f"the answer of {url}")


def current_collateral(source: CollateralSource, quote: bytes) -> tuple[Collateral, VerifiedQuote]:
    """Checked here, so that the operator learns of a fault before any provider does."""
    collateral = source(quote)
    return collateral, verify_quote(quote, collateral, datetime.now(UTC))


def describe_platform(quote: VerifiedQuote) -> str:
    advisories = ", ".join(quote.advisories) or "none"
    return f"SGX platform {quote.platform}: {quote.tcb_status}; advisories: {advisories}"


def _parse(text: str, origin: str) -> Collateral:
    fields = decode(text, dict[str, str | None], f"{origin} as collateral")
    return {name: value for name, value in fields.items() if value is not None}
