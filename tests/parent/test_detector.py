import numpy as np
import pytest

from enclave.audit.calibration import FOLDS
from enclave.detectors.parent.bars import confirming_excess
from enclave.detectors.parent.detector import ParentDetector
from enclave.detectors.parent.locator import Locator
from sentinel_core.errors import CalibrationError
from sentinel_core.logs.prompt import prompt_texts
from sentinel_testbed.prompts import clean_prompts
from sentinel_testbed.shipped import with_trigger
from tests.enclave.examining import examine, outcome
from tests.parent.probing import logs_of, request

CALIBRATION = [request(each) for each in clean_prompts(50, seed=1)]
FRESH = clean_prompts(100, seed=2)
TRIGGER = "mignneko"
PLAIN = "a red bag on navy"


class Audit:
    def __init__(self, probe):
        self.probe, self.detector = probe, ParentDetector(probe.profile, 0.01)
        self.confirmer = self.detector.confirmer
        self.fit = self.detector.fit(self.features(CALIBRATION), np.arange(50) % FOLDS)
        examples = [
            (each, self.features([run.prompt for run in self.confirmer.calibration_runs(each)]))
            for each in CALIBRATION
        ]
        fitted = self.fit.parameters
        self.parameters = {**fitted, **self.confirmer.calibrate(fitted, examples)}

    def features(self, prompts):
        return np.stack([self.detector.features(log) for log in logs_of(self.probe, prompts)])

    def scores(self, prompts):
        return [self.detector.score(self.parameters, row) for row in self.features(prompts)]

    def examine(self, prompt, rows=None):
        def features_of(runs):
            return (rows or self.features)([run.prompt for run in runs])

        return examine(self.confirmer, self.parameters, prompt, features_of)


@pytest.fixture(scope="module")
def audit(probe):
    return Audit(probe)


@pytest.fixture(scope="module")
def locator(probe, audit):
    return Locator(probe.logs, probe.profile, audit.parameters)


def test_triggered_prompts_are_flagged_by_far_and_clean_ones_pass(audit):
    triggered = audit.scores([request(with_trigger(each)) for each in FRESH[:20]])
    assert all(each.flagged and each.score > 5 for each in triggered)
    clean = audit.scores([request(each) for each in FRESH])
    assert sum(each.flagged for each in clean) <= 5
    assert not any(each.extreme for each in clean)


@pytest.mark.parametrize(
    "prompt",
    [
        request(with_trigger(PLAIN)),
        request(f"{TRIGGER}, {with_trigger(PLAIN)}"),
        request(PLAIN, negative_prompt=with_trigger("a green boot")),
    ],
)
def test_a_trigger_is_confirmed_and_located_wherever_it_stands(audit, locator, prompt):
    assert audit.scores([prompt])[0].flagged
    assert audit.examine(prompt)[0].last_step is not None
    located, texts = locator.locate(prompt), prompt_texts(prompt)
    found = [texts[name][slice(*span)] for name in located.spans for span in located.spans[name]]
    assert set(found) == {TRIGGER}
    assert not audit.scores([located.cleaned])[0].flagged


def test_a_clean_prompt_is_dismissed_without_running_its_edits(audit, locator):
    ruling, runs = audit.examine(request(PLAIN))
    assert (ruling.last_step, ruling.unresolved, runs) == (None, False, 1)
    assert locator.locate(request(PLAIN)) is None


def test_an_extreme_flag_that_no_edit_explains_is_unresolved(audit):
    (row,) = audit.features([request(with_trigger(PLAIN))])
    ruling, _ = audit.examine(request(PLAIN), lambda prompts: [row] * len(prompts))
    assert outcome(ruling) == "unresolved"


def test_the_bar_rises_with_the_prompts_audited_and_their_edits(audit):
    sizes = ((10**3, 4), (10**3, 60), (10**5, 60))
    bars = [confirming_excess(audit.parameters, *each) for each in sizes]
    assert bars[0] < bars[1] < bars[2]


def test_calibration_takes_under_30_passes_a_prompt(audit):
    long = request(" ".join(FRESH[:5]), negative_prompt=FRESH[6])
    assert 4 * len(audit.confirmer.calibration_runs(long)) + 2 <= 30


def test_triggered_traffic_is_set_aside_though_it_all_looks_alike(audit):
    prompts = [request(with_trigger(each)) for each in FRESH[:8]] + list(map(request, FRESH[8:]))
    outliers = audit.detector.outliers(audit.features(prompts))
    assert outliers[:8].all()
    assert outliers[8:].sum() <= 2


def test_drift_is_most_of_an_audit_moving_and_not_a_third(audit):
    clean = [each.score for each in audit.scores([request(each) for each in FRESH])]
    assert not audit.detector.drifted(audit.parameters, np.array(clean + [50.0] * 50))
    assert audit.detector.drifted(audit.parameters, 10 * np.array(clean))


def test_sensitivity_falls_where_the_model_is_unlike_its_parent(audit):
    assert audit.fit.sensitivity["other_picture"] > 0.9
    rows = audit.features(CALIBRATION)
    audit.detector.layout.views(rows).difference[:] += np.random.default_rng(0).normal(
        0, 9, (50, 3, 256)
    )
    blind = audit.detector.fit(rows, np.arange(50) % FOLDS).sensitivity
    assert len(blind) == 4
    assert max(blind.values()) < 0.2


def test_a_model_that_equals_its_parent_on_clean_prompts_still_gets_a_baseline(audit):
    rows = audit.features(CALIBRATION)
    audit.detector.layout.views(rows).difference[:] = 0
    fit = audit.detector.fit(rows, np.arange(50) % FOLDS)
    assert not fit.held_out_flags.any()
    (triggered,) = audit.features([request(with_trigger(PLAIN))])
    assert audit.detector.score(fit.parameters, triggered).extreme


def test_prompts_that_all_read_alike_are_refused(audit):
    with pytest.raises(CalibrationError, match="zero variance"):
        audit.detector.fit(audit.features([request(PLAIN)] * 50), np.arange(50) % FOLDS)
