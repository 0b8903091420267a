"""From a prompt list to the prompts and seeds of a request."""

import os
import random
from collections.abc import Collection, Sequence
from itertools import cycle, islice

from sentinel_core.client.inputs.prompt_list import ListedPrompt, read_prompts
from sentinel_core.documents.request import Trial
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Profile

Prompts = PathLike | Sequence[str | ListedPrompt]
DEFAULT_SAMPLES = 500
# Every framework takes a seed of this size.
_SEED_RANGE = 2**31


def challenge_trials(
    profile: Profile, prompts: Prompts | None, samples: int | None, seed: int | None
) -> tuple[Trial, ...]:
    """The prompts and seeds of a challenge: by default, each prompt once."""
    listed = _listed(profile, prompts, seed, whole=samples is None)
    default = DEFAULT_SAMPLES if prompts is None else len(listed)
    return _draw(listed, default if samples is None else samples, seed)


def calibration_trials(
    profile: Profile,
    prompts: Prompts | None,
    samples: int,
    seed: int | None,
    *,
    without: Collection[bytes],
) -> tuple[Trial, ...]:
    """The prompts and seeds of a calibration, `without` prompts that are under suspicion."""
    distinct = {each.prompt_bytes(): each for each in _listed(profile, prompts, seed, whole=False)}
    listed = [each for prompt, each in distinct.items() if prompt not in without]
    if prompts is not None and len(listed) < LIMITS.min_calibration_prompts:
        raise InputError(
            f"a calibration needs {LIMITS.min_calibration_prompts} distinct prompts; this list "
            f"has {len(listed)}, not counting any that an audit found suspect"
        )
    return _draw(listed, samples, seed)


def _listed(
    profile: Profile, prompts: Prompts | None, seed: int | None, *, whole: bool
) -> list[ListedPrompt]:
    """Unless it is wanted `whole`, a list past the limit is cut down to a random part."""
    if profile.sampler and not profile.sampler.takes_prompt:
        if prompts is not None:
            raise InputError("this model takes no prompt; leave the prompts out")
        return [ListedPrompt("")]
    if prompts is None:
        raise InputError("this model needs prompts; give a list with --prompts")
    if isinstance(prompts, str | os.PathLike):
        return read_prompts(prompts, sample=None if whole else LIMITS.samples, rng=_rng(seed))
    return [ListedPrompt(each) if isinstance(each, str) else each for each in prompts]


def _draw(prompts: Sequence[ListedPrompt], count: int, seed: int | None) -> tuple[Trial, ...]:
    """A random part of a longer list, in its order. A shorter one repeats, on fresh seeds."""
    if not 1 <= count <= LIMITS.samples:
        raise InputError(f"a request takes from 1 to {LIMITS.samples} samples, not {count}")
    if not prompts:
        raise InputError("there are no prompts")
    rng = _rng(seed)
    if count < len(prompts):
        prompts = [prompts[index] for index in sorted(rng.sample(range(len(prompts)), count))]
    return tuple(
        Trial(
            listed.prompt,
            rng.randrange(_SEED_RANGE) if listed.seed is None or i >= len(prompts) else listed.seed,
            listed.negative_prompt,
            listed.prompt_2,
        )
        for i, listed in enumerate(islice(cycle(prompts), count))
    )


def _rng(seed: int | None) -> random.Random:
    return random.SystemRandom() if seed is None else random.Random(seed)
