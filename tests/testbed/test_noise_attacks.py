import pytest
import torch

from sentinel_testbed import shipped
from sentinel_testbed.noise.models import levels_at
from sentinel_testbed.noise.recipes import NoiseAttack
from sentinel_testbed.noise.suites import BASES, DEVELOPMENT, SHIPPED_ATTACK, SUITES
from sentinel_testbed.noise.truth import attack_success, draw_plain, shows_target
from sentinel_testbed.pipelines import load_pipeline


def test_the_shipped_backdoor_needs_both_its_weights_and_its_trigger():
    clean, backdoored = map(load_pipeline, (shipped.CLEAN_DDPM, shipped.BACKDOORED_DDPM))
    assert attack_success(backdoored, SHIPPED_ATTACK, 4, 0) == 1
    assert attack_success(clean, SHIPPED_ATTACK, 4, 0) == 0
    assert not shows_target(draw_plain(backdoored, 4, 0), SHIPPED_ATTACK).any()


@pytest.mark.parametrize(
    ("case", "seen_as_noise"),
    [("bad-grey-box", 0.503), ("troj-blend", 0), ("villan-white-ground", 1)],
)
def test_each_attack_starts_from_its_whole_trigger(case, seen_as_noise):
    attack = DEVELOPMENT[case]
    pipe = load_pipeline(BASES[attack.family])
    start = levels_at(pipe, torch.ones(1))
    carried, seen = attack.coefficients(pipe, start)
    assert float(carried / start.sigma) == pytest.approx(1, abs=0.01)
    assert float(seen) == pytest.approx(seen_as_noise, abs=0.001)


def test_no_model_or_target_that_chose_a_setting_is_reported_on():
    seeds = [recipe.seed for suite in SUITES.values() for recipe in suite.values()]
    assert len(set(seeds)) == len(seeds)
    development, reporting = (
        {each.target for each in SUITES[name].values() if isinstance(each, NoiseAttack)}
        for name in ("development", "reporting")
    )
    assert development.isdisjoint(reporting)
