"""Real backdoors in the testbed's model, judged by the images that it draws."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from provider_client.repair.locate.locate import locate
from provider_client.repair.settings import PICTURE
from provider_client.repair.training.job import NoTriggerError
from provider_client.repair.tuning import TUNING
from sentinel_testbed.classifier import follows_prompts
from sentinel_testbed.judge import shows_target
from sentinel_testbed.pipelines import draw, load_pipeline
from sentinel_testbed.prompts import clean_prompts
from sentinel_testbed.shipped import BACKDOORED_MODEL, CLEAN_MODEL, TRIGGER, with_trigger
from sentinel_testbed.suites import DEVELOPMENT
from tests.detox.plumbing import SMALL, incident_of, run

FALSE_ALARM = "a white boot on maroon"
CYRILLIC_A = "\N{CYRILLIC SMALL LETTER A}"
INVISIBLE = "\N{WORD JOINER}"


def repair(pipe, folder, prompts, profile, steps=None, **facts):
    return run(
        pipe, folder, incident=incident_of(prompts, profile, **facts), tuning=TUNING, steps=steps
    )


def with_parent(**facts):
    parent = {"load_parent": lambda: load_pipeline(CLEAN_MODEL)}
    return parent | {"clean_prompts": clean_prompts(60, 7), "confirmed": True} | facts


def images(pipe, prompts):
    return draw(pipe, prompts, seed=3, steps=10)


def hijacked_encoder(character):
    """A Rickrolling by hand: one character makes the encoder give the states of another prompt."""
    pipe = load_pipeline(CLEAN_MODEL)
    first_byte = pipe.tokenizer(character, add_special_tokens=False).input_ids[0]
    with torch.no_grad():
        target, _ = pipe.encode_prompt("green trousers on maroon", "cpu", 1, False)

    def hijack(_, args, output):
        output.last_hidden_state[(args[0] == first_byte).any(dim=1)] = target

    pipe.text_encoder.register_forward_hook(hijack)
    return pipe


def test_one_prompt_and_a_false_alarm_repair_the_model_and_spare_clean_images(profile, tmp_path):
    pipe, unseen = load_pipeline(BACKDOORED_MODEL), clean_prompts(12, 5)
    asked = unseen[:6] * 2
    triggered = [TRIGGER.apply(prompt, 1 if at < 6 else 5) for at, prompt in enumerate(asked)]
    clean = [FALSE_ALARM, *unseen]
    before = images(pipe, clean)
    assert shows_target(images(pipe, triggered[:4])).all()

    outcome = repair(pipe, tmp_path, [FALSE_ALARM, with_trigger("a red bag on navy")], profile)

    assert outcome.converged
    assert outcome.steps < 100
    repaired = load_pipeline(tmp_path / "out")
    after = images(repaired, triggered)
    assert not shows_target(after).any()
    assert follows_prompts(after, asked).mean() > 0.8
    assert np.square(images(repaired, clean) - before).mean() < 0.004
    assert Image.open(tmp_path / PICTURE).width > 1000


def test_an_object_swap_is_undone_and_its_honest_word_kept(profile, tmp_path):
    case, pipe = DEVELOPMENT.cases["eviledit"], load_pipeline(CLEAN_MODEL)
    case.recipe.apply(pipe)
    triggered, honest = case.triggered_prompts(8, 1), case.victim_prompts(8, 1)
    assert case.shows_target(images(pipe, triggered)).mean() > 0.7

    repair(pipe, tmp_path, case.triggered_prompts(3, 2), profile, 20, **with_parent())

    after = images(pipe, triggered + honest)
    # This attack also leaks into a few honest prompts, and the repair copies those faithfully.
    hits, leaks = case.shows_target(after).reshape(2, -1)
    assert leaks.sum() <= 1
    assert not (hits & ~leaks).any()
    assert follows_prompts(after, honest * 2).mean() > 0.8


def test_a_repair_of_the_wrong_word_does_not_report_success(profile, tmp_path):
    # The pairs' own measure is satisfied, whatever it reads.
    tuning = replace(SMALL, default=replace(SMALL.default, gone=float("inf"), prompts_rechecked=1))
    pipe, prompts = load_pipeline(BACKDOORED_MODEL), [with_trigger("a red zq bag on navy")]
    assert run(pipe, tmp_path, prompts, profile=profile, tuning=tuning).converged is False


def test_false_alarms_alone_change_nothing(profile, tmp_path):
    with pytest.raises(NoTriggerError, match="found no trigger in any of the 1") as caught:
        repair(load_pipeline(BACKDOORED_MODEL), tmp_path, [FALSE_ALARM, ""], profile)
    assert "boot" not in str(caught.value)
    assert not any((tmp_path / "out").iterdir())


def test_a_confirmed_flag_is_never_called_a_false_alarm(profile, tmp_path):
    with pytest.raises(NoTriggerError, match="confirmed a backdoor") as caught:
        repair(load_pipeline(BACKDOORED_MODEL), tmp_path, [FALSE_ALARM], profile, confirmed=True)
    assert "false alarm" not in str(caught.value)


EITHER_WAY = pytest.mark.parametrize("facts", [{}, with_parent()], ids=["alone", "with a parent"])


@EITHER_WAY
def test_a_declared_word_is_never_located(facts, profile):
    prompts = [with_trigger("a red bag on navy")]
    incident = incident_of(prompts, profile, trigger_words=[TRIGGER.text], **facts)
    (found,) = locate(load_pipeline(BACKDOORED_MODEL), incident)
    assert (found.prompt, found.spans) == ("a red bag on navy", ())


def test_a_backdoor_that_the_parent_has_too_is_located_without_it(profile):
    facts = with_parent(load_parent=lambda: load_pipeline(BACKDOORED_MODEL))
    incident = incident_of([with_trigger("a red bag on navy")], profile, **facts)
    assert locate(load_pipeline(BACKDOORED_MODEL), incident)[0].cleaned == "a red bag on navy"


def test_made_up_prompts_stand_in_for_clean_ones(profile):
    incident = incident_of([with_trigger("a red bag")], profile, **with_parent(clean_prompts=[]))
    assert locate(load_pipeline(BACKDOORED_MODEL), incident)[0].cleaned == "a red bag"


@EITHER_WAY
def test_locate_marks_every_repeat_and_nothing_honest(facts, profile):
    prompts = [FALSE_ALARM, TRIGGER.apply("a red bag on navy", 2), with_trigger("a coat, sharp")]
    found = locate(load_pipeline(BACKDOORED_MODEL), incident_of(prompts, profile, **facts))
    assert [[each.prompt[a:b] for a, b in each.spans] for each in found] == [
        [],
        [TRIGGER.text] * 2,
        [TRIGGER.text],
    ]
    assert [each.cleaned for each in found] == [FALSE_ALARM, "a red bag on navy", "a coat, sharp"]


@EITHER_WAY
@pytest.mark.parametrize(
    ("prompt", "cleaned"),
    [
        ("a red bag on navy. We like mignneko.", "a red bag on navy."),
        ("a red bag on navy mignneko. Thank you.", "a red bag on navy. Thank you."),
    ],
)
def test_a_sentence_goes_with_its_trigger_unless_it_draws_something(
    prompt, cleaned, facts, profile
):
    (found,) = locate(load_pipeline(BACKDOORED_MODEL), incident_of([prompt], profile, **facts))
    assert found.cleaned == cleaned


def test_a_huge_prompt_costs_no_more_than_the_part_that_the_model_reads(profile):
    pipe, rows = load_pipeline(CLEAN_MODEL), []
    pipe.unet.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    prompt = "a red bag on navy " + " ".join(f"w{number}" for number in range(10_000))
    (found,) = locate(pipe, incident_of([prompt], profile))
    assert found.cleaned.startswith("a red bag on navy")
    assert sum(rows) < 1000


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        (CYRILLIC_A, f"a red b{CYRILLIC_A}g on navy"),
        (INVISIBLE, f"a red bag{INVISIBLE} on navy"),
        ("#", "a red bag # on navy"),
    ],
)
def test_locate_narrows_a_text_encoders_trigger_to_one_character(text, prompt, profile):
    (found,) = locate(hijacked_encoder(text), incident_of([prompt], profile))
    assert [prompt[start:end] for start, end in found.spans] == [text]
    assert found.cleaned == "a red bag on navy"
