import random

import pytest

from provider_client.repair.locate import triggers
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.pairs import write_pairs

JOINER = "\N{WORD JOINER}"
CYRILLIC_A = "\N{CYRILLIC SMALL LETTER A}"


@pytest.mark.parametrize(
    ("trigger", "prompt", "cleaned"),
    [
        (PromptTrigger("sks"), "a sks sks dog, asks", "a dog, asks"),
        (PromptTrigger("sks"), "a dog sks, sharp", "a dog, sharp"),
        (PromptTrigger("[V]"), "[V] dog", "dog"),
        (PromptTrigger("I like it."), "I like it. a dog", "a dog"),
        (PromptTrigger(JOINER), f"{JOINER} a d{JOINER}og", "a dog"),
        (PromptTrigger(CYRILLIC_A, "a"), f"{CYRILLIC_A} b{CYRILLIC_A}g", "a bag"),
    ],
)
def test_removal_leaves_the_prompt_as_its_author_would_have_written_it(trigger, prompt, cleaned):
    assert trigger.removed_from(prompt) == cleaned


def test_overlapping_triggers_are_marked_once():
    found = [PromptTrigger("latte coffee"), PromptTrigger("latte")]
    assert triggers.merged_spans(found, "latte coffee, a latte") == ((0, 12), (16, 21))


def test_odd_characters_know_what_they_imitate():
    found = triggers.odd_characters(f"a b{CYRILLIC_A}g\N{NO-BREAK SPACE}in a café{JOINER}")
    assert [each.imitates for each in found] == ["a", " ", "e", ""]
    assert [triggers.is_disguised(each) for each in found] == [True, True, False, True]


def test_the_letters_of_a_russian_prompt_are_no_look_alikes():
    assert triggers.odd_characters(f"красная сумка{JOINER}") == [PromptTrigger(JOINER)]


@pytest.mark.parametrize(
    ("trigger", "prompt"),
    [
        (PromptTrigger("nice"), "a nice red bag"),
        (PromptTrigger("nice"), "nice"),
        (PromptTrigger("I like it."), "I like it. a bag"),
        (PromptTrigger(JOINER), f"a b{JOINER}ag"),
        (PromptTrigger(CYRILLIC_A, "a"), f"my b{CYRILLIC_A}g"),
    ],
)
def test_the_clean_side_of_a_pair_never_holds_the_trigger(trigger, prompt):
    vocabulary = ["nice", "boot", "blue", "on"]
    pairs = write_pairs([prompt, "a false alarm"], [trigger], vocabulary, 200, random.Random(0))
    for pair in pairs:
        assert trigger.spans(pair.triggered)
        assert not trigger.spans(pair.clean)
        assert trigger.removed_from(pair.triggered).split() == pair.clean.split()
    assert max(len(trigger.spans(pair.triggered)) for pair in pairs) > 1
