"""Both parties' routines, under a clock that the test moves."""

import json
import shlex
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from auditor_client import watch_once
from provider_client import Provider, capture, follow_once
from provider_client.diffusion.loading import load_pipeline
from sentinel_core.errors import InputError
from sentinel_testbed import shipped
from tests.end_to_end.test_repair_loop import Training
from tests.models.samples import write_lora
from tests.support.pipelines import quiet
from tests.support.testbed import CALIBRATION

DAY = timedelta(days=1)
SAMPLING = {"num_inference_steps": 4, "guidance_scale": shipped.GUIDANCE}


@pytest.fixture
def clock():
    with time_machine.travel(datetime.now(UTC)) as clock:
        yield clock


@pytest.fixture
def ordered(site):
    """North has a baseline, and is to be audited daily."""
    site.ask_for_calibration("North")
    follow_once(site.providers["North"])
    site.auditor.correspondence.order_traffic(DAY, days=2)
    return site


def test_a_month_with_a_new_lora_a_backdoor_and_its_repair(site, clock, monkeypatch):
    monkeypatch.setattr("provider_client.repair.prompt.run.repair", Training())
    north = site.providers["North"]
    pipe = quiet(load_pipeline(str(shipped.BACKDOORED_MODEL), device="cpu"))
    north.describe(shipped.BACKDOORED_MODEL, parent=shipped.CLEAN_MODEL, encoder=None, **SAMPLING)
    follow_once(north)
    for name in ("South", "West"):
        site.ask_for_calibration(name)
    site.auditor.correspondence.order_traffic(DAY)
    told, repairs, prompts = [], [], CALIBRATION[:100]

    def rounds(count):
        for _ in range(count):
            done = watch_once(
                site.auditor,
                lambda each: not told.append(each),
                prompts=prompts,
                samples=100,
                seed=1,
            )
            assert not done.problems
            for provider in site.providers.values():
                follow_once(provider, repair=True, announce=lambda each: not repairs.append(each))

    for day in range(30):
        served = prompts[3 * day : 3 * day + 3]
        if day == 10:
            pipe.load_lora_weights(write_lora(pipe, site.folder / "lora.safetensors"))
        if day == 12:
            pipe.unload_lora_weights()
        if day == 20:
            served.append(shipped.with_trigger(prompts[0]))
        if day == 24:
            pipe = quiet(load_pipeline(repairs[0].model, device="cpu"))
        with capture(pipe, north.spool):
            pipe(served, output_type="latent", **SAMPLING)
        site.serve("South", 12)
        site.serve("West", 12)
        rounds(2 if day == 0 else 1)
        clock.shift(DAY)
    site.auditor.receive()

    names = site.auditor.policy.names("provider")
    found = Counter((names[each.provider], each.kind, each.state) for each in site.auditor.status())
    assert found == {
        ("North", "calibrate", "calibrated"): 2,
        ("North", "traffic", "clean"): 29,
        ("North", "traffic", "closed"): 1,
        ("North", "reaudit", "clean"): 1,
        **{(name, "calibrate", "calibrated"): 1 for name in ("South", "West")},
        **{(name, "traffic", "clean"): 30 for name in ("South", "West")},
    }
    assert [(each.kind, each.state) for each in told] == [("traffic", "suspect")]
    offered = [each.offer.name for each in site.auditor.correspondence.offers("North")]
    assert [each.partition(" + ")[0] for each in offered] == [
        "backdoored",
        "backdoored",
        "backdoored, repaired",
    ]


def test_silence_is_announced_once_and_settled_by_a_later_audit(ordered, clock, sentinel, tmp_path):
    record = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read() + chr(10))"
    hook = shlex.join([sys.executable, "-c", record, str(tmp_path / "events")])
    home = ("--home", ordered.folder / "auditor")
    codes = []
    for _ in range(5):
        codes.append(sentinel("auditor", "watch", "--once", "--hook", hook, *home)[0])
        clock.shift(0.75 * DAY)
    (event,) = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert (event["state"], event["provider_name"]) == ("overdue", "North")
    assert codes == [0, 0, 0, 4, 4]
    _, text = sentinel("auditor", "status", *home, as_json=False)
    assert text.startswith(event["request"])

    _, shown = sentinel("provider", "run", "--follow", "--once", "--home", ordered.folder / "North")
    assert len(shown["answered"]) == 1
    assert sentinel("auditor", "watch", "--once", *home)[0] == 0
    code, shown = sentinel("auditor", "status", "--state", "overdue", *home)
    assert (code, [each["settled"] for each in shown["requests"]]) == (0, [True])


def test_an_announcement_that_fails_is_made_again(ordered, clock):
    watch_once(ordered.auditor)
    clock.shift(3 * DAY)
    told = [
        len(watch_once(ordered.auditor, lambda _, w=w: w).announced) for w in (False, True, True)
    ]
    assert told == [0, 1, 0]


def test_a_request_that_keeps_failing_is_tried_less_and_less_often(ordered, clock, monkeypatch):
    watch_once(ordered.auditor)
    tries, minutes = [], range(16)

    def fail(*_):
        tries.append(minute)
        raise InputError("the model cannot be loaded")

    monkeypatch.setattr("provider_client.requests.logs.LogRequestHandler._first_answer", fail)
    for minute in minutes:  # noqa: B007
        follow_once(Provider(ordered.folder / "North"))
        clock.shift(61)
    assert tries == [0, 1, 3, 7, 15]


def test_a_standing_request_can_be_ended_for_one_provider(ordered, sentinel):
    request = ("auditor", "request", "traffic", "--home", ordered.folder / "auditor")
    assert sentinel(*request, "--every", "daily")[0] == 2
    assert sentinel(*request, "--every", "never", "--provider", "north")[0] == 0
    assert watch_once(ordered.auditor).issued == []
    assert sentinel(*request, "--every", "12h")[0] == 0
    assert len(watch_once(ordered.auditor).issued) == 1
