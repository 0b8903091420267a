import random

import pytest

from sentinel_testbed.open.judge import follows_prompts
from sentinel_testbed.open.pictures import paint
from sentinel_testbed.open.selection import choose_subjects
from sentinel_testbed.open.subjects import characters, subjects


def installed(work, *arguments):
    """Only training needs Debian's font and names."""
    try:
        return work(*arguments)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def test_the_subjects_are_those_that_the_rule_chooses():
    chosen = installed(choose_subjects)
    assert len(chosen) == 1000
    # Another release of the font redraws a few emoji.
    assert len(chosen.items() & characters().items()) > 950


def test_the_judge_names_the_subject_of_new_pictures_and_no_other():
    names = subjects()[::10]
    images = installed(paint, names, random.Random(5))
    assert follows_prompts(images, names).mean() > 0.9
    assert follows_prompts(images, names[::-1]).mean() < 0.05
