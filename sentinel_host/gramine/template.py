"""Fills in the manifest's template."""

from dataclasses import asdict, dataclass
from pathlib import Path

import jinja2

from enclave.runtime.names import GramineRuntime
from sentinel_core.errors import InputError

# A wheel holds the templates inside this package, and a checkout at its top.
_FOLDERS = (Path(__file__).parent / "manifests", Path(__file__).parents[2] / "manifests")
_LEAST_TO_INSPECT_GIB = 4


@dataclass(frozen=True, kw_only=True)
class BuildSettings:
    """A build's options. Each changes the measurement."""

    runtime: GramineRuntime
    version: int
    memory_gib: int
    inspection: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.version < 1 << 16:
            raise InputError(f"the version must be from 0 to 65535, not {self.version}")
        if self.memory_gib < 1 or self.memory_gib.bit_count() != 1:
            raise InputError(f"the memory must be a power of two, not {self.memory_gib} GiB")
        if self.inspection and self.memory_gib < _LEAST_TO_INSPECT_GIB:
            raise InputError(
                f"the memory must be at least {_LEAST_TO_INSPECT_GIB} GiB to hold torch and a model"
            )


def render_manifest(settings: BuildSettings, simulated_measurement: str = "") -> str:
    """The manifest for these settings, without the files' hashes."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDERS), undefined=jinja2.StrictUndefined
    )
    name = "inspection" if settings.inspection else "enclave"
    return templates.get_template(f"{name}.manifest.template").render(
        asdict(settings), simulated_measurement=simulated_measurement
    )
