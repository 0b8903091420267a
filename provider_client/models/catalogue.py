"""The record of each model that was served or loaded, from which it can be rebuilt.

Every file is written whole, and says the same whoever writes it, so processes need no lock.
"""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from msgspec.structs import replace

from provider_client.models.options import LoadOptions, Source
from sentinel_core.documents.model import ModelParts
from sentinel_core.encoding import Hex256, Record, decode, encode, sha256
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.files import PathLike, write_atomically

if TYPE_CHECKING:
    from provider_client.models.bases import LoadedBases
    from sentinel_diffusion.digest import Snapshot
    from sentinel_diffusion.identity.adapter import Adapter

logger = logging.getLogger("provider_client")
T = TypeVar("T")


class _File(Record, Generic[T], frozen=True):
    version: Literal[1]
    content: T


class Former(Record, frozen=True):
    """What a digest of version 1 stands for. `withheld` has its optional components' digests."""

    model: Hex256
    withheld: dict[str, Hex256]


class BaseRecord(Record, frozen=True):
    """A base's components, each by its digest, and its denoiser's precision."""

    components: dict[str, Hex256]
    dtype: str


class Remembered:
    """A pipeline as it was at one call. Calling it records the model, and gives its digest."""

    def __init__(self, catalogue: "Catalogue", pipe: Any) -> None:
        from provider_client.models.served import Served
        from sentinel_diffusion.digest import Snapshot

        self._catalogue = catalogue
        self.snapshot = Snapshot(pipe.components)
        self._served = Served(pipe, self.snapshot)
        # For the profile: the scale of each active LoRA where it is not 1.
        self.scales = self.snapshot.scales
        # Which of `adapter`, `controlnet` and `ip_adapter` the pipeline has.
        self.other_inputs = self.snapshot.other_inputs

    def __call__(self) -> str:
        digest = self.snapshot.parts.digest
        try:
            self._catalogue.record(self.snapshot, self._served.sources())
        except OSError as error:
            # The log is still worth having, and the next one tries again.
            logger.warning("model %s could not be put in the catalogue: %s", digest[:16], error)
        return digest


class Catalogue:
    """The folder `models` in the provider's home. Reading it needs no torch."""

    def __init__(self, home: PathLike = ".") -> None:
        self.folder = Path(home).resolve() / "models"
        self._from_files: dict[tuple[str, LoadOptions], str] = {}

    def remember(self, pipe: Any) -> Remembered:
        """Is cheap, and leaves the writing to whoever calls the result for the model's digest."""
        return Remembered(self, pipe)

    def remember_files(
        self,
        model: PathLike,
        loras: Sequence[PathLike] = (),
        embeddings: Sequence[PathLike] = (),
        options: LoadOptions = LoadOptions(),  # noqa: B008
    ) -> str:
        """Loads a model on the CPU, records it, and returns its digest.

        This object reads each file once, so it is quick to call for every request of a list.
        Without any option for the base, it is loaded as it last was.
        """
        options = replace(
            options,
            loras=(*options.loras, *map(str, loras)),
            embeddings=(*options.embeddings, *map(str, embeddings)),
        )
        key = (str(model), options)
        if key not in self._from_files:
            self._from_files[key] = self._bases.identify(model, options).digest
        return self._from_files[key]

    def record(self, snapshot: "Snapshot", sources: Iterable[Source] = ()) -> None:
        """Writes what is not there yet."""
        from sentinel_diffusion.identity.embeddings import words_of

        base = snapshot.parts.base
        self._write(self._path("bases", base), BaseRecord(snapshot.components, snapshot.dtype))
        for source in sources:
            self._write(self._path("sources", base, sha256(encode(source))), source)
        for adapter in snapshot.adapters:
            if not (path := self._adapter_path(adapter.digest)).exists():
                write_atomically(path, [adapter.to_bytes()], private=True)
            self.record_words(adapter.digest, words_of(adapter))
        self.record_parts(snapshot.parts)

    def record_parts(self, parts: ModelParts) -> None:
        """Records a model whose base and adapters are on record."""
        # A finding is traced to its cause through the simpler ones.
        for each in (*parts.simpler(), parts):
            self._write(self._path("models", each.digest), each)

    def record_words(self, adapter: str, words: Sequence[str]) -> None:
        if words:
            self._write(self._path("words", adapter), words)

    def record_former(self, digest: str, former: Former) -> None:
        if digest != former.model:
            self._write(self._path("former", digest), former)

    def parts(self, digest: str) -> ModelParts | None:
        return self._read(self._path("models", digest), ModelParts)

    def base(self, digest: str) -> BaseRecord:
        path = self._path("bases", digest)
        if (base := self._read(path, BaseRecord)) is None:
            raise DamagedFileError(f"{path} is gone; serve or describe the model again")
        return base

    def sources(self, base: str) -> list[Source]:
        """The ways in which a base was loaded, the latest first."""
        return self._sources(self._path("sources", base).with_suffix("").glob("*.json"))

    def last_options(self, location: str) -> LoadOptions:
        """How the model at this location was last loaded, or else the defaults."""
        sources = self._sources(self.folder.glob("sources/*/*.json"))
        return next((each.options for each in sources if each.location == location), LoadOptions())

    def words(self, adapter: str) -> list[str]:
        return self._read(self._path("words", adapter), list[str]) or []

    def former(self, digest: str) -> Former | None:
        return self._read(self._path("former", digest), Former)

    def formers(self) -> Mapping[str, Former]:
        paths = sorted((self.folder / "former").glob("*.json"))
        return {path.stem: former for path in paths if (former := self._read(path, Former))}

    def has_adapter(self, digest: str) -> bool:
        return self._adapter_path(digest).exists()

    def adapter(self, digest: str) -> "Adapter":
        from sentinel_diffusion.identity.adapter import Adapter

        path = self._adapter_path(digest)
        try:
            adapter = Adapter.from_bytes(path.read_bytes())
            if adapter.digest != digest:
                raise InputError("it holds other weights")
        except (OSError, InputError) as error:
            raise DamagedFileError(
                f"the copy of adapter {digest[:16]} cannot be used ({error}); "
                f"remove any file {path}, and serve or describe the adapter again"
            ) from None
        return adapter

    @cached_property
    def _bases(self) -> "LoadedBases":
        from provider_client.models.bases import LoadedBases

        return LoadedBases(self)

    def _sources(self, paths: Iterable[Path]) -> list[Source]:
        latest_first = sorted(paths, key=lambda path: -path.stat().st_mtime_ns)
        return [source for path in latest_first if (source := self._read(path, Source))]

    def _path(self, kind: str, *digests: str) -> Path:
        if not all(re.fullmatch("[0-9a-f]{64}", each) for each in digests):
            raise InputError("a digest has 64 hexadecimal digits")
        return self.folder.joinpath(kind, *digests).with_suffix(".json")

    def _adapter_path(self, digest: str) -> Path:
        return self._path("adapters", digest).with_suffix(".safetensors")

    def _write(self, path: Path, content: object) -> None:
        if not path.exists():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, [encode(_File(1, content))], private=True)

    def _read(self, path: Path, kind: type[T]) -> T | None:
        try:
            file: _File[T] = decode(path.read_bytes(), _File[kind], str(path))  # type: ignore[valid-type]
        except FileNotFoundError:
            return None
        except (OSError, InputError) as error:
            raise DamagedFileError(
                f"{error}; remove that file, and serve or describe the model again"
            ) from None
        return file.content
