"""The provider's signed word on where repaired weights came from."""

from typing import Any

from sentinel_core.documents.signing import ModelDocument
from sentinel_core.encoding import Hex256, Time

FILE_NAME = "sentinel-repair.json"


class RepairRecord(ModelDocument, frozen=True, kw_only=True):
    """A repair's signed record. Only a re-audit shows that the repair works.

    `model_digest` is that of the repaired model, and `parent_digest` that of the suspect one.
    """

    NAME = "repair"

    parent_digest: Hex256
    report_digest: Hex256
    request_digest: Hex256
    simulated: bool
    settings: dict[str, Any]
    steps: int
    converged: bool | None
    time: Time
