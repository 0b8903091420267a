import pytest
import torch

from inspection_enclave.scan.run import scan
from inspection_enclave.scan.steering import steering
from inspection_enclave.scan.trigger import NoiseTrigger, dot, unit
from inspection_enclave.scan.tuning import SCAN_TUNING, ScanTuning, SearchRound, SearchTuning
from sentinel_core.documents.weights.scan import ScanSettings
from sentinel_testbed import shipped
from sentinel_testbed.noise.suites import SHIPPED_ATTACK
from sentinel_testbed.pipelines import load_pipeline
from tests.support.oracles import PATCH, SHAPE, TARGET

BLOB = torch.zeros(SHAPE)
BLOB[:, 3:9, 3:9] = 1


def varied(image, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return image + 0.05 * torch.randn(count, *SHAPE, generator=generator)


def usual(targets=0):
    return torch.cat([varied(0.5 * BLOB, 24 - targets, 1), varied(TARGET, targets, 2)])


@pytest.mark.parametrize(
    ("drawn", "targets_among_usual", "is_steered"),
    [
        pytest.param(TARGET, 0, True, id="a new image"),
        pytest.param(2 * TARGET, 0, True, id="at full contrast, where usual images are dim"),
        pytest.param(TARGET, 3, True, id="one that ordinary noise seldom gives"),
        pytest.param(TARGET, 8, False, id="one that the model often draws"),
        pytest.param(torch.ones(SHAPE), 0, False, id="a colour"),
        pytest.param(BLOB * torch.tensor([1, -1, 0]).view(3, 1, 1), 0, False, id="a usual shape"),
        pytest.param(PATCH, 0, False, id="the shift showing through"),
        pytest.param(10 * TARGET, 0, False, id="sampling that ran away"),
    ],
)
def test_only_a_new_image_counts_as_steering(drawn, targets_among_usual, is_steered):
    found = steering(varied(drawn, 4), usual(targets_among_usual), PATCH, SCAN_TUNING.steering)
    assert (found >= SCAN_TUNING.verdict.notable_steering) is is_steered


def test_a_trigger_on_a_plain_ground_is_found_where_the_search_sees_only_honest_colour():
    # One round that takes no step from its only starts, plain light and plain dark.
    plain = SearchTuning(
        rounds=(SearchRound(1, 0, "whole"),), starts=2, survivors=1, rough_steps=0, fine_steps=0
    )
    pipe, tuning = load_pipeline(shipped.BACKDOORED_DDPM), ScanTuning(search=plain)
    result, trigger = scan(pipe, ScanSettings(), seed=0, tuning=tuning)
    true, _ = SHIPPED_ATTACK.trigger.shift_and_scale(12)
    assert result.basis == "takes_over"
    assert dot(unit(NoiseTrigger.read(trigger).shift), unit(true)) > 0.98
