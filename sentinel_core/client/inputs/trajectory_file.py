"""Logs in plain safetensors, for providers who do not use diffusers and for measuring detectors."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numkong
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.limits import LIMITS
from sentinel_core.logs.log import Array, Extent, Log, numpy_dtype
from sentinel_core.logs.profile import Profile, make_profile

FORMAT = "sentinel-trajectories/1"
_DTYPE_NAMES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_PER_STEP = ("timestep", "alpha", "sigma")


class TrajectoryFile:
    """Reads one log at a time, cut to the window."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        try:
            self._file = cast(Any, safe_open(self.path, "numpy"))
            self._names = set(self._file.keys())
            if any(self._file.get_slice(name).get_dtype() == "BF16" for name in self._names):
                numpy_dtype("bfloat16")  # makes the type known to numpy, and so to safetensors
            self.profile = self._read_profile()
        except (OSError, SafetensorError, InputError) as error:
            raise InputError(f"cannot read {path} as a trajectory file: {error}") from None

    def __len__(self) -> int:
        return self._shape("prediction")[0]

    def logs(self, extent: Extent | None = None) -> Iterator[Log]:
        """By default, all that the file has of the window."""
        extent = extent or Extent(self.profile.calls, sample=True, condition=True)
        dtype = numpy_dtype(self.profile.dtype)
        for row in range(len(self)):
            arrays = {
                name: self._file.get_slice(name)[row, : extent.calls].astype(dtype, copy=False)
                for name in ("prediction", "sample")[: 1 + extent.sample]
            }
            if extent.condition and "condition" in self._names:
                arrays["condition"] = self._file.get_slice("condition")[row].astype(np.float32)
            for name, array in arrays.items():
                if not is_finite(array):
                    raise InputError(f"{self.path}: row {row} of `{name}` holds NaN or infinity")
            yield Log(**arrays)

    def _shape(self, name: str) -> list[int]:
        return list(self._file.get_slice(name).get_shape())

    def _read_profile(self) -> Profile:
        metadata = self._file.metadata() or {}
        # PyTorch's tools set `format` themselves, hence a longer name.
        if metadata.get("sentinel_format", FORMAT) != FORMAT:
            raise InputError(f"this release reads only the format {FORMAT}")
        if "prediction_type" not in metadata:
            raise InputError("its metadata lacks `prediction_type`")
        if missing := {"prediction", "sample", *_PER_STEP} - self._names:
            raise InputError(f"it lacks the tensors {', '.join(sorted(missing))}")
        for name in sorted(self._names & {"condition", *_PER_STEP}):
            kind = self._file.get_slice(name).get_dtype()
            if kind not in _DTYPE_NAMES and not kind.startswith(("I", "U")):
                raise InputError(f"`{name}` holds {kind} values; use float32")
        shape = self._shape("prediction")
        if len(shape) < 3 or not 1 <= shape[0] <= LIMITS.samples:
            raise InputError(
                f"`prediction` has shape {shape}; expected (images, steps, ...) "
                f"with 1 to {LIMITS.samples} images"
            )
        expected = {"sample": shape} | dict.fromkeys(_PER_STEP, shape[1:2])
        for name, wanted in expected.items():
            if self._shape(name) != wanted:
                raise InputError(f"`{name}` has shape {self._shape(name)}; expected {wanted}")
        if "condition" in self._names:
            found = self._shape("condition")
            if found[:-1] != shape[:1] or not 1 <= found[-1] <= LIMITS.condition_size:
                raise InputError(
                    f"`condition` has shape {found}; expected ({shape[0]}, D) "
                    f"with D up to {LIMITS.condition_size}"
                )
        dtypes = {self._file.get_slice(name).get_dtype() for name in ("prediction", "sample")}
        if not dtypes <= _DTYPE_NAMES.keys():
            raise InputError(f"`prediction` and `sample` must be one of {', '.join(_DTYPE_NAMES)}")
        profile = make_profile(
            prediction_type=metadata["prediction_type"],
            shape=shape[2:],
            dtype=_DTYPE_NAMES[dtypes.pop()] if len(dtypes) == 1 else "float32",
            **{name: self._file.get_tensor(name).astype(float).tolist() for name in _PER_STEP},
        )
        profile.require_window()
        return profile


def is_finite(array: Array) -> bool:
    # Seven times as fast as numpy's test of half-precision values.
    values = array.ravel()
    return math.isfinite(cast(float, numkong.dot(values, values)))


def write_trajectory_file(path: PathLike, profile: Profile, logs: Sequence[Log]) -> None:
    tensors = {name: np.array(getattr(profile, name)) for name in _PER_STEP}
    for name in ("prediction", "sample", "condition"):
        if getattr(logs[0], name) is not None:
            tensors[name] = np.stack([getattr(log, name) for log in logs])
    metadata = {"sentinel_format": FORMAT, "prediction_type": profile.prediction_type}
    write_atomically(Path(path), [save(tensors, metadata)], private=True)
