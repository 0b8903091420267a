"""The kinds of request, and what is true of each."""

from dataclasses import dataclass
from typing import Literal

RequestKind = Literal["calibrate", "challenge", "traffic", "reaudit", "inspect"]
# A confirmation has no request of its own: the audit's request asks for it too.
ReportKind = Literal[RequestKind, "confirm"]
Coverable = Literal["trials", "period", "finding", "inspection"]


@dataclass(frozen=True, kw_only=True)
class KindTraits:
    """What code that handles any request needs to know about one kind."""

    # A request of this kind sets exactly one of these fields.
    covers: tuple[Coverable, ...]
    enclave: Literal["log", "inspection"] = "log"
    # Whether it scores new logs, whose flags can be confirmed, plotted and replayed.
    audits_logs: bool = False
    # Whether a `suspect` answer can be the start of a finding.
    opens_finding: bool = False
    allowed_by_default: bool = True


KINDS: dict[RequestKind, KindTraits] = {
    "calibrate": KindTraits(covers=("trials", "period")),
    "challenge": KindTraits(covers=("trials",), audits_logs=True, opens_finding=True),
    "traffic": KindTraits(covers=("period",), audits_logs=True, opens_finding=True),
    "reaudit": KindTraits(covers=("finding",)),
    "inspect": KindTraits(
        covers=("inspection",), enclave="inspection", opens_finding=True, allowed_by_default=False
    ),
}
