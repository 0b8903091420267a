"""Which logs answer a request, and the plaintext that carries them."""

import hmac
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from provider_client.models.store import ModelStore
from provider_client.requests.planning.assignment import LOST, Assigner, Check, Sample, Slot
from provider_client.requests.runs.fresh import conditions_of
from provider_client.spool.file import Label
from provider_client.spool.store import Spool, damaged, discarded
from sentinel_core.crypto import cipher
from sentinel_core.crypto.stream import Part
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Request, Target
from sentinel_core.encoding import Record
from sentinel_core.errors import DamagedFileError
from sentinel_core.logs.log import Extent, Log, condition_bytes, extent_of, read_condition
from sentinel_core.v1 import log_pb2

logger = logging.getLogger("provider_client")
# Samples whose prompts are embedded together.
_BATCH = 64
_ORDER, _SENT, _CONDITIONS = "order", "sent", "conditions-"
# A log's condition and its tensors, or None if its file is damaged.
_Read = Callable[[Check], tuple[bytes, list[Part]] | None]


class _Sent(Record, frozen=True):
    """What an audit sent for each sample: its target, and a rerun's path within the spool."""

    targets: tuple[Target, ...]
    logs: tuple[tuple[int, str] | None, ...]


class LogSelection:
    """The logs of one request. Salts and draws derive from it, so a retry gives an equal result."""

    def __init__(self, request: Request, digest: str, spool: Spool, identity: Identity) -> None:
        self.request = request
        self.digest = digest
        # Files whose tensors have turned out to be damaged.
        self.damaged: set[Path] = set()
        self._spool = spool
        self._secret = identity.derive(f"request {digest}")

    @cached_property
    def extents(self) -> list[Extent]:
        """What is sent of a log, for each of the request's targets."""
        return [extent_of(each.detector, each.profile) for each in self.request.targets]

    @cached_property
    def trial_paths(self) -> list[Path]:
        return [self._spool.request_path(self.digest, i) for i in range(len(self.request.trials))]

    def shuffled(self, paths: Sequence[Path]) -> list[Path]:
        """In an order that the auditor cannot foresee."""
        return sorted(paths, key=lambda path: self.salt(path.name))

    def draw(self, paths: Sequence[Path], most: int) -> list[Path]:
        """A random sample of traffic, in order of capture: the same one as before, on a retry."""
        if self.sent_paths:
            return self.sent_paths
        if len(paths) <= most:
            return list(paths)
        return sorted(self.shuffled(paths)[:most], key=lambda path: path.name)

    def remember(
        self, paths: Sequence[Path], targets: Sequence[Target], samples: Sequence[Sample]
    ) -> None:
        """Notes what an audit is about to send, so that it can be sent again."""
        if self.request.period:
            self._spool.keep_note(self.digest, _ORDER, [path.name for path in paths])

        def entry(sample: Sample) -> tuple[int, str] | None:
            if sample.log is None:
                return None
            made = sample.log.path.relative_to(self._spool.folder).as_posix()
            return sample.log.target, made if sample.log.job else ""

        self._spool.keep_note(self.digest, _SENT, _Sent(tuple(targets), tuple(map(entry, samples))))

    def plaintext(
        self, samples: Sequence[Sample], targets: Sequence[Target], models: ModelStore
    ) -> Iterator[Part]:
        """One block of a stream. A sample's logs count their target in `targets`."""
        extents = [extent_of(each.detector, each.profile) for each in targets]
        unchecked: Counter[str] = Counter()
        for start in range(0, len(samples), _BATCH):
            batch = samples[start : start + _BATCH]
            conditions = self._conditions(batch, targets, models)
            for position, sample in enumerate(batch, start=start):
                read = partial(self._read, extents, conditions)
                yield from self._sample(position, sample, read, unchecked)
        for cause, count in unchecked.most_common(5):
            logger.warning("%d of %d logs go unchecked: %s", count, len(samples), cause)

    def find_damage(self, samples: Sequence[Sample], targets: Sequence[Target]) -> bool:
        """Whether decrypting the logs shows damage that sending them as they lie did not."""
        found = False
        for check in (check for sample in samples for check in _checks(sample)):
            target = targets[check.target]
            try:
                with self._spool.open(check.path) as entry:
                    entry.log(extent_of(target.detector, target.profile))
            except DamagedFileError as error:
                if check.job:
                    raise discarded(check.path, error) from None
                found = found or check.path not in self.damaged
                self.damaged.add(check.path)
        return found

    def label(self, position: int) -> Label | None:
        """The label of the sample at this position of the report, if the spool still holds it."""
        paths, trials = self.sent_paths, self.request.trials
        label = self._spool.label(paths[position]) if 0 <= position < len(paths) else None
        if label and trials:
            return replace(
                label, prompt=trials[position].prompt_bytes(), seed=trials[position].seed
            )
        return label

    def resend(self, position: int) -> tuple[Label, Log]:
        """The sample at this position of the report: its label, and its log as it was sent."""
        label = self.label(position)
        sent = self._sent_log(position, label) if label else None
        if not (label and sent):
            raise DamagedFileError(f"the spool no longer holds log {position} of this request")
        return label, self.log_at(sent[1] or self.sent_paths[position], sent[0])

    def log_at(self, path: Path, target: Target) -> Log:
        """The log in this file, as it was sent under this target."""
        extent = extent_of(target.detector, target.profile)
        with self._spool.open(path) as entry:
            # Replay starts each step from the logged sample, which a probe does not have.
            log = entry.log(replace(extent, sample=not target.detector.parent))
        if target.detector.encoder and log.condition is None:
            condition = self._kept_conditions.get(path.name)
            if condition is None:
                raise DamagedFileError(f"the spool no longer holds the embedding for {path.name}")
            log = replace(log, condition=read_condition(condition, extent))
        return log

    def sample_salt(self, position: int) -> bytes:
        return self.salt(f"sample {position}")

    def salt(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")

    @cached_property
    def sent_paths(self) -> list[Path]:
        """Empty for traffic that has not been sent."""
        if self.request.trials:
            return self.trial_paths
        names = self._spool.note(self.digest, _ORDER, list[str]) or []
        return [self._spool.traffic_path(name) for name in names]

    @cached_property
    def _sent(self) -> _Sent | None:
        return self._spool.note(self.digest, _SENT, _Sent)

    def _sent_log(self, position: int, label: Label) -> tuple[Target, Path | None] | None:
        if self._sent:
            index, made = self._sent.logs[position] or (None, "")
            path = self._spool.folder / made if made else None
            return None if index is None else (self._sent.targets[index], path)
        # Format 1 noted no targets. It sent each log under the first that it fits.
        request = self.request
        slots = [Slot(each, request.model_of(each), (), can_run=False) for each in request.targets]
        index = Assigner(slots, self._spool, self.digest, self.digest).own_target(label)
        return None if index is None else (request.targets[index], None)

    @cached_property
    def _kept_conditions(self) -> dict[str, bytes]:
        """By file name. They are kept, since embedding a prompt again would give other bits."""
        folder = self._spool.request_path(self.digest, 0).parent
        kept: dict[str, bytes] = {}
        for path in folder.glob(f"{_CONDITIONS}*"):
            kept |= self._spool.note(self.digest, path.stem, dict[str, bytes]) or {}
        return kept

    def _conditions(
        self, batch: Sequence[Sample], targets: Sequence[Target], models: ModelStore
    ) -> Mapping[str, bytes]:
        """Embeds the prompts of captured logs. One that was made here has its embedding."""
        kept = self._kept_conditions
        wanted: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        for sample in batch:
            for check in filter(None, (sample.log, sample.own_run)):
                encoder = targets[check.target].detector.encoder
                is_listed = check.job is None or check.path in self._imported
                if encoder and is_listed and check.path.name not in kept:
                    wanted[encoder][check.path.name] = sample.prompt
        new: dict[str, bytes] = {}
        for encoder, named in wanted.items():
            rows = conditions_of(models.encoder(encoder), [*named.values()])
            new.update(zip(named, map(condition_bytes, rows), strict=True))
        if new:
            self._spool.keep_note(self.digest, f"{_CONDITIONS}{Path(min(new)).stem}", new)
            kept |= new
        return kept

    @cached_property
    def _imported(self) -> set[Path]:
        """The logs of the request's prompts that have no embedding, as imported ones may not."""
        lacking = set()
        for path in self.trial_paths if self.request.encoders else ():
            with suppress(DamagedFileError), self._spool.open(path) as entry:
                if not entry.condition:
                    lacking.add(path)
        return lacking

    def _sample(
        self, position: int, sample: Sample, read: _Read, unchecked: Counter[str]
    ) -> Iterator[Part]:
        """Every log is read before the header goes, so that a cut file cannot tear the stream."""
        header = log_pb2.SampleHeader(salt=self.sample_salt(position))
        log = read(sample.log) if sample.log else None
        cause = LOST if sample.log and not log else sample.cause
        if cause != LOST:
            header.MergeFrom(log_pb2.SampleHeader(prompt=sample.prompt, seed=sample.seed))
        if not (sample.log and log):
            unchecked[cause] += 1
            is_lost = cause == LOST
            header.omission = (
                log_pb2.OMISSION_OMITTED if is_lost else log_pb2.OMISSION_NO_BASELINE_FITS
            )
            yield cipher.framed(header)
            return
        header.target, header.condition, header.rerun = sample.log.target, log[0], sample.rerun
        header.has_calibration_runs = bool(sample.calibration_runs)
        header.flagged_before = sample.flagged_before
        own = read(sample.own_run) if sample.own_run else None
        if sample.own_run and own:
            header.own_target = sample.own_run.target
        yield cipher.framed(header)
        yield from log[1]
        further = (read(Check(sample.log.target, job.path, job)) for job in sample.calibration_runs)
        for condition, tensors in filter(None, chain([own], further)):
            yield cipher.framed(log_pb2.RunHeader(condition=condition))
            yield from tensors

    def _read(
        self, extents: Sequence[Extent], conditions: Mapping[str, bytes], check: Check
    ) -> tuple[bytes, list[Part]] | None:
        extent = extents[check.target]
        try:
            if check.path in self.damaged:
                raise damaged(check.path)
            with self._spool.open(check.path) as entry:
                tensors = entry.parts(extent)
        except DamagedFileError as error:
            if check.job:
                raise discarded(check.path, error) from None
            self.damaged.add(check.path)
            return None
        return conditions.get(
            check.path.name, entry.condition
        ) if extent.condition else b"", tensors


def _checks(sample: Sample) -> list[Check]:
    target = sample.log.target if sample.log else 0
    further = [Check(target, job.path, job) for job in sample.calibration_runs]
    return [*filter(None, (sample.log, sample.own_run)), *further]
