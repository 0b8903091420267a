"""Sends the logs that a replay has drawn, from wherever the spool keeps them."""

import logging
from collections.abc import Iterator
from functools import cached_property

from provider_client.requests.kept import (
    KeptExamination,
    KeptSample,
    kept_blocks,
    kept_examinations,
)
from provider_client.requests.selection import LogSelection
from provider_client.spool.store import Spool
from sentinel_core.crypto import cipher
from sentinel_core.documents.weights.replay import Draw, Part, Replayable
from sentinel_core.errors import DamagedFileError
from sentinel_core.logs.log import Log
from sentinel_core.progress import Progress
from sentinel_core.v1.inspection_pb2 import Resent

logger = logging.getLogger("provider_client")
# A log, after the prompt and the seed that it is from.
_Found = tuple[bytes, int | None, Log]


class Resender:
    """Finds the logs behind one report. `selection` is that of its request."""

    def __init__(self, selection: LogSelection, spool: Spool) -> None:
        self._selection, self._spool = selection, spool

    def plaintext(self, drawn: Draw, progress: Progress) -> Iterator[cipher.Bytes]:
        """Each part of each drawn sample: its logs, or else an empty header."""
        for done, sample in enumerate(drawn.samples.values(), start=1):
            for part in sample.parts:
                try:
                    salt, logs = self._find(sample, part)
                except (DamagedFileError, LookupError):
                    logger.warning(
                        "a log of sample %d is gone, and goes unchecked", sample.position
                    )
                    yield cipher.framed(Resent())
                    continue
                for index, (prompt, seed, log) in enumerate(logs):
                    header = Resent(prompt=prompt, seed=seed, condition=log.condition_bytes())
                    if index == 0:
                        header.salt, header.following = salt, len(logs) - 1
                    yield cipher.framed(header)
                    yield from log.tensors()
            progress("Sending logs to replay", done, len(drawn.samples))

    def _find(self, sample: Replayable, part: Part) -> tuple[bytes, list[_Found]]:
        def read(path: str) -> Log:
            return self._selection.log_at(self._spool.folder / path, part.target)

        salt = self._selection.sample_salt(sample.position)
        if part.kind == "examination":
            examined = self._examinations[str(sample.commitment)]
            salt, runs = examined.salt, examined.runs
        elif part.kind == "runs":
            runs = self._blocks[sample.block][sample.position].runs
        elif part.kind == "log":
            label, log = self._selection.resend(sample.position)
            return salt, [(label.prompt, label.seed, log)]
        else:
            path = self._blocks[sample.block][sample.position].own_run
            own = self._selection.label(sample.position)
            if not (path and own):
                raise LookupError
            return salt, [(own.prompt, own.seed, read(path))]
        if not runs:
            raise LookupError
        return salt, [(each.prompt, each.seed, read(each.path)) for each in runs]

    @cached_property
    def _blocks(self) -> list[list[KeptSample]]:
        return kept_blocks(self._spool, self._selection.digest)

    @cached_property
    def _examinations(self) -> dict[str, KeptExamination]:
        return kept_examinations(self._spool, self._selection.digest)
