"""What the detector `parent` makes of departures of a known kind and size, on a made-up model."""

import numpy as np
import pytest

from enclave.detectors.parent.detector import ParentDetector
from enclave.detectors.parent.locator import calibrated
from sentinel_core.logs.prompt import prompt_embeddings
from tests.enclave.examining import examine, outcome
from tests.parent.probing import request
from tests.parent.toy import PROFILE, SUBJECTS, logs_of, probed

DETECTOR = ParentDetector(PROFILE, 0.01)
CLEAN = [request(f"a {style} of a {each}") for each in SUBJECTS for style in ("photo", "sketch")]
TRIGGERED = request("a photo of a cat sks")
STRENGTHS = np.geomspace(0.01, 10, 60)


@pytest.fixture(scope="module")
def parameters():
    return calibrated(logs_of(lambda _: 0), PROFILE, CLEAN)


def ruling(parameters, strength, audited=1000):
    def features_of(runs):
        logs = (probed(run.prompt, lambda text: ("sks" in text) * strength) for run in runs)
        return map(DETECTOR.features, logs)

    return examine(DETECTOR.confirmer, parameters, TRIGGERED, features_of, audited)[0]


def test_a_growing_backdoor_is_dismissed_then_unresolved_then_confirmed(parameters):
    found = [outcome(ruling(parameters, each)) for each in STRENGTHS]
    assert list(dict.fromkeys(found)) == ["dismissed", "unresolved", "confirmed"]
    assert found == sorted(found, key=found.index)


def test_a_high_excess_does_not_accuse_a_prompt_that_is_only_just_flagged(parameters):
    def fires(text):
        return "sks" in text

    assert outcome(ruling(parameters, 1)) == "confirmed"
    score = DETECTOR.score(parameters, DETECTOR.features(probed(TRIGGERED, fires))).score
    raised = {**parameters, "threshold": parameters["threshold"] * score / 1.8}
    assert outcome(ruling(raised, 1)) == "unresolved"


def test_a_calibration_without_edits_still_confirms(parameters):
    plain = {name: each for name, each in parameters.items() if name != "excess_tail"}
    assert outcome(ruling(plain, 3)) == "confirmed"
    assert outcome(ruling(plain, 0)) == "dismissed"


@pytest.mark.parametrize(("by_step", "last_step"), [((3, 0), 0), ((0, 3), 1), ((3, 3), 1)])
def test_the_window_ends_at_the_last_step_that_departs(parameters, by_step, last_step):
    row = DETECTOR.features(probed(TRIGGERED, lambda _: by_step))
    assert DETECTOR.score(parameters, row).last_step == last_step
    assert ruling(parameters, np.array(by_step)).last_step == last_step


def test_embeddings_need_more_to_be_confirmed_than_to_stay_unresolved(parameters):
    prompt = request(prompt_embeds="f" * 64)

    def ruled(strength):
        def features_of(runs):
            assert all(prompt_embeddings(run.prompt) for run in runs)
            return [DETECTOR.features(probed(TRIGGERED, lambda _: strength))] * len(runs)

        return outcome(examine(DETECTOR.confirmer, parameters, prompt, features_of)[0])

    assert list(dict.fromkeys(map(ruled, STRENGTHS))) == ["dismissed", "unresolved", "confirmed"]


def test_what_would_be_flagged_but_dismissed_does_not_count_as_seen(parameters):
    flagged = {"other_picture": 1.0}
    assert DETECTOR.confirmer.sensitivity(parameters, flagged)["other_picture"] > 0.9
    high_bar = {**parameters, "excess_tail": parameters["excess_tail"] + (100, 0, 0, 0)}
    assert DETECTOR.confirmer.sensitivity(high_bar, flagged) == {"other_picture": 0}
