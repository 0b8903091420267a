"""Everything about a sampling run that moves the statistics of its log."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec

from sentinel_core.encoding import Record, encode, sha256
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS, MIB

PredictionType = Literal["epsilon", "v_prediction", "sample", "flow"]
Dtype = Literal["float16", "bfloat16", "float32", "float64"]
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

# The paper's T_check, on a scale where 1000 is pure noise.
WINDOW_FLOOR = 400.0


class Sampler(Record, frozen=True, kw_only=True):
    """How a diffusers pipeline was set up and called, in enough detail to do it again."""

    pipeline: str
    takes_prompt: bool
    scheduler: str
    scheduler_config: dict[str, Any]
    arguments: dict[str, Any]
    # Arguments that were given as images, labels or embeddings, which no log holds.
    opaque_inputs: tuple[str, ...] = ()


class Profile(Record, frozen=True, kw_only=True):
    """`timestep`, `alpha` and `sigma` have one entry per logged scheduler call.

    At each, sample = alpha * x0 + sigma * noise. `sampler` is None for imported logs.
    """

    prediction_type: PredictionType
    timestep: tuple[Annotated[float, msgspec.Meta(ge=0, le=1000)], ...]
    alpha: tuple[Annotated[float, msgspec.Meta(ge=0)], ...]
    sigma: tuple[Annotated[float, msgspec.Meta(ge=0)], ...]
    shape: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=1, le=LIMITS.axis_length)], ...],
        msgspec.Meta(min_length=1, max_length=5),
    ]
    dtype: Dtype
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        if not len(self.timestep) == len(self.alpha) == len(self.sigma):
            raise ValueError("timestep, alpha and sigma differ in length")
        if any(later > earlier for earlier, later in pairwise(self.timestep)):
            raise ValueError("timesteps must be in sampling order, from the noisiest down")
        if self.calls != calls_to_log(self.timestep):
            raise ValueError("the timesteps go on past the logged steps")
        if self.calls > LIMITS.calls:
            raise ValueError(f"{self.calls} steps would be logged; the limit is {LIMITS.calls}")
        if 2 * self.calls * self.frame_bytes > LIMITS.log_bytes:
            raise ValueError(f"one log is over the limit of {LIMITS.log_bytes // MIB} MiB")

    @property
    def calls(self) -> int:
        return len(self.timestep)

    @property
    def has_window(self) -> bool:
        """Whether there is a pair of calls to compare."""
        return self.calls >= 2

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def repeatable_sampler(self) -> Sampler | None:
        """The sampler, unless a run needs more than a prompt and a seed."""
        return None if self.sampler is None or self.sampler.opaque_inputs else self.sampler

    @property
    def follows_from_prompt(self) -> bool:
        """Whether a sample can be made again, on another seed, from its prompt alone."""
        return bool(self.repeatable_sampler and self.repeatable_sampler.takes_prompt)

    @property
    def digest(self) -> str:
        """Pins every number. By varying alpha or sigma, a request could move a threshold."""
        return sha256(encode(self))

    @property
    def id(self) -> str:
        """Equal for runs that belong to one baseline."""
        return sha256(encode(self._identity(self.calls)))

    def starts_like(self, other: "Profile", calls: int) -> bool:
        """Whether the two belong to one baseline when stopped after this many calls."""
        return self._identity(calls) == other._identity(calls)

    def _identity(self, calls: int) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        fields |= {name: fields[name][:calls] for name in ("timestep", "alpha", "sigma")}
        if self.sampler:
            # The sampler implies them, and their last bits differ between machines.
            del fields["alpha"], fields["sigma"]
        return fields

    def head(self, calls: int) -> "Profile":
        """The profile of the same run, stopped after this many calls."""
        return msgspec.structs.replace(
            self, timestep=self.timestep[:calls], alpha=self.alpha[:calls], sigma=self.sigma[:calls]
        )

    def require_window(self) -> None:
        if not self.has_window:
            raise InputError(
                f"the run has fewer than two logged steps: the audit compares adjacent steps at "
                f"timesteps of {WINDOW_FLOOR:g} and above, on a scale of 0 to 1000"
            )

    def differences(self, other: "Profile") -> str:
        """The first few ways in which `other` departs from this profile, in words."""
        ours, theirs = self._settings(), other._settings()
        names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        return "; ".join(
            f"{name} is {_brief(theirs.get(name))}, not {_brief(ours.get(name))}"
            for name in names[:3]
        )

    def _settings(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.json.decode(encode(self))
        sampler = fields.pop("sampler") or {}
        nested = sampler.pop("arguments", {}) | sampler.pop("scheduler_config", {})
        return {**sampler, **nested, "the number of logged steps": self.calls, **fields}

    def __str__(self) -> str:
        layout = f"{'x'.join(map(str, self.shape))} {self.dtype}"
        if not self.sampler:
            return f"imported, {self.calls} logged steps, {layout}"
        arguments = ", ".join(f"{k} {_brief(v)}" for k, v in sorted(self.sampler.arguments.items()))
        return f"{self.sampler.scheduler}, {arguments}, {layout}"


def calls_to_log(timesteps: Sequence[float]) -> int:
    """A pair of calls is in the window when its noisier member is, so one more call is kept."""
    inside = sum(timestep >= WINDOW_FLOOR for timestep in timesteps)
    return min(inside + 1, len(timesteps)) if inside else 0


def make_profile(
    *,
    prediction_type: str,
    timestep: Sequence[float],
    alpha: Sequence[float],
    sigma: Sequence[float],
    shape: Sequence[int],
    dtype: str,
    sampler: Sampler | None = None,
) -> Profile:
    """Checks a run's description, and cuts it to the window."""
    if not all(map(math.isfinite, [*timestep, *alpha, *sigma])):
        raise InputError("timestep, alpha or sigma holds NaN or infinity")
    if any(later > earlier for earlier, later in pairwise(timestep)):
        raise InputError("timesteps must be in sampling order, from the noisiest down")
    timestep = [round(float(value), 3) for value in timestep]
    calls = calls_to_log(timestep)
    fields = {
        "prediction_type": prediction_type,
        "timestep": timestep[:calls],
        "alpha": [float(f"{value:.6g}") for value in alpha[:calls]],
        "sigma": [float(f"{value:.6g}") for value in sigma[:calls]],
        "shape": list(shape),
        "dtype": dtype,
        "sampler": sampler,
    }
    try:
        return msgspec.json.decode(encode(fields), type=Profile)
    except msgspec.ValidationError as error:
        raise InputError(f"this run cannot be audited: {error}") from None


def _brief(value: object) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= 60 else text[:57] + "..."
