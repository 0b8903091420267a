"""A report's profiles as one table: what they share is said once, and a row has what differs."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Audit, CountOutcome, CountTest
from sentinel_core.logs.profile import Profile
from sentinel_core.verify.report import VerifiedReport

PROBE = "A probe of the model and its parent"
# The provider wrote the settings, and could make them of any length.
_CHARACTERS = 300


@dataclass(frozen=True, kw_only=True)
class ProfileRow:
    """One of a report's targets, numbered from 1. `sampling` is how it differs from the others.

    Only an audit has a `test`, and counts the samples that were `checked` under each.
    """

    number: int
    model: ModelParts
    detector: DetectorSettings
    sampling: str
    baseline: str | None
    test: CountTest | None
    checked: int
    findings: int


@dataclass(frozen=True, kw_only=True)
class Profiles:
    """The `rows` that scored a sample, and the number of `unused` ones.

    `shared` has the sampling settings that they have in common, and `base` the base model, if
    they have one in common. `outcomes` has, for each outcome of a count test, its rows' numbers.
    """

    rows: list[ProfileRow]
    unused: int
    shared: str
    base: str | None
    detectors: list[DetectorSettings]
    outcomes: dict[CountOutcome, list[int]]


def profiles_of(verified: VerifiedReport) -> Profiles:
    """An audit without any checked sample, and a calibration, keep all of their rows."""
    result, targets = verified.report.result, dict(enumerate(verified.targets))
    tests: dict[int, CountTest] = {}
    checked, findings = Counter[int](), Counter[int]()
    if isinstance(result, Audit):
        tests = dict(enumerate(result.count_tests))
        samples = [result.samples[at] for at in result.checked()]
        checked.update(each.target_index for each in samples)
        checked.update(each.own_run.target for each in samples if each.own_run)
        if result.verdict == "suspect":
            findings.update(result.samples[at].flag_target for at in result.findings())
    outcomes: dict[CountOutcome, list[int]] = {}
    for at, test in tests.items():
        if test.outcome != "within_chance":
            outcomes.setdefault(test.outcome, []).append(at + 1)
    used = {*checked, *(number - 1 for numbers in outcomes.values() for number in numbers)}
    shown = {at: each for at, each in targets.items() if at in used} or targets
    served = {at: each.profile for at, each in shown.items() if not each.detector.parent}
    shared, differences = _sampling(served)
    rows = [
        ProfileRow(
            number=at + 1,
            model=verified.request.model_of(each),
            detector=each.detector,
            sampling=differences.get(at, PROBE),
            baseline=each.baseline,
            test=tests.get(at),
            checked=checked[at],
            findings=findings[at],
        )
        for at, each in shown.items()
    ]
    bases = {each.model.base for each in rows}
    return Profiles(
        rows=rows,
        unused=len(targets) - len(rows),
        shared=shared,
        base=bases.pop() if len(bases) == 1 else None,
        detectors=list(dict.fromkeys(each.detector for each in rows)),
        outcomes=outcomes,
    )


def ranges(numbers: Iterable[int]) -> str:
    """Such as "1 to 4, 7"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(
        f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )


def _sampling(profiles: Mapping[int, Profile]) -> tuple[str, dict[int, str]]:
    """The main settings that all share, and for each profile the settings that not all share."""
    if not profiles:
        return "", {}
    main = [_main_settings(each) for each in profiles.values()]
    every = [a | _other_settings(b) for a, b in zip(main, profiles.values(), strict=True)]
    common = [pair for pair in every[0].items() if all(pair in each.items() for each in every)]
    differences = [_words([pair for pair in each.items() if pair not in common]) for each in every]
    shared = _words([pair for pair in main[0].items() if pair in common])
    return shared, dict(zip(profiles, differences, strict=True))


def _main_settings(profile: Profile) -> dict[str, object]:
    layout = {"latents": f"{'x'.join(map(str, profile.shape))} {profile.dtype}"}
    if sampler := profile.sampler:
        return {"scheduler": sampler.scheduler, **dict(sorted(sampler.arguments.items())), **layout}
    return {"imported steps": profile.calls, **layout}


def _other_settings(profile: Profile) -> dict[str, object]:
    if sampler := profile.sampler:
        inputs = {"inputs": " and ".join(sampler.opaque_inputs)} if sampler.opaque_inputs else {}
        return {"pipeline": sampler.pipeline, **inputs, **sampler.scheduler_config}
    return {"timesteps": profile.timestep}


def _words(settings: Sequence[tuple[str, object]]) -> str:
    words = ", ".join(f"{name} {value}" for name, value in settings)
    return textwrap.shorten(words, _CHARACTERS, placeholder=" ...")
