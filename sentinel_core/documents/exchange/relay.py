"""What the parties say to the relay, and to each other about a request that gets no report."""

from typing import Annotated, Literal

import msgspec

from sentinel_core.documents.signing import Document, Signed
from sentinel_core.encoding import Hex256, Record

LetterKind = Literal["offer", "request", "notice", "disclosure"]
REASON_CHARACTERS = 1_000


class Letter(Record, frozen=True):
    """What is encrypted to a reader, who trusts nothing of it but the document's signature."""

    kind: LetterKind
    document: Signed


class Posting(Document, frozen=True, kw_only=True):
    """By a sender: keep this letter for that reader, in place of any earlier one in this slot."""

    NAME = "posting"

    reader: Hex256
    slot: Hex256
    letter_digest: Hex256


class Fetching(Document, frozen=True, kw_only=True):
    """By a reader: drop these letters, which I have stored, and hand me the others."""

    NAME = "fetching"

    stored: tuple[Hex256, ...] = ()


class Notice(Document, frozen=True, kw_only=True):
    """By a request's auditor, that it is withdrawn; or by its provider, that it is declined."""

    NAME = "notice"

    request_digest: Hex256
    why: Annotated[str, msgspec.Meta(max_length=REASON_CHARACTERS)]
