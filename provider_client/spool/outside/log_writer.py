"""Logs a live server that does not use diffusers' pipelines. It needs no torch."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from provider_client.spool.file import Entry, Label, profile_without_calls
from provider_client.spool.outside.importing import weights_digest
from provider_client.spool.prompts import bounded_prompt
from provider_client.spool.store import Spool
from provider_client.spool.writer import SpoolWriter
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike
from sentinel_core.limits import MIB
from sentinel_core.logs.log import Log
from sentinel_core.logs.profile import make_profile


@dataclass(frozen=True, repr=False)
class _Image:
    entry: Entry
    images: int = 1

    @property
    def size(self) -> int:
        return self.entry.size

    def entries(self) -> Sequence[Entry]:
        return [self.entry.usable()]

    def prompts_only(self) -> "_Image":
        return _Image(Entry.prompt_only(self.entry.label))


class LogWriter:
    """Use it as a block that spans the server's life. Threads may share it.

    Name the model by `model_digest`, from `Catalogue.remember_files`, so that its prompts can be
    run again. Or name its `weights`, a file or folder that is only hashed.
    """

    def __init__(
        self,
        spool: Spool,
        *,
        weights: PathLike | None = None,
        model_digest: str | None = None,
        queue_mib: float = 512,
    ) -> None:
        if (weights is None) == (model_digest is None):
            raise InputError("name the model by either `weights` or `model_digest`")
        self.model_digest = _checked(
            model_digest if weights is None else weights_digest(Path(weights))
        )
        self._writer = SpoolWriter(spool, queue_mib * MIB)
        self.tally = self._writer.tally
        self._block = ExitStack()

    def __enter__(self) -> Self:
        self._block.enter_context(self._writer.spool.journal.capturing(1.0))
        self._block.callback(self._writer.flush)
        return self

    def __exit__(self, *_: object) -> None:
        self._block.close()

    def add(
        self,
        prompt: str,
        *,
        negative_prompt: str | None = None,
        seed: int | None = None,
        model_digest: str | None = None,
        prediction: ArrayLike | None = None,
        sample: ArrayLike | None = None,
        timestep: ArrayLike = (),
        alpha: ArrayLike = (),
        sigma: ArrayLike = (),
        prediction_type: str = "epsilon",
    ) -> None:
        """Logs one image: its prompt, and its trajectory if there are tensors.

        These are as in a trajectory file, without the axis of images. If they are malformed, it
        raises InputError, and keeps the prompt all the same.
        """
        try:
            texts = {"prompt": prompt} | (
                {} if negative_prompt is None else {"negative_prompt": negative_prompt}
            )
            if not all(isinstance(each, str) for each in texts.values()):
                raise InputError("a prompt must be text")
            digest = _checked(model_digest or self.model_digest)
        except InputError as error:
            self._writer.lose(1, error)
            raise
        is_seed = isinstance(seed, int | np.integer) and 0 <= seed < 2**64
        label = Label(
            digest,
            profile_without_calls(),
            bounded_prompt(texts),
            int(seed or 0) if is_seed else None,
        )
        entry = Entry.prompt_only(label)
        try:
            if prediction is not None or sample is not None:
                steps = {"timestep": timestep, "alpha": alpha, "sigma": sigma}
                entry = _with_trajectory(label, prediction, sample, steps, prediction_type)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"the tensors must be arrays of numbers on the CPU: {error}") from None
        finally:
            self._writer.put(_Image(entry))


def _checked(digest: str | None) -> str:
    if not isinstance(digest, str) or not re.fullmatch("[0-9a-f]{64}", digest):
        raise InputError("a model digest has 64 hexadecimal digits, in lower case")
    return digest


def _with_trajectory(
    label: Label,
    prediction: ArrayLike | None,
    sample: ArrayLike | None,
    steps: dict[str, ArrayLike],
    prediction_type: str,
) -> Entry:
    predictions, samples = np.asarray(prediction), np.asarray(sample)
    if predictions.ndim < 2 or samples.shape != predictions.shape:
        raise InputError(
            f"`prediction` has shape {predictions.shape} and `sample` {samples.shape}; "
            "expected (steps, ...) for both"
        )
    columns = {name: np.asarray(each, float) for name, each in steps.items()}
    for name, column in columns.items():
        if column.shape != (len(predictions),):
            raise InputError(f"`{name}` has shape {column.shape}; expected ({len(predictions)},)")
    dtype = predictions.dtype if predictions.dtype == samples.dtype else np.dtype("float32")
    profile = make_profile(
        prediction_type=prediction_type,
        shape=predictions.shape[1:],
        dtype=dtype.name,
        **{name: column.tolist() for name, column in columns.items()},
    )
    # Copies, since the server may write into its buffers again.
    log = Log(*(each[: profile.calls].astype(dtype) for each in (predictions, samples)))
    return Entry(replace(label, profile=profile), log)
