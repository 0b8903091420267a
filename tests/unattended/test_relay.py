import dataclasses
import json
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from provider_client import follow_once
from sentinel_core.documents.exchange.relay import Notice
from sentinel_core.documents.identity import Card, Identity
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.limits import LIMITS
from sentinel_core.verify.policy import Policy, card_path, policy_path


def states(site):
    site.auditor.receive()
    site.auditor.correspondence.exchange()
    return [each.state for each in site.auditor.status()]


def test_offers_and_requests_outlast_a_restart_and_the_relay_cannot_read_them(site):
    issued = site.ask_for_calibration("North")
    (letter,) = site.letters()
    assert issued.posted
    assert issued.request.model_name == "The secret name"
    assert Signed.load(issued.path).to_file()[0][200:240] not in letter.read_bytes()
    assert b"payload" not in letter.read_bytes()
    site.relay.stop(None).wait()
    site.start_relay()
    assert len(follow_once(site.providers["North"])) == 1
    assert (states(site), site.letters()) == (["calibrated"], [])


@pytest.mark.parametrize("fault", ["down", "loses it", "damages it"])
def test_a_request_arrives_although_the_relay_fails_once(site, fault):
    offer = site.offer("North")
    if fault == "down":
        site.relay.stop(None).wait()
    issued = site.auditor.request_calibration(offer, traffic=True, samples=60)
    assert issued.posted == (fault != "down")
    for letter in site.letters():
        letter.unlink() if fault == "loses it" else letter.write_bytes(b"other bytes")
    assert follow_once(site.providers["North"]) == []
    if fault == "down":
        site.start_relay()
    with time_machine.travel(datetime.now(UTC) + timedelta(days=1)):
        site.auditor.correspondence.exchange()
        assert len(follow_once(site.providers["North"])) == 1


def test_a_stranger_can_neither_post_nor_fetch(site):
    provider = site.providers["North"]
    site.admitted.remove(provider.identity.card.key)
    site.serve("North", 1)
    assert not provider.correspondence.send(provider.describe()[0])
    with pytest.raises(Exception, match="has not admitted"):
        provider.correspondence.exchange()


def test_one_sender_cannot_fill_the_relay_for_the_others(site, monkeypatch):
    monkeypatch.setattr(
        "sentinel_host.relay.LIMITS", dataclasses.replace(LIMITS, waiting_letters=2)
    )
    posted = []
    for name in ("North", "North", "North", "South"):
        site.serve(name, 1)
        provider = site.providers[name]
        posted.append(provider.correspondence.send(provider.describe()[0]))
    assert posted == [True, True, False, True]


def test_an_old_offer_that_is_delivered_again_replaces_no_newer_one(site):
    provider = site.providers["North"]
    site.serve("North", 1)
    old, _ = provider.describe(name="old", out=site.folder / "old.json")
    for path in (provider.describe(name="new")[0], old):
        provider.correspondence.send(path)
    site.auditor.correspondence.exchange()
    assert [each.offer.name for each in site.auditor.correspondence.offers("north")] == ["new"]


def test_a_withdrawn_request_is_not_answered(site):
    issued = site.ask_for_calibration("North")
    site.auditor.correspondence.withdraw(issued.request.name, "asked by mistake")
    assert follow_once(site.providers["North"]) == []
    (standing,) = site.auditor.status()
    assert (standing.state, standing.why) == ("withdrawn", "asked by mistake")
    assert not standing.needs_attention


def test_what_the_consent_rules_forbid_is_declined_with_the_reason(site, sentinel):
    policy = policy_path(site.folder / "North", "provider")
    policy.write_text(policy.read_text().replace("max_samples = 10000", "max_samples = 59"))
    site.ask_for_calibration("North")
    follow_once(site.providers["North"])
    assert states(site) == ["declined"]
    code, text = sentinel("auditor", "status", "--home", site.folder / "auditor", as_json=False)
    assert code == 4
    assert "`max_samples` is 59" in text


def test_a_provider_cannot_decline_for_another(site):
    digest = Signed.load(site.ask_for_calibration("North").path).digest
    notice = sign(
        Notice(request_digest=digest, why=""), site.providers["South"].identity.signing_key
    )
    with pytest.raises(VerificationError, match="only the provider that was asked"):
        site.auditor.correspondence.accept_decline(notice)


def test_notices_also_pass_as_files(site, sentinel):
    first, second = (site.ask_for_calibration(name) for name in ("North", "South"))
    site.relay.stop(None).wait()
    north, auditor = ("--home", site.folder / "North"), ("--home", site.folder / "auditor")
    _, declined = sentinel("provider", "decline", first.path, "--why", "not this week", *north)
    sentinel("auditor", "receive", declined["notice"], *auditor)
    notice = site.auditor.correspondence.withdraw(second.request.name)
    for path in (second.path, notice):
        (site.folder / "South" / path.name).write_bytes(path.read_bytes())
    assert follow_once(site.providers["South"]) == []
    found = [(each.state, each.why) for each in site.auditor.status()]
    assert found == [("declined", "not this week"), ("withdrawn", "")]


def test_a_party_is_added_without_losing_the_policy_s_comments(site, sentinel):
    home = site.folder / "auditor"
    policy = policy_path(home, "auditor")
    policy.write_text("# Agreed on Monday.\n" + policy.read_text())
    for folder, name, code in (("east", "East", 0), ("impostor", "North", 1)):
        Identity.create(site.folder / folder, "provider", name)
        card = site.folder / folder / "provider.card"
        assert sentinel("policy", "add", card, "--home", home)[0] == code
    assert policy.read_text().startswith("# Agreed on Monday.")
    assert [*Policy.load(policy).names("provider").values()] == ["North", "South", "West", "East"]


def test_a_card_with_another_delivery_key_is_refused(site):
    path = card_path(site.folder / "auditor", site.cards["North"].key)
    other = json.loads(card_path(site.folder / "auditor", site.cards["South"].key).read_text())
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"delivery_key": other["delivery_key"]})
    )
    with pytest.raises(VerificationError, match="altered"):
        Card.load(path)


def test_a_finding_cannot_be_withdrawn(site):
    site.ask_for_calibration("North")
    follow_once(site.providers["North"])
    site.auditor.receive()
    site.serve("North", 30, spike_at=4)
    issued = site.auditor.request_traffic(site.auditor.correspondence.offers("North")[0].path)
    follow_once(site.providers["North"])
    assert states(site)[-1] == "suspect"
    with pytest.raises(InputError, match="cannot be withdrawn"):
        site.auditor.correspondence.withdraw(issued.request.name)
