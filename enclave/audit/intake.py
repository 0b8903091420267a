"""Reads the decrypted stream, and reduces each log to its features as it comes."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from enclave.detectors.base import Detector, Floats
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.exchange.declaration import Declaration
from sentinel_core.documents.report import UncheckedReason
from sentinel_core.documents.request import Request, Trial
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS, MIB
from sentinel_core.logs.log import Array, LogDigest, read_condition, read_tensor
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import (
    SALT_BYTES,
    Run,
    commitment,
    derived_seed,
    other_inputs,
    rerun_prompt,
)
from sentinel_core.logs.runs import UNSALTED, runs_digest
from sentinel_core.v1 import log_pb2

# A larger tensor is let go before the next one is read.
_OVERLAP_BYTES = 2 * MIB
_OMISSIONS: dict[int, UncheckedReason] = {
    log_pb2.OMISSION_OMITTED: "omitted",
    log_pb2.OMISSION_NO_BASELINE_FITS: "no_baseline_fits",
}


@dataclass(frozen=True, repr=False)
class Absent:
    """A sample that came without a log."""

    commitment: str
    reason: UncheckedReason


@dataclass(frozen=True, repr=False)
class Reduced:
    """What is kept of one log."""

    target: int
    features: Floats
    digest: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Measured:
    """A sample with its `log`, and beside a `rerun` perhaps with its `own_run` too.

    Samples of one `group` count once. `inputs` names what it was made from besides text.
    `runs` has the prompt, the prescribed seed and the digest of its log and its calibration runs.
    """

    commitment: str
    prompt: bytes
    group: bytes
    log: Reduced
    rerun: bool = False
    flagged_before: bool = False
    own_run: Reduced | None = None
    inputs: Sequence[str] = ()
    calibration_runs: Sequence[Floats] = ()
    salt: bytes = UNSALTED
    runs: Sequence[tuple[bytes, int | None, str]] = ()

    @property
    def runs_digest(self) -> str:
        return runs_digest(self.salt, self.runs)


@dataclass(frozen=True, kw_only=True, repr=False)
class Block:
    """What the next `count` samples of a stream may be: `layouts` has an entry for each target.

    So has `trigger_words`, if there are any. Only in a calibration is there `calibration_runs`,
    which gives those of a prompt.
    """

    count: int
    layouts: Sequence[tuple[Profile, Detector]]
    trials: Sequence[Trial] = ()
    request_digest: str = ""
    trigger_words: Sequence[Sequence[str]] = ()
    calibration_runs: Callable[[bytes], Sequence[Run]] | None = None


_Pending = Callable[[], Absent | Measured]


def prompt_group(prompt: bytes, features: Floats) -> bytes:
    """Equal for samples that count once: those of one prompt or, without one, copies of a log."""
    return hashlib.sha256(prompt or features.tobytes()).digest()


def read_preamble(reader: Reader, request: Request) -> tuple[log_pb2.Preamble, Declaration]:
    """The stream's first message and the declaration in it, both within the limits."""
    preamble = reader.message(log_pb2.Preamble)
    most = request.samples or LIMITS.samples
    if preamble.samples > most:
        raise InputError(
            f"the stream announces {preamble.samples} samples; the request allows {most}"
        )
    if len(preamble.baseline_salt) != SALT_BYTES:
        raise InputError(f"the baseline's salt must be {SALT_BYTES} bytes")
    if len(preamble.baseline_sizes) > LIMITS.targets:
        raise InputError(f"the stream has more than {LIMITS.targets} baselines")
    if any(size > LIMITS.baseline_bytes for size in preamble.baseline_sizes):
        raise InputError(f"a baseline is over the limit of {LIMITS.baseline_bytes} bytes")
    if sum(preamble.baseline_sizes) > LIMITS.baselines_bytes:
        raise InputError(f"the baselines are over the limit of {LIMITS.baselines_bytes} bytes")
    if max(preamble.earlier_size, preamble.opening_size) > LIMITS.parcel_bytes:
        raise InputError(f"the earlier report is over the limit of {LIMITS.parcel_bytes} bytes")
    try:
        return preamble, decode(preamble.declaration or b"{}", Declaration, "it")
    except InputError:
        # The parser's own message could quote a trigger word.
        raise InputError("the provider's declaration is malformed, or past a limit") from None


def read_samples(reader: Reader, block: Block) -> Iterator[Absent | Measured]:
    """Each is authentic, but only `reader.finish` shows that the stream is whole."""
    if block.trials and block.count != len(block.trials):
        raise InputError(f"the stream announces {block.count} of the {len(block.trials)} samples")
    with ThreadPoolExecutor(1) as hasher:
        intake = _Intake(reader, block, hasher)
        # Each result is completed only after the next log has been read, while its own is hashed.
        complete: _Pending | None = None
        for following in map(intake.sample, range(block.count)):
            if complete:
                yield complete()
            complete = following
        if complete:
            yield complete()


class _Intake:
    """`hasher` has one thread, so it keeps the order."""

    def __init__(self, reader: Reader, block: Block, hasher: Executor) -> None:
        self._reader, self._block, self._hasher = reader, block, hasher
        self._hashed = hasher.submit(lambda: None)
        self._last_bytes = 0

    def sample(self, index: int) -> _Pending:
        header, block = self._reader.message(log_pb2.SampleHeader), self._block
        seed = header.seed if header.HasField("seed") else None
        if len(header.salt) != SALT_BYTES:
            raise InputError(f"sample {index} has no salt, or the log before it does not fit")
        if block.trials:
            trial = block.trials[index]
            if (header.prompt, seed) != (trial.prompt_bytes(), trial.seed):
                raise InputError(f"sample {index} is not the prompt and seed that were requested")
        committed = commitment(header.salt, header.prompt, seed)
        if header.omission in _OMISSIONS:
            return partial(Absent, committed, _OMISSIONS[header.omission])
        if not header.HasField("target") or max(header.target, header.own_target) >= len(
            block.layouts
        ):
            raise InputError(f"sample {index} names no profile of this request")

        log = self._log(header.target, header.salt, header.condition)
        own_run = (
            self._run(header.own_target, header.salt) if header.HasField("own_target") else None
        )
        prompt, prescribed = header.prompt, seed if block.trials else None
        if header.rerun:
            words = block.trigger_words[header.target] if block.trigger_words else ()
            prompt = rerun_prompt(prompt, words)
            prescribed = seed if block.trials else derived_seed(block.request_digest, prompt)
        further: Sequence[Run] = ()
        if header.has_calibration_runs:
            if block.calibration_runs is None:
                raise InputError(f"sample {index} has runs that this request has no use for")
            further = block.calibration_runs(header.prompt)
        examples = [self._run(header.target, header.salt)() for _ in further]
        bound = [(r.prompt, r.seed, log.digest) for r, log in zip(further, examples, strict=True)]

        def complete() -> Measured:
            reduced = log()
            return Measured(
                commitment=committed,
                prompt=header.prompt if examples else b"",
                group=prompt_group(header.prompt, reduced.features),
                log=reduced,
                rerun=header.rerun,
                flagged_before=header.flagged_before and bool(block.trials),
                own_run=own_run() if own_run else None,
                inputs=other_inputs(header.prompt),
                calibration_runs=[each.features for each in examples],
                salt=header.salt,
                runs=[(prompt, prescribed, reduced.digest), *bound],
            )

        return complete

    def _run(self, target: int, salt: bytes) -> Callable[[], Reduced]:
        return self._log(target, salt, self._reader.message(log_pb2.RunHeader).condition)

    def _log(self, target: int, salt: bytes, raw_condition: bytes) -> Callable[[], Reduced]:
        """Reads a log now. Calling the result waits for its digest."""
        profile, detector = self._block.layouts[target]
        extent, digest = detector.extent, LogDigest(salt)
        condition = read_condition(raw_condition, extent)

        def tensor() -> Array:
            if self._last_bytes > _OVERLAP_BYTES:
                self._hashed.result()
            values = read_tensor(self._reader, profile, extent)
            self._hashed, self._last_bytes = self._hasher.submit(digest.add, values), values.nbytes
            return values

        features = measure(detector, (tensor() for _ in range(1 + extent.sample)), condition)
        hashed = self._hashed

        def reduced() -> Reduced:
            hashed.result()
            return Reduced(target, features, digest.finish(condition))

        return reduced


def measure(detector: Detector, tensors: Iterator[Array], condition: Array | None) -> Floats:
    """A log's features, which callers must check for values that are not finite."""
    # A warning would tell the host of them.
    with np.errstate(all="ignore"):
        return detector.reduce(tensors, condition)
