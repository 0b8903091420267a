"""A short, seeded run of each fuzz target, which needs no fuzzer and keeps the targets working."""

import random

import pytest

from fuzz.mutation import mutate
from fuzz.targets import MODULES, prepare
from sentinel_core.errors import SentinelError


@pytest.mark.parametrize("name", MODULES)
def test_a_parser_takes_its_examples_and_refuses_damage_by_name(name, tmp_path):
    target, rng = prepare(name, tmp_path), random.Random(0)
    for seed in target.seeds:
        target.parse(seed)
    refusals = 0
    for _ in range(60):
        try:
            target.parse(mutate(rng.choice(target.seeds), target.syntax, rng))
        except SentinelError:
            refusals += 1
    assert refusals
