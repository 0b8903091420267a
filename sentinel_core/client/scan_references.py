"""Reads the statistics of benign models that a scan compares with."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sentinel_core.documents.weights.scan import Reference, ScanMethod, ScanRule, ScanSettings
from sentinel_core.encoding import Record, decode
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, read_text

# Verifying a report imports this module, and should not wait for numpy.
if TYPE_CHECKING:
    pass

REFERENCE_FILE = "scan_reference.json"


class ReferenceFile(Record, frozen=True, kw_only=True):
    version: Literal[1]
    references: tuple[Reference, ...]


def scan_settings(
    method: ScanMethod = "default",
    rule: ScanRule = "three-sigma",
    reference: PathLike | None = None,
) -> ScanSettings:
    """With the references in this file, or else the shipped ones, that are for the method."""
    path = reference or Path(__file__).with_name(REFERENCE_FILE)
    references = decode(read_text(path), ReferenceFile, str(path)).references
    fitting = tuple(each for each in references if each.method == method)
    if reference and not fitting:
        raise InputError(f"{reference} has no statistics for the method {method}")
    return ScanSettings(method=method, rule=rule, references=fitting)
