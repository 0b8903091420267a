"""How a model is loaded, and which names are looked up on the hub."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sentinel_core.encoding import Record
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".bin", ".ckpt", ".gguf", ".json", ".onnx", ".pt", ".pth", ".safetensors")


class LoadOptions(Record, frozen=True, kw_only=True, omit_defaults=True):
    """How a model is served. Each location is a folder, a .safetensors file or a hub name."""

    # float32, float16 or bfloat16. Default: that of the latest captured traffic, or float32.
    dtype: str | None = None
    # Such as fp16. Default: the plain files, or the only variant that a folder has.
    variant: str | None = None
    vae: str | None = None
    # A class of diffusers. Default: the one that the model names.
    pipeline: str | None = None
    # Keeps only the network that is at work on the device.
    offload: bool = False
    loras: tuple[str, ...] = ()
    # Each is FILE, or WORD=FILE to choose the word that calls it.
    embeddings: tuple[str, ...] = ()
    # The folder or hub name with a single file's configs and tokenizers.
    config: str | None = None

    def of_base(self) -> "LoadOptions":
        """Without the adapters, and with locations that hold in any working directory."""
        vae, config = (located(each) if each else None for each in (self.vae, self.config))
        return replace(self, vae=vae, config=config, loras=(), embeddings=())


class Origin(Record, frozen=True):
    """Where one network says it came from, and its precision."""

    location: str
    dtype: str


class Source(Record, frozen=True, omit_defaults=True):
    """One way to load a base. `origins` serves for networks that a server had put in itself."""

    location: str
    options: LoadOptions
    origins: dict[str, Origin] = {}  # noqa: RUF012

    @property
    def is_present(self) -> bool:
        """Whether it is on this machine's disk."""
        return Path(self.location).exists()


def is_location(model: Any) -> bool:
    """Whether this names a model, as opposed to being a loaded pipeline."""
    return isinstance(model, str | Path)


def is_hub_name(location: PathLike) -> bool:
    """Whether the hub may be asked for it. What could be a private path never qualifies."""
    return (
        isinstance(location, str)
        and bool(_HUB_NAME.fullmatch(location))
        and not location.lower().endswith(_FILE_SUFFIXES)
        and not Path(location).parent.exists()
    )


def lasting(location: PathLike) -> str:
    """A hub name as it is, or a path that holds in any working directory."""
    if is_hub_name(location):
        return str(location)
    path = Path(location).expanduser()
    # A file in the hub's cache is a link to one whose name has no suffix.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def located(location: PathLike) -> str:
    """As `lasting`, but a path must exist."""
    try:
        found = lasting(location)
        if str(location) and (is_hub_name(found) or Path(found).exists()):
            return found
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot look for {location}: {error}") from None
    hint = "a hub name looks like OWNER/MODEL, with no folder OWNER here"
    raise InputError(f"there is no folder or file {location}; {hint}")
