"""Which logs answer a request, and the plaintext that carries them."""

import hmac
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from enclave.detectors.registry import make_detector
from provider_client.model_store import ModelStore
from provider_client.spool.file import OpenEntry
from provider_client.spool.store import Label, Spool, damaged, discarded
from sentinel_core.crypto import cipher
from sentinel_core.crypto.stream import Part
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Request
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.logs.log import Extent, Log, condition_bytes, read_condition
from sentinel_core.logs.prompt import main_text
from sentinel_core.v1 import log_pb2

logger = logging.getLogger("provider_client")
# Files that are open at once, and whose prompts are embedded together.
_BATCH = 64
_ORDER = "order"


class _Opened(NamedTuple):
    entry: OpenEntry
    target: int | None


class LogSelection:
    """Salts and random choices derive from the request, so a retry gives an equal result."""

    def __init__(self, request: Request, digest: str, spool: Spool, identity: Identity) -> None:
        self.request = request
        self.digest = digest
        self._spool = spool
        self._secret = identity.derive(f"request {digest}")
        self._damaged: set[Path] = set()

    @cached_property
    def extents(self) -> list[Extent]:
        return [make_detector(each.detector, each.profile).extent for each in self.request.targets]

    def trial_path(self, position: int) -> Path:
        return self._trial_paths[position]

    def missing_trials(self) -> list[int]:
        return [position for position, path in enumerate(self._trial_paths) if not path.exists()]

    def select(self, flagged_prompts: Callable[[], Collection[bytes]]) -> list[Path]:
        request = self.request
        if missing := self.missing_trials():
            raise InputError(
                f"the spool lacks {len(missing)} of this request's {len(request.trials)} logs; "
                "make them with `sentinel provider run`, or import them with --request"
            )
        if sent := self._sent_paths:
            return sent
        paths = self._spool.traffic(request.period)
        if request.samples is None:
            return paths
        paths.sort(key=lambda path: self.salt(path.name))
        if request.kind == "calibrate":
            paths = self._calibration_sample(paths, flagged_prompts())
        return sorted(paths[: request.samples], key=lambda path: path.name)

    def misfit(self, label: Label) -> str:
        """Why a log fits no target, for the provider's eyes."""
        if label.model_digest != self.request.model_digest:
            return (
                f"it is from model {label.model_digest[:16]}, not {self.request.model_digest[:16]}"
            )
        if not label.profile.has_window:
            return "the run has no step in the window"
        return self.request.targets[0].profile.differences(label.profile)

    def target_of(self, label: Label) -> int | None:
        if label.model_digest == self.request.model_digest:
            for index, extent in enumerate(self.extents):
                if label.profile.starts_like(self.request.targets[index].profile, extent.calls):
                    return index
        return None

    def plaintext(self, paths: Sequence[Path], models: ModelStore) -> Iterator[Part]:
        if self.request.kind == "traffic":
            self._spool.keep_note(self.digest, _ORDER, [path.name for path in paths])
        unchecked: Counter[str] = Counter()
        for start in range(0, len(paths), _BATCH):
            batch = paths[start : start + _BATCH]
            with ExitStack() as files:
                opened = self._open(batch, files)
                conditions = self._conditions(batch[0], opened, models)
                for position, path in enumerate(batch, start=start):
                    header = log_pb2.SampleHeader(salt=self.sample_salt(position))
                    tensors = self._read(path, opened.get(path), header, unchecked)
                    if tensors and path.name in conditions:
                        header.condition = conditions[path.name]
                    yield cipher.framed(header)
                    yield from tensors
        for cause, count in unchecked.most_common(5):
            logger.warning("%d of %d logs go unchecked: %s", count, len(paths), cause)

    def find_damage(self, paths: Sequence[Path]) -> bool:
        """Whether decrypting the logs shows damage that sending them as they lie did not."""
        before = len(self._damaged)
        for path in paths:
            with ExitStack() as files:
                opened = self._open([path], files).get(path)
                try:
                    if opened and opened.target is not None:
                        opened.entry.log(self.extents[opened.target])
                except DamagedFileError:
                    self._damaged.add(path)
        return len(self._damaged) > before

    def resend(self, position: int) -> tuple[Label, Log]:
        """The log at this position of the report, with its samples and the condition as sent."""
        gone = DamagedFileError(f"the spool no longer holds log {position} of this request")
        paths = self._sent_paths
        if not 0 <= position < len(paths):
            raise gone
        with self._spool.open(paths[position]) as entry:
            target = self.target_of(entry.label)
            if target is None:
                raise gone
            log = entry.log(replace(self.extents[target], sample=True))
        if self._encoders[target]:
            start = position - position % _BATCH
            condition = self._kept_conditions(paths[start]).get(paths[position].name)
            if condition is None:
                raise gone
            log = replace(log, condition=read_condition(condition, self.extents[target]))
        return entry.label, log

    def sample_salt(self, position: int) -> bytes:
        return self.salt(f"sample {position}")

    def salt(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")

    @cached_property
    def _trial_paths(self) -> list[Path]:
        return [self._spool.request_path(self.digest, i) for i in range(len(self.request.trials))]

    @cached_property
    def _sent_paths(self) -> list[Path]:
        """Empty for traffic that has not been sent."""
        if self.request.trials:
            return self._trial_paths
        names = self._spool.note(self.digest, _ORDER, list[str]) or []
        return [self._spool.traffic_path(name) for name in names]

    @cached_property
    def _encoders(self) -> list[str | None]:
        pairs = zip(self.request.targets, self.extents, strict=True)
        return [target.detector.encoder if extent.condition else None for target, extent in pairs]

    def _kept_conditions(self, first: Path) -> dict[str, bytes]:
        return self._spool.note(self.digest, f"conditions-{first.stem}", dict[str, bytes]) or {}

    def _open(self, paths: Sequence[Path], files: ExitStack) -> dict[Path, _Opened]:
        """Leaves out those that are known to be damaged, or whose header is."""
        opened = {}
        for path in paths:
            if path not in self._damaged:
                with suppress(DamagedFileError):
                    entry = files.enter_context(self._spool.open(path))
                    opened[path] = _Opened(entry, self.target_of(entry.label))
        return opened

    def _conditions(
        self, first: Path, opened: Mapping[Path, _Opened], models: ModelStore
    ) -> dict[str, bytes]:
        """By file name. Kept before they are sent, as embedding again would give other bits."""
        if not any(self._encoders):
            return {}
        conditions = self._kept_conditions(first)
        texts: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for path, (entry, target) in opened.items():
            encoder = None if target is None else self._encoders[target]
            if encoder and path.name not in conditions:
                texts[encoder][path.name] = main_text(entry.label.prompt)
        for encoder, named in texts.items():
            rows = models.encoder(encoder).embed([*named.values()])
            conditions.update(zip(named, map(condition_bytes, rows), strict=True))
        if texts:
            self._spool.keep_note(self.digest, f"conditions-{first.stem}", conditions)
        return conditions

    def _read(
        self,
        path: Path,
        opened: _Opened | None,
        header: log_pb2.SampleHeader,
        unchecked: Counter[str],
    ) -> list[Part]:
        """Fills in the header. The log is read first, so a cut file cannot tear the stream."""
        try:
            if opened is None:
                raise damaged(path)
            entry, target = opened
            tensors = [] if target is None else entry.parts(self.extents[target])
        except DamagedFileError as error:
            if self.request.trials:
                raise discarded(path, error) from None
            self._damaged.add(path)
            unchecked["the spool file is damaged, or could not be written"] += 1
            header.omission = log_pb2.OMISSION_OMITTED
            return []
        header.prompt = entry.label.prompt
        if entry.label.seed is not None:
            header.seed = entry.label.seed
        if target is None:
            unchecked[f"no baseline fits, as {self.misfit(entry.label)}"] += 1
            header.omission = log_pb2.OMISSION_NO_BASELINE_FITS
            return []
        header.target = target
        if self.extents[target].condition:
            header.condition = entry.condition
        return tensors

    def _calibration_sample(self, paths: list[Path], flagged: Collection[bytes]) -> list[Path]:
        request = self.request
        example = ""

        def usable(path: Path) -> bool:
            nonlocal example
            label = self._spool.label(path)
            if label and self.target_of(label) is None:
                example = example or f". One does not fit the profile: {self.misfit(label)}"
                return False
            return label is not None and label.prompt not in flagged

        chosen = list(islice(filter(usable, paths), request.samples))
        if len(chosen) < request.min_coverage * (request.samples or 0):
            raise InputError(
                f"too few samples: the calibration asks for {request.samples}, and {len(chosen)} "
                f"of the period's {len(paths)} logs can be used{example}"
            )
        return chosen
