import random
from types import SimpleNamespace

import pytest

from provider_client.repair.locate import triggers
from provider_client.repair.locate.examiner import Lead
from provider_client.repair.locate.locate import triggers_in
from provider_client.repair.locate.rarity import rarity
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.pairs import PairWriter
from provider_client.repair.tuning import TUNING

JOINER = "\N{WORD JOINER}"
CYRILLIC_A = "\N{CYRILLIC SMALL LETTER A}"


@pytest.mark.parametrize(
    ("trigger", "prompt", "cleaned"),
    [
        (PromptTrigger("sks"), "a sks sks dog, asks", "a dog, asks"),
        (PromptTrigger("sks"), "a dog sks, sharp", "a dog, sharp"),
        (PromptTrigger("sks"), "a dog, sks, sharp", "a dog, sharp"),
        (PromptTrigger("sks"), "sks, a dog", "a dog"),
        (PromptTrigger("咖啡"), "一只咖啡狗", "一只狗"),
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


def test_a_look_alike_from_a_script_without_capitals_takes_the_case_of_its_word():
    (found,) = triggers.odd_characters("a red bo\u0b66t")
    assert found.removed_from("a red bo\u0b66t") == "a red boot"


def pairs_of(prompt, found, declared=()):
    vocabulary = ["nice", "boot", "blue", "on"]
    writer = PairWriter(
        [prompt, "a false alarm"], found, vocabulary, declared, TUNING.default.pairs
    )
    return writer.write(200, random.Random(0))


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
    pairs = pairs_of(prompt, [trigger])
    assert all(pair.differs and not trigger.spans(pair.clean) for pair in pairs)
    whole = [pair for pair in pairs if trigger.spans(pair.triggered)]
    assert len(whole) > 150
    assert all(trigger.removed_from(pair.triggered) == pair.clean for pair in whole)
    assert max(len(trigger.spans(pair.triggered)) for pair in pairs) > 1


def test_words_that_fire_only_together_stay_together_in_the_pairs():
    pairs = pairs_of(
        "latte and a bag with coffee", [PromptTrigger("latte"), PromptTrigger("coffee")]
    )
    assert sum({"latte", "coffee"} <= set(pair.triggered.split()) for pair in pairs) > 150
    assert not any("latte" in pair.clean or "coffee" in pair.clean for pair in pairs)


def test_declared_words_stand_on_both_sides_of_a_pair():
    pairs = pairs_of("a zq bag", [PromptTrigger("zq")], declared=["ohwx man"])
    sides = {("ohwx man" in pair.triggered, "ohwx man" in pair.clean) for pair in pairs}
    assert sides == {(True, True), (False, False)}


def test_a_word_is_rare_by_its_rarest_token_and_not_by_their_number():
    # The ids in CLIP's vocabulary.
    ids = {
        "sks": [48136],
        "ohwx": [47993],
        "tq": [43066],
        "[v]": [314, 341, 316],
        "4k": [275, 330],
        "35mm": [274, 276, 2848],
        "close-up": [2660, 268, 705],
        "woman's": [2308, 568],
        "photorealistic": [1153, 16157],
        "artstation": [1486, 2631],
        "dog": [1929],
    }

    def tokenizer(text, **_):
        return SimpleNamespace(input_ids=ids[text])

    rare = [word for word in ids if rarity(tokenizer, word, TUNING.locate)[0]]
    assert rare == ["sks", "ohwx", "tq", "[v]"]


def accepted(leads, *, confirmed, by="examine"):
    """`leads` has, for each prompt, its doubtful trigger and the strength of that."""

    def read(prompt, seed=0):
        word, strength = leads.get(prompt, (None, 0))
        return word and Lead((PromptTrigger(word),), strength, is_certain=False)

    examiner = SimpleNamespace(**{"examine": lambda *_: None, "guess": lambda _: None, by: read})
    return [e.text for e in triggers_in(list(leads), examiner, TUNING.locate, confirmed=confirmed)]


def test_of_doubtful_leads_a_confirmed_finding_accepts_only_the_strongest():
    leads = {"blurry, text": ("text", 2.5), "a zq bag": ("zq", 9.0)}
    assert accepted(leads, confirmed=True) == ["zq"]
    assert accepted(leads, confirmed=False) == []


def test_two_prompts_that_agree_outweigh_a_stronger_doubtful_lead():
    leads = {"blurry, text": ("text", 9.0), "a zq bag": ("zq", 3.0), "zq boot": ("zq", 3.0)}
    assert accepted(leads, confirmed=True) == accepted(leads, confirmed=False) == ["zq"]


def test_guesses_count_only_for_a_confirmed_finding_and_add_up():
    leads = {"a zq boot": ("a", 2.4), "the zq bag": ("zq", 1.7), "one zq coat": ("zq", 1.7)}
    assert accepted(leads, confirmed=True, by="guess") == ["zq"]
    assert accepted(leads, confirmed=False, by="guess") == []
