"""What all runs share: the options, and a cache on disk that lets a run resume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from safetensors.numpy import load_file, save

from provider_client.diffusion.encoder import PromptEncoder
from provider_client.requests.runs.fresh import conditions_of
from sentinel_core.documents.detectors import DEFAULT_ENCODER
from sentinel_core.encoding import encode, sha256
from sentinel_core.files import write_atomically
from sentinel_core.logs.log import Array

Arrays = dict[str, Array]
_loaded_encoder = cache(PromptEncoder)


@dataclass(frozen=True)
class Workbench:
    """`cache` is a folder, and `encoder` the location of the prompt encoder of `tiles`."""

    cache: Path
    encoder: str = DEFAULT_ENCODER
    dtype: str = "float32"
    batch_size: int | None = None

    def cached(self, key: object, make: Callable[[], Arrays]) -> Arrays:
        """`key` must name everything that the arrays depend on."""
        path = self.path(key)
        if not path.exists():
            write_atomically(path, [save(make())], durable=False)
        return load_file(path)

    def path(self, key: object) -> Path:
        return self.cache / f"{sha256(encode(key))}.safetensors"

    @property
    def encoder_digest(self) -> str:
        return _loaded_encoder(self.encoder).digest

    def conditions(self, prompts: Sequence[bytes]) -> Array:
        def embed() -> Arrays:
            return {"rows": conditions_of(_loaded_encoder(self.encoder), prompts)}

        return self.cached((self.encoder_digest, prompts), embed)["rows"]


@cache
def code_digest(*places: str) -> str:
    """Of the Python files at or under these paths, so that no result outlives its method."""
    files = (file for place in map(Path, places) for file in (place, *sorted(place.rglob("*.py"))))
    return sha256(b"".join(file.read_bytes() for file in files if file.is_file()))
