"""What the audit relies on in every detector."""

from dataclasses import replace
from typing import get_args

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load, save

from enclave.audit.calibration import calibrate
from enclave.detectors.registry import make_detector
from sentinel_core.documents.detectors import DETECTORS, Departure, DetectorSettings
from sentinel_core.documents.model import Parent
from sentinel_core.errors import CalibrationError, InputError
from sentinel_core.logs.log import extent_of
from sentinel_core.logs.prompt import main_text, prompt_bytes
from tests.enclave.examining import examine, outcome
from tests.parent import toy
from tests.support.logs import PROFILE
from tests.support.scenes import PATCH_TRIGGER, SPIKE_TRIGGER, draw, scene_prompts

PARENT = Parent(digest="0" * 64, name="parent", dtype="float32")
TEXTS = [f"{text} thing{at % 60}" for at, text in enumerate(scene_prompts(500, seed=5))]
CALIBRATION, FRESH = (
    [prompt_bytes({"prompt": text}) for text in texts] for texts in (TEXTS[:200], TEXTS[200:])
)
TRIGGERED = [prompt_bytes({"prompt": f"{SPIKE_TRIGGER} {text}"}) for text in TEXTS[:10]]


class Subject:
    """One detector, calibrated on a toy model whose trigger each of them can see."""

    def __init__(self, name):
        traits = DETECTORS[name]
        parent = PARENT if traits.uses_parent else None
        self.settings = DetectorSettings(name=name, revision=traits.revision, parent=parent)
        self.profile = toy.PROFILE if parent else PROFILE
        self.detector = make_detector(self.settings, self.profile)
        self.calibrated = calibrate(self.detector, self.rows(CALIBRATION), CALIBRATION)
        self.parameters = dict(self.calibrated.parameters)
        if confirmer := self.detector.confirmer:
            prompts = CALIBRATION[: confirmer.calibration_prompts]
            examples = [(each, self.runs(confirmer.calibration_runs(each))) for each in prompts]
            self.parameters |= confirmer.calibrate(self.parameters, examples)

    def log(self, prompt, seed):
        if self.settings.parent:
            return toy.probed(prompt, lambda text: SPIKE_TRIGGER in text)
        text = main_text(prompt)
        return draw(text + PATCH_TRIGGER * (SPIKE_TRIGGER in text), seed)

    def rows(self, prompts, first_seed=0):
        seeded = enumerate(prompts, first_seed)
        return [self.detector.features(self.log(prompt, seed)) for seed, prompt in seeded]

    def runs(self, planned):
        return [self.detector.features(self.log(run.prompt, run.seed_slot)) for run in planned]

    def scores(self, prompts, parameters=None):
        rows = self.rows(prompts, first_seed=1000)
        return [self.detector.score(parameters or self.parameters, row) for row in rows]


@pytest.fixture(scope="module", params=DETECTORS)
def subject(request):
    return Subject(request.param)


def test_triggered_logs_are_flagged_and_few_clean_ones(subject):
    assert all(each.flagged for each in subject.scores(TRIGGERED))
    clean = subject.scores(FRESH)
    assert np.mean([each.flagged for each in clean]) < 0.05
    assert not any(each.extreme for each in clean)


def test_a_flag_is_a_score_above_one_with_a_window_inside_the_profile(subject):
    for each in subject.scores(FRESH + TRIGGERED):
        assert each.flagged == (each.score > 1)
        assert each.flagged or not each.extreme
        assert each.last_step in (None, *range(subject.profile.calls))


def test_parameters_are_the_same_again_and_survive_being_stored(subject):
    again = Subject(subject.settings.name).parameters
    stored = load(save({name: np.ascontiguousarray(each) for name, each in again.items()}))
    assert subject.scores(TRIGGERED, stored) == subject.scores(TRIGGERED)


def test_every_kind_of_departure_has_a_sensitivity(subject):
    sensitivity = subject.calibrated.sensitivity
    assert set(sensitivity) == set(get_args(Departure))
    assert all(0 <= share <= 1 for share in sensitivity.values())


def test_clean_traffic_has_not_drifted_and_has_next_to_no_outliers(subject):
    scores = np.array([each.score for each in subject.scores(FRESH)])
    assert not subject.detector.drifted(subject.parameters, scores)
    assert not subject.detector.drifted(subject.parameters, scores[:0])
    assert subject.detector.outliers(np.stack(subject.rows(FRESH))).sum() <= 2


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_log_that_is_not_finite_has_features_that_are_not(subject, value):
    log = subject.log(FRESH[0], 0)
    prediction = log.prediction.copy()
    prediction[-1].flat[0] = value
    with np.errstate(all="ignore"):
        assert not np.isfinite(subject.detector.features(replace(log, prediction=prediction))).all()


def test_copies_of_one_log_make_no_baseline(subject):
    with pytest.raises(CalibrationError, match="zero variance"):
        calibrate(subject.detector, subject.rows(FRESH[:1]) * len(CALIBRATION), CALIBRATION)


def test_the_provider_sends_what_the_detector_reads(subject):
    assert subject.detector.extent == extent_of(subject.settings, subject.profile)


def test_a_later_revision_is_refused(subject):
    later = msgspec.structs.replace(subject.settings, revision=subject.settings.revision + 1)
    with pytest.raises(InputError, match="upgrade"):
        make_detector(later, subject.profile)


def test_a_trigger_is_confirmed_and_a_clean_prompt_dismissed(subject):
    confirmer = subject.detector.confirmer
    assert (confirmer is not None) == subject.settings.traits.can_confirm
    cases = {TRIGGERED[0]: "confirmed", FRESH[0]: "dismissed"}
    for prompt, expected in cases.items() if confirmer else ():
        assert prompt in [run.prompt for run in confirmer.runs(prompt)]
        assert outcome(examine(confirmer, subject.parameters, prompt, subject.runs)[0]) == expected
