"""The page for all providers, and a finding's way to every page about the same weights."""

import csv
from datetime import timedelta

import pytest
from msgspec.structs import replace

from auditor_client import present, present_all
from auditor_client.ledger import FILE_NAME
from sentinel_core.client.database import Database
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.report import Calibration
from sentinel_core.documents.request import Period
from sentinel_core.documents.signing import sign
from sentinel_core.documents.weights.inspection import InspectionOrder
from sentinel_core.documents.weights.scan import ScanResult, ScanSettings
from sentinel_core.encoding import sha256
from tests.auditor.test_page import MARKUP, Page
from tests.support.ledgers import DAY, TODAY, Office, adapted, samples_of, withheld_audit
from tests.support.reports import BASELINE, MODEL, NOISE_TRIGGER, SAMPLED, TARGET, sample

OTHER = sha256(b"other weights")
FOUND = samples_of("clean", "confirmed")
HEADING = "These weights have an open finding"


@pytest.fixture
def office(tmp_path):
    return Office(tmp_path / "auditor")


def overview(office):
    return present_all(home=office.home).overview


def standings(office):
    return [(each.name, each.standing) for each in overview(office).providers]


def days_of(office):
    days = overview(office).providers[0].coverage
    return {(TODAY.date() - each.day).days: (each.state, each.coverage) for each in days}


def page(office, received):
    return Page(present(received[0], home=office.home).path)


def digest_of(office, request):
    return sign(request, office.notaries[0].auditor.signing_key).digest


def test_what_needs_attention_comes_first(office, sentinel):
    office.audit(0, 3, model_digest=OTHER)
    late = office.ask(1, 10, model_digest=OTHER)
    first, again = (office.audit(2, ago, FOUND, model_name="Anime mix") for ago in (12, 11))
    code, shown = sentinel("auditor", "report", "--all", "--home", office.home)
    assert [(each["name"], each["standing"]) for each in shown["providers"]] == [
        ("Cedar", "suspect"),
        ("Birch", "overdue"),
        ("Aster", "clean"),
    ]
    (finding,) = shown["open_findings"]
    assert finding["requests"] == [first[1].request.name, again[1].request.name]
    assert (finding["age_days"], finding["model_name"]) == (12, "Anime mix")
    assert (code, shown["simulated"]) == (3, True)
    text = Page(office.home / "overview.html").text
    assert text.startswith("SIMULATED")
    assert "2 of 3 providers need attention" in text
    assert f"12 days Cedar Anime mix {MODEL[:16]}" in text
    assert f"3 days Birch {OTHER[:16]} {late.name}" in text


def test_the_exit_code_is_that_of_status(office, sentinel):
    def code():
        commands = (["status"], ["report", "--all"])
        (same,) = {sentinel("auditor", *each, "--home", office.home)[0] for each in commands}
        return same

    assert code() == 0
    office.ask(0, 20)
    assert code() == 4
    office.audit(0, 19, days=2)
    assert code() == 0
    found = office.audit(1, 5, FOUND, model_digest=OTHER)
    assert code() == 3
    office.close(1, 4, found)
    assert code() == 0


def test_a_provider_without_an_audit_is_not_clean(office):
    office.ask(0, 1)
    assert {standing for _, standing in standings(office)} == {"unaudited"}
    assert ("class", "verdict clean") not in Page(office.home / "overview.html").attributes


def test_weights_with_a_finding_elsewhere_are_not_clean(office):
    office.audit(0, 5, FOUND)
    office.audit(1, 4)
    office.audit(2, 4, model_digest=OTHER)
    assert standings(office) == [("Aster", "suspect"), ("Birch", "suspect"), ("Cedar", "clean")]


def test_a_lost_ledger_does_not_read_as_one_without_findings(office):
    office.audit(0, 5, FOUND)
    (office.home / FILE_NAME).unlink()
    assert len(overview(office).open_findings) == 1


def test_each_day_has_the_coverage_of_its_periods(office):
    office.audit(0, 20, days=2)
    office.audit(0, 18, samples_of("clean", "unchecked"))
    office.ask(0, 17)
    office.audit(0, 16, FOUND)
    office.audit(0, 15, days=0.25)
    office.audit(0, 14)
    days = days_of(office)
    assert [days[ago] for ago in range(22, 13, -1)] == [
        ("clean", 1),
        ("clean", 1),
        (None, 0),
        ("incomplete", 0.5),
        ("overdue", 0),
        ("suspect", 1),
        ("clean", 0.25),
        ("clean", 1),
        (None, 0),
    ]
    office.audit(0, 13, days=6)
    assert [days_of(office)[ago] for ago in (19, 18, 17)] == [("clean", 1)] * 2 + [("suspect", 1)]


def test_a_void_audit_covers_nothing_and_a_first_one_does_not_reach_back_to_1970(office):
    request = office.ask(0, 2, period=Period(TODAY.replace(1970, 1, 1), TODAY - 2 * DAY))
    for log in (MODEL, OTHER):
        office.answer(request, withheld_audit(request, [replace(sample(), log_digest=log)]))
    assert days_of(office) == {3: ("conflict", 0), 2: (None, 0), 1: (None, 0), 0: (None, 0)}


def test_no_report_is_read_unless_the_ledger_lacks_its_coverage(office, monkeypatch):
    read, load = [], Bundle.load
    monkeypatch.setattr(Bundle, "load", lambda path: read.append(path) or load(path))
    path, _ = office.audit(0, 3, samples_of("confirmed", "unchecked"))
    assert (days_of(office)[4], read) == (("suspect", 0.5), [])
    # As in a ledger of format 1.
    Database(office.home / FILE_NAME, ("", "")).execute("UPDATE reports SET coverage = NULL")
    assert (days_of(office)[4], read) == (("suspect", 0.5), [path])


def test_names_and_reasons_stay_text(tmp_path):
    hidden = f"{MARKUP}\N{RIGHT-TO-LEFT OVERRIDE}"
    office = Office(tmp_path, [hidden])
    found = office.audit(0, 5, FOUND, model_name=f"model {hidden}")
    office.ledger.add_notice(digest_of(office, office.ask(0, 4)), "declined", f"why {hidden}")
    shown = Page(present_all(home=tmp_path).path)
    assert f"why {MARKUP}<U+202E>" in shown.text
    for each in (shown, page(office, found)):
        assert f"model {MARKUP}<U+202E> {MODEL[:16]}" in each.text
        assert each.tags.isdisjoint({"script", "img", "link"})


def test_a_long_silence_makes_no_long_page(office):
    for ago in range(60, 10, -1):
        office.ask(0, ago)
    text = Page(present_all(home=office.home).path).text
    assert "50 overdue requests" in text
    assert text.count("traffic-") == 3


def test_all_takes_no_report_and_writes_no_table(office, sentinel):
    command = ("auditor", "report", "--all", "--home", office.home)
    assert sentinel(*command, "--csv")[0] == sentinel(*command, "some.report.json")[0] == 2
    assert "must end in .html" in sentinel(*command, "--out", office.home / "all.csv")[1]["message"]


@pytest.mark.parametrize("provider", [0, 1])
def test_an_open_finding_heads_every_later_page_about_the_same_weights(office, provider):
    found = office.audit(0, 5, FOUND)
    name, later = found[1].request.name, office.audit(provider, 4)
    shown = page(office, later)
    assert shown.text.index(HEADING) < shown.text.index(name) < shown.text.index("Verdict")
    assert ("at another provider" in shown.text) is bool(provider)
    assert ("class", "verdict clean") not in shown.attributes
    table = present(later[0], home=office.home, csv=True).path.read_text("utf-8-sig")
    assert [row["open_finding"] for row in csv.DictReader(table.splitlines())] == [name]
    for unrelated in (found, office.audit(provider, 3, model_digest=OTHER)):
        assert HEADING not in page(office, unrelated).text


def test_a_closed_finding_still_holds_for_the_old_weights(office):
    repaired = office.close(0, 4, office.audit(0, 5, FOUND))
    old = page(office, office.audit(1, 3))
    assert HEADING not in old.text
    assert "These weights were found suspect" in old.text
    assert ("class", "verdict clean") in page(office, repaired).attributes


def test_a_second_answer_does_not_take_a_finding_off_later_pages(office):
    request = office.audit(0, 5, FOUND)[1].request
    office.answer(request, withheld_audit(request, [replace(sample(), log_digest=OTHER)]))
    assert HEADING in page(office, office.audit(0, 4)).text


def test_a_finding_follows_a_base_into_its_adapters_and_not_the_reverse(office):
    def audit(ago, *models, samples=None, **fields):
        targets = tuple(replace(TARGET, model=each) for each in models)
        return office.audit(0, ago, samples, targets=targets, **fields)

    audit(9, adapted(1), samples=FOUND)
    assert HEADING in page(office, audit(8, None, adapted(1), samples=[sample(target=1)])).text
    assert HEADING not in page(office, audit(7, None, adapted(1))).text
    assert HEADING not in page(office, audit(6, adapted(2))).text

    office.audit(1, 5, FOUND, model_digest=OTHER)
    lora = adapted(2, OTHER)
    target = replace(TARGET, model=lora, baseline=None)
    period = Period(TODAY - timedelta(days=9), TODAY)
    asked = {"model_digest": lora.digest, "targets": (target,), "samples": 100, "period": period}
    counts = {"samples": 100, "set_aside": 0, "held_out": 80, "false_alarms": 1}
    calibration = office.answer(
        office.ask(0, 4, "calibrate", **asked), Calibration(baseline=BASELINE, **counts)
    )
    order = InspectionOrder(nonce=MODEL, profile=SAMPLED, scan=ScanSettings(), replay=None)
    scan = ScanResult(verdict="clean", basis="nothing_takes_over")
    inspection = office.answer(
        office.ask(0, 3, "inspect", model_digest=lora.digest, targets=(), inspection=order),
        replace(NOISE_TRIGGER, verdict="clean", reason=None, scan=scan),
    )
    assert all(HEADING in page(office, each).text for each in (calibration, inspection))
