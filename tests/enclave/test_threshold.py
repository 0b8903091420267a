"""Whether the bar of a fitted tail keeps its chance, over many simulated calibrations."""

import numpy as np
import pytest

from enclave.detectors.threshold import Tail


def chance_of_passing(quantile, samples, fresh, chance):
    """Simulates calibrations, each followed by an audit. `quantile` defines the distribution."""
    rng = np.random.default_rng(0)
    bars = [Tail.fit(each).bar(fresh, chance) for each in quantile(rng.random((10_000, samples)))]
    largest = quantile(rng.random((200, len(bars))) ** (1 / fresh))
    return np.mean(largest > bars)


def exponential(share):
    return 3 - 7 * np.log1p(-share)


def rayleigh(share):
    return np.sqrt(-np.log1p(-share))


def gumbel(share):
    return -np.log(-np.log(share))


@pytest.mark.parametrize(
    ("samples", "fresh", "chance"),
    [(10, 100, 0.05), (60, 1, 0.01), (60, 1000, 0.02), (500, 1000, 0.002), (500, 100_000, 0.01)],
)
def test_the_chance_is_met_and_not_wasted_on_an_exponential_tail(samples, fresh, chance):
    measured = chance_of_passing(exponential, samples, fresh, chance)
    assert 0.8 * chance < measured < 1.15 * chance


@pytest.mark.parametrize("quantile", [rayleigh, gumbel])
def test_a_lighter_tail_is_passed_less_often(quantile):
    assert chance_of_passing(quantile, 100, 10_000, 0.002) < 0.002


def test_a_tail_survives_being_stored():
    tail = Tail.fit(np.random.default_rng(0).normal(size=77))
    assert Tail.from_array(tail.to_array()) == tail
