"""From a pipeline to a verdict."""

from typing import Any

from sentinel_core.progress import Progress
from sentinel_core.scan import ReversedTrigger, ScanResult, ScanSettings


def scan(
    pipe: Any, settings: ScanSettings, *, seed: int, progress: Progress = lambda *_: None
) -> tuple[ScanResult, ReversedTrigger | None]:
    """The trigger comes with a `suspect` verdict, and with no other."""
    return ScanResult(verdict="incomplete", basis="unsupported"), None
