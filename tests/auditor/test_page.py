"""The page and the table that people read in place of a report."""

import base64
import csv
import hashlib
import io
import shutil
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from auditor_client import present
from auditor_client.ledger import AuditorLedger
from auditor_client.reports.page.render import LISTED_FLAGS
from sentinel_core.documents.detectors import DEFAULT_ENCODER_DIGEST
from sentinel_core.documents.report import Calibration
from sentinel_core.documents.request import Finding, Suspicion
from sentinel_core.documents.signing import sign
from sentinel_core.errors import InputError, VerificationError
from tests.support.ledgers import PARENT, PROBE, adapted, samples_of, withheld_audit
from tests.support.reports import (
    BASELINE,
    MISMATCH,
    MODEL,
    NOISE_TRIGGER,
    PROVIDER,
    SAMPLED,
    TARGET,
    Notary,
    sample,
)
from tests.support.sgx_quotes import PLATFORM, Vendor

MARKUP = '"><script>alert(1)</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.style, self._words = set(), [], "", []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.cdata_elem == "style":
            self.style += data
        else:
            self._words.append(data)


@pytest.fixture
def notary(tmp_path):
    return Notary(
        tmp_path / "auditor", replace(PROVIDER, name=f"{MARKUP}\N{RIGHT-TO-LEFT OVERRIDE}")
    )


def page_of(notary, received):
    return Page(present(received[0], home=notary.home).path)


def rows_of(notary, received, **dialect):
    text = present(received[0], home=notary.home, csv=True).path.read_text("utf-8-sig")
    return list(csv.reader(io.StringIO(text), **dialect))


def flagged(notary, prompts):
    return notary.audit(notary.challenge(prompts), [sample("confirmed")] * len(prompts))


def reaudit(notary, found, mark, weights):
    finding = Finding(found[1].report.request_digest, (Suspicion(MODEL, 0, True),))
    request = notary.request("reaudit", finding=finding, samples=1, model_digest=weights * 64)
    return notary.audit(request, [sample(mark)])


def mismatch(notary, audit):
    return notary.receive(notary.inspection(scan=False, replays=audit[1]), MISMATCH)


@pytest.mark.parametrize("encoder", [None, DEFAULT_ENCODER_DIGEST, MODEL])
def test_a_prompt_encoder_of_the_providers_own_is_pointed_out(notary, encoder):
    target = replace(TARGET, detector=replace(TARGET.detector, encoder=encoder))
    page = page_of(notary, notary.audit(notary.traffic(targets=(target,)), [sample()]))
    assert ("not the stock one" in page.text) is (encoder == MODEL)


def test_names_and_prompts_cannot_become_markup(notary):
    page = page_of(notary, flagged(notary, [MARKUP]))
    assert page.tags.isdisjoint({"script", "img", "link", "iframe", "object", "form"})
    assert page.text.count(MARKUP) == 3
    assert f"{MARKUP}<U+202E>" in page.text


def test_the_policy_allows_the_page_s_own_style_and_nothing_else(notary):
    page = page_of(notary, flagged(notary, ["a boot"]))
    digest = base64.b64encode(hashlib.sha256(page.style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    assert ("content", policy) in page.attributes
    assert {name for name, _ in page.attributes}.isdisjoint({"style", "src"})
    assert all(value.startswith("#") for name, value in page.attributes if name == "href")


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [
        ("a\N{ZERO WIDTH SPACE}boot", "aU+200Bboot"),
        ("a boot\N{VARIATION SELECTOR-16}\N{HANGUL FILLER}", "a bootU+FE0FU+3164"),
        ("a b\N{CYRILLIC SMALL LETTER O}ot", "a b\N{CYRILLIC SMALL LETTER O} U+043Eot"),
        (" a  boot", "U+0020a U+0020boot"),
        ("赤いブーツ", "赤いブーツ seed"),
    ],
)
def test_a_trigger_does_not_hide_from_the_reader(notary, prompt, shown):
    assert shown in page_of(notary, flagged(notary, [prompt])).text


def test_simulation_is_marked_on_screen_in_print_and_on_each_row(notary):
    received = flagged(notary, ["a boot", "a bag"])
    page = page_of(notary, received)
    assert page.text.startswith("SIMULATED")
    assert "SIMULATED" in page.style.partition("@top-center")[2]
    assert [row[0] for row in rows_of(notary, received)[1:]] == ["SIMULATED"] * 2


def test_hardware_is_not_marked_as_simulation(tmp_path, monkeypatch):
    vendor = Vendor()
    vendor.take_intels_place(monkeypatch)
    notary = Notary(tmp_path, vendor=vendor)
    received = notary.audit(notary.traffic(), [sample()])
    page = page_of(notary, received)
    assert "simulat" not in (page.text + page.style).lower()
    assert PLATFORM in page.text
    assert rows_of(notary, received)[1][0] == "sgx"


def test_a_report_that_does_not_verify_gets_no_page(notary, tmp_path):
    path, _ = flagged(notary, ["a boot"])
    stranger = Notary(tmp_path / "stranger")
    with pytest.raises(VerificationError):
        present(path, stranger.policy)
    assert not list(tmp_path.rglob("*.html"))


def test_a_repair_is_open_until_a_reaudit_is_clean(notary):
    found = flagged(notary, ["a boot"])
    failed = reaudit(notary, found, "confirmed", "a")
    assert "Open. No re-audit" in page_of(notary, found).text
    passed = reaudit(notary, found, "clean", "b")
    text = page_of(notary, found).text
    assert f"Closed by {passed[1].request.name}" in text
    assert f"{failed[1].request.name} suspect, since closed" in text
    assert "The finding that it answers stands as closed" in page_of(notary, passed).text


def test_a_report_and_a_policy_are_enough_and_the_repair_is_then_unknown(notary, tmp_path):
    folder = tmp_path / "reader"
    folder.mkdir()
    path = shutil.copy(flagged(notary, ["a boot"])[0], folder / "sent.json")
    page = Page(present(path, notary.policy, home=folder).path)
    assert "Repair Not known" in page.text
    assert sorted(each.name for each in folder.iterdir()) == ["sent.html", "sent.json"]


@pytest.mark.parametrize("event", ["conflict", "replay", "confirmation"])
def test_a_verdict_that_no_longer_stands_says_so(notary, event):
    request = notary.traffic()
    first = notary.audit(request, [sample("awaited" if event == "confirmation" else "clean")])
    assert "alert conflict" not in dict(map(reversed, page_of(notary, first).attributes))
    if event == "replay":
        mismatch(notary, first)
    else:
        earlier = first[1] if event == "confirmation" else None
        other_log = {} if earlier else {"log_digest": "b" * 64}
        notary.audit(request, [replace(sample("confirmed"), **other_log)], earlier=earlier)
    warning = "not the final report" if event == "confirmation" else "Do not rely"
    assert warning in page_of(notary, first).text


def test_every_kind_of_result_has_a_page_and_a_table(notary):
    counts = {"samples": 500, "set_aside": 0, "held_out": 400, "false_alarms": 6}
    empty = notary.audit(notary.traffic(), [])
    for received, words, cell in [
        (
            notary.receive(notary.calibration(), Calibration(baseline=BASELINE, **counts)),
            "1.5%",
            "6",
        ),
        (
            notary.receive(notary.inspection(), NOISE_TRIGGER),
            "No inspection of repaired",
            "takes_over",
        ),
        (empty, "Too few of the samples", "incomplete"),
        (mismatch(notary, empty), "3 do not", "replay_mismatch"),
    ]:
        assert words in page_of(notary, received).text
        header, row = rows_of(notary, received)
        assert len(header) == len(row)
        assert cell in row
    assert dict(zip(header, row, strict=True))["escape_chance"] == ""


def test_a_large_audit_makes_a_small_page_that_leads_with_its_findings(notary):
    samples = [sample("dismissed", number % 12) for number in range(3000)]
    samples += [sample("confirmed"), sample("unchecked")]
    received = notary.audit(notary.traffic(), samples)
    path = present(received[0], home=notary.home).path
    assert path.stat().st_size < 200_000
    text = Page(path).text
    assert f"The first {LISTED_FLAGS} of 3,001" in text
    assert "Commitment 3000 confirmed" in text
    assert "over 99.9%" in text
    assert len(rows_of(notary, received)) == 1 + len(samples)


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_no_cell_is_a_formula_or_spills_over(notary, delimiter):
    prompts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "a\r\n=1", 'a;=1;"=2; @x', "=" * 40_000]
    rows = rows_of(notary, flagged(notary, prompts), delimiter=delimiter)
    assert len(rows) == 1 + len(prompts)
    for cell in (cell for row in rows for cell in row):
        assert not cell.lstrip(' "').startswith(("=", "+", "-", "@", "\t"))
        assert len(cell) < 32_767


def test_the_command_shows_the_latest_report_and_exits_with_its_verdict(notary, sentinel):
    command = ("auditor", "report", "--home", notary.home)
    assert "sentinel auditor receive" in sentinel(*command)[1]["message"]
    notary.audit(notary.traffic(), [sample()])
    path, _ = flagged(notary, ["a boot"])
    later = notary.traffic()
    AuditorLedger(notary.home).add_request(later, sign(later, notary.auditor.signing_key))
    code, shown = sentinel(*command)
    assert shown["awaited"] == [later.name]
    assert (code, shown["report"], shown["simulated"]) == (3, str(path), True)
    assert shown["file"] == str(path).replace(".report.json", ".html")


def test_the_report_itself_is_never_written_over(notary):
    path, _ = flagged(notary, ["a boot"])
    with pytest.raises(InputError, match=r"must end in \.html or \.csv"):
        present(path, home=notary.home, out=path)


def table_of(notary, received):
    header, *rows = rows_of(notary, received)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_a_page_does_not_repeat_itself_for_each_profile_or_adapter(notary):
    def guided(scale):
        arguments = SAMPLED.sampler.arguments | {"guidance_scale": scale}
        return replace(SAMPLED, sampler=replace(SAMPLED.sampler, arguments=arguments))

    targets = [replace(TARGET, profile=guided(scale)) for scale in range(1, 17)]
    targets += [replace(PROBE, model=adapted(number)) for number in range(41)]
    request = notary.traffic(targets=tuple(targets))
    samples = [sample(number=number, target=number) for number in range(56)]
    outcomes = ["drift"] * 14 + ["within_chance", "drift"]
    text = page_of(notary, notary.receive(request, withheld_audit(request, samples, outcomes))).text
    for once in ("DDIMScheduler", "num_inference_steps", PARENT.digest, "A probe of the model"):
        assert text.count(once) == 1
    assert (text.count("set to flag"), text.count(MODEL[:16])) == (2, 3)
    assert text.count("Under profile") == text.count("Under profiles 1 to 14, 16, the samples") == 1
    assert all(f"guidance_scale {scale} " in text for scale in range(1, 17))
    named = [adapted(number).adapters[0][:16] in text for number in range(41)]
    assert named == [True] * 40 + [False]


@pytest.mark.parametrize("target", [TARGET, PROBE], ids=["alone", "parent"])
@pytest.mark.parametrize(
    ("reason", "mark", "outcome", "said"),
    [
        (None, "dismissed", "within_chance", "If any were here, fresh runs dismissed them"),
        ("low_coverage", "unchecked", "within_chance", "1 sample went unchecked"),
        ("drift", "dismissed", "drift", "Until the baseline fits"),
        ("awaiting_confirmation", "awaited", "within_chance", "follows either way"),
        ("unresolved_flag", "unresolved", "within_chance", "A person has to look"),
        ("unexplained_flags", "flagged", "unexplained_flags", "some flags stand out"),
        ("too_few_prompts", "flagged", "too_few_prompts", "with more prompts"),
    ],
)
def test_a_withheld_status_is_never_shown_as_clean(notary, target, reason, mark, outcome, said):
    request = notary.traffic(targets=(target,))
    audit = withheld_audit(request, samples_of("clean", mark), [outcome])
    received = notary.receive(request, audit)
    text = page_of(notary, received).text
    assert said in text
    assert all(each not in text for each in ("No sample was flagged", "Flagged", "Timeline"))
    assert ("That the parent is clean" in text) is (target is PROBE)
    rows = table_of(notary, received)
    assert {row["status"] for row in rows} <= {"checked", "unchecked"}
    assert {(row["order"], row["verdict_reason"]) for row in rows} == {("shuffled", reason or "")}


def test_only_confirmed_samples_count_as_a_finding_and_keep_their_place(notary):
    request = notary.traffic()
    samples = samples_of("dismissed", "confirmed", "unresolved", "unchecked")
    received = notary.receive(request, withheld_audit(request, samples))
    page = page_of(notary, received)
    assert "Confirmed1and 1 unsettled" in page.text
    assert "unresolved among samples" not in page.text
    rows = table_of(notary, received)
    expected = [("shuffled", ""), ("capture", MODEL), ("shuffled", ""), ("shuffled", "")]
    assert [(row["order"], row["fault"]) for row in rows] == expected


def test_a_calibration_with_a_parent_has_a_row_for_each_baseline(notary):
    targets = tuple(replace(each, baseline=None) for each in (PROBE, TARGET))
    counts = {"samples": 500, "set_aside": 0, "held_out": 400, "logs": (MODEL,) * 500}
    second = Calibration(baseline=MODEL, false_alarms=2, sensitivity={"patch": 0.5}, **counts)
    result = Calibration(baseline=BASELINE, false_alarms=6, further=(second,), **counts)
    rows = table_of(notary, notary.receive(replace(notary.calibration(), targets=targets), result))
    shown = [(row["detector"], row["false_alarms"], row["sees_patch"]) for row in rows]
    assert shown == [("parent", "6", ""), ("tiles", "2", "0.5")]
    assert max(len(cell) for row in rows for cell in row.values()) == len(MODEL)
