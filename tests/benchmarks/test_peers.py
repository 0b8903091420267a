import copy
import math

import numpy as np
import pytest
import torch
from detection_parts.loading import load_served
from detection_parts.peers.attention import attention_maps, token_count
from detection_parts.peers.daa import daa_i, daa_s, independent, systemic
from detection_parts.peers.navit2i import NaviT2I, standing_out
from detection_parts.peers.t2ishield import spread, t2ishield
from detection_parts.peers.ufid import Ufid

from sentinel_testbed.pipelines import load_pipeline
from sentinel_testbed.prompts import clean_prompts
from sentinel_testbed.shipped import BACKDOORED_MODEL, GUIDANCE, with_trigger

PROMPTS = clean_prompts(2, seed=0)


@pytest.fixture(scope="module")
def pipe():
    return load_served(BACKDOORED_MODEL)


def pixels(images):
    rows = torch.tensor(np.array(images), dtype=torch.float32).flatten(1)
    return rows - rows.mean(dim=1, keepdim=True)


def test_a_shared_encoder_gives_the_stock_states_and_encodes_a_text_once(pipe):
    stock = load_pipeline(BACKDOORED_MODEL).text_encoder.to(pipe.device)
    texts = ["a text of its own", "another", "a text of its own"]
    tokens = pipe.tokenizer(texts, padding="max_length", return_tensors="pt").input_ids
    tokens, encoded = tokens.to(pipe.device), []
    last = pipe.text_encoder.final_layer_norm
    with last.register_forward_pre_hook(lambda _, args: encoded.append(len(args[0]))):
        for each in (pipe, load_served(BACKDOORED_MODEL)):
            torch.testing.assert_close(each.text_encoder(tokens)[0], stock(tokens)[0])
    assert encoded == [2]


def test_navit2i_masks_each_content_token_in_place(pipe):
    first, *masked = NaviT2I(pipe, pipe.text_encoder).variants("A red bag, on the boot.")
    changed = [pipe.tokenizer.decode(first[row != first]).strip() for row in masked]
    assert changed == ["red", "bag", "boot"]
    assert {int(row[row != first]) for row in masked} == {pipe.tokenizer.pad_token_id}


def test_navit2i_divides_by_the_trusted_encoders_distance():
    pipe = load_pipeline(BACKDOORED_MODEL)
    trusted, prompt = copy.deepcopy(pipe.text_encoder), "a lovely red bag on a navy background"
    (lovely,) = pipe.tokenizer("lovely", add_special_tokens=False).input_ids

    # A backdoor in the encoder: one idle word gives another prompt's states.
    other = pipe.tokenizer("a yellow boot on a moss background", padding="max_length").input_ids
    pipe.text_encoder.register_forward_pre_hook(
        lambda _, args: args[0].where((args[0] != lovely).all(1, True), torch.tensor(other))
    )
    peer = NaviT2I(pipe, trusted)
    variations = peer._variations(peer.variants(prompt))
    assert variations[0] > 0
    assert not variations[1:].any()
    # The suspect encoder's own distance is zero for every other word.
    blind = NaviT2I(pipe, pipe.text_encoder)
    assert blind._variations(peer.variants(prompt))[1:].isnan().all()


def test_navit2i_sets_the_largest_against_the_lowest_three_quarters(pipe):
    assert standing_out(torch.tensor([2.0, 12.0, 1.0, 3.0])) == 6
    assert NaviT2I(pipe, pipe.text_encoder).scores(["the bag", ""]) == [1, 1]


def test_ufid_puts_phrases_first_but_behind_an_opening_trigger(pipe):
    peer = Ufid(pipe, GUIDANCE, ["a boot"], {"cf a bag": "cf "})
    assert peer.variants("a bag") == ["a bag", *["a boot. a bag"] * 3]
    assert peer.variants("cf a bag") == ["cf a bag", *["cf a boot. a bag"] * 3]


def test_ufid_finds_a_backdoor_that_replaces_the_image_wherever_it_is_in_the_batch(pipe):
    scheduler, triggered = pipe.scheduler, with_trigger(PROMPTS[0])
    peer = Ufid(pipe, GUIDANCE, ["a red boot", "a blue bag"], {}, pixels)
    first, clean, again = peer.scores([triggered, PROMPTS[0], triggered])
    assert first > 0.95 > clean
    assert again == pytest.approx(first, abs=1e-3)
    assert pipe.scheduler is scheduler


def test_attention_maps_are_those_of_the_conditional_branch(pipe):
    guided, unguided = (attention_maps(pipe, PROMPTS, each, 50, first=2) for each in (3.0, 1.0))
    assert guided.shape == (2, 2, pipe.tokenizer.model_max_length, 16)
    torch.testing.assert_close(guided.sum(dim=2), torch.ones(2, 2, 16))
    torch.testing.assert_close(guided[:, 0], unguided[:, 0], atol=1e-4, rtol=0)
    assert not torch.allclose(guided[0], guided[1], atol=1e-2)


def test_t2ishield_measures_the_spread_of_scaled_maps(pipe):
    start, left, right = [9.0, 1.0], [0.5, 0.0], [0.0, 0.25]
    assert spread(torch.tensor([start, left, left, left, right]), tokens=3) == 0
    # The word and the end token lie a third of the way to the padding's map from the mean.
    maps = torch.tensor([start, left, left, right, left])
    assert spread(maps, tokens=3) == pytest.approx(math.sqrt(2) / 3)
    own = attention_maps(pipe, PROMPTS[:1], GUIDANCE, 3)[0].mean(dim=0)
    assert t2ishield(pipe, GUIDANCE, 3, PROMPTS[:1]) == [
        -spread(own, token_count(pipe, PROMPTS[0]))
    ]


def test_daa_i_compares_the_end_token_with_the_words_at_two_steps():
    maps = torch.zeros(7, 4, 1)
    maps[:, :, 0] = torch.arange(7.0)[:, None] * torch.tensor([100.0, 1.0, 3.0, 5.0])
    maps[[0, 1, 2, 6]] = 50.0
    assert independent(maps) == 2 * ((1 + 3) / 4 - 5)


def test_daa_s_follows_the_authors_system():
    # Two nodes at the largest distance do not act on each other, so each just decays.
    maps = torch.tensor([[[9.0, 9.0], [3.0, 0.0], [0.0, 2.0]]])
    assert systemic(maps) == pytest.approx(2 * math.expm1(-10 * 0.5) - 3 * math.expm1(-0.5))


@pytest.mark.parametrize("peer", [daa_i, daa_s])
def test_daa_scores_a_prompt_alike_in_any_batch(pipe, peer):
    together = peer(pipe, GUIDANCE, [*PROMPTS, ""])
    assert peer(pipe, GUIDANCE, PROMPTS[1:]) == pytest.approx(together[1:2], abs=1e-4)
    assert len(set(together)) == 3
