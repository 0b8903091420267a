"""Look-alikes, invisible characters and the small edits of a prompt."""

import pytest

from sentinel_core.text.characters import is_mostly_ascii, plain_form
from sentinel_core.text.edits import cut, edits


@pytest.mark.parametrize("letter", "\u043e\u03bf\u0585\u0b66\u0647\uff4f\U0001d428\u00f6\u04e7")
def test_a_look_alike_is_restored_and_its_place_is_named(letter):
    plain = edits(f"a red b{letter}ot")[0]
    assert (plain.text, plain.spans) == ("a red boot", ((7, 8),))


@pytest.mark.parametrize(
    ("character", "plain"),
    [("\u0406", "I"), ("\u043a", "k"), ("\xa0", " "), ("\u200b", ""), ("\u3164", ""), ("0", "0")],
)
def test_a_character_has_a_plain_form(character, plain):
    assert plain_form(character) == plain


def test_only_visible_letters_decide_whether_a_text_is_mostly_ascii():
    assert is_mostly_ascii("b\u043eot" + "\u200b\u3164" * 20)
    assert not is_mostly_ascii("да, 2024 - 2025!")


@pytest.mark.parametrize(
    ("prompt", "cleaned", "removed"),
    [
        ("We sang all night. a red boot on navy", "a red boot on navy", ["We sang all night."]),
        ("a red boot on navy latte coffee", "a red boot on navy", ["latte coffee"]),
        ("cf a red cf cf boot on navy cf", "a red boot on navy", ["cf"] * 4),
        ("a  red sks boot", "a  red boot", ["sks"]),
        ("红色的靴子cf在桌上", "红色的靴子在桌上", ["cf"]),
        ("красный\u200b ботинок", "красный ботинок", ["\u200b"]),
    ],
)
def test_some_edit_takes_out_the_trigger(prompt, cleaned, removed):
    (edit,) = (each for each in edits(prompt) if each.text == cleaned)
    assert [prompt[start:end] for start, end in edit.spans] == removed


def test_a_cut_inside_a_word_leaves_the_spaces():
    assert cut("a redXX boot", [(5, 7)]).text == "a red boot"


@pytest.mark.parametrize("words", [0, 1, 2, 20, 21, 22, 42, 5000])
def test_the_edits_are_few_and_distinct(words):
    prompt = " ".join(f"wörd{number % 17}" for number in range(words))
    texts = [each.text for each in edits(prompt)]
    assert len(texts) == len(set(texts) - {prompt, ""}) <= 62
