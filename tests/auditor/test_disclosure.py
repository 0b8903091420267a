"""A provider's disclosure of a finding's prompts and pictures, and the auditor's check of it."""

import base64
import csv
import io
import os
import struct
import zlib
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import force_setattr, replace
from PIL import Image

from auditor_client import accept_disclosure, present
from auditor_client.disclosure import KEPT_PER_FINDING, keep_disclosure
from provider_client import disclose
from sentinel_core.documents.disclosure import (
    DISCLOSURE_LIMITS,
    DisclosedSample,
    Disclosure,
    Picture,
)
from sentinel_core.documents.signing import sign
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.prompt import prompt_bytes
from tests.auditor.test_page import MARKUP, Page
from tests.support.ledgers import Office, withheld_audit
from tests.support.reports import sample

SIDE = DISCLOSURE_LIMITS.picture_side


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def chunk(kind, data):
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def opening(text, number=0, **texts):
    prompt = prompt_bytes({"prompt": text, **texts})
    return DisclosedSample(prompt=prompt, seed=None, salt=bytes([number + 1]) * 32)


RED = Image.new("RGB", (8, 8), "red")
PNG = encoded(RED)
PICTURE = Picture(seed=0, png=PNG)
TRIGGERED = opening(f"a boot\N{ZERO WIDTH SPACE} {MARKUP}", negative_prompt="=1+1")
INNOCENT, UNSETTLED = opening("a private wish", 1), opening("a hat", 2)


@pytest.fixture
def case(tmp_path):
    """A finding whose second sample is TRIGGERED, and a way to sign disclosures of it."""
    office = Office(tmp_path / "auditor")
    marks = {"clean": INNOCENT, "confirmed": TRIGGERED, "unresolved": UNSETTLED}
    samples = [replace(sample(mark), commitment=each.commitment) for mark, each in marks.items()]
    report, verified = office.audit(0, 1, samples)

    def signed(*samples, signer=0, about=verified, **changes):
        fields = ("model_digest", "request_digest", "auditor", "provider", "simulated")
        given = {name: getattr(about.report, name) for name in fields}
        document = Disclosure(samples=samples, **given | {"time": datetime.now(UTC)} | changes)
        return sign(document, office.notaries[signer].provider.signing_key)

    def page():
        return Page(present(report, home=office.home).path)

    return SimpleNamespace(office=office, home=office.home, report=report, signed=signed, page=page)


def test_the_page_shows_what_was_disclosed_and_whose_word_the_pictures_are(case):
    assert "img-src" not in str(case.page().attributes)
    kept = accept_disclosure(case.signed(replace(TRIGGERED, pictures=(PICTURE,))), case.home)
    assert (list(kept.samples), kept.report) == ([1], case.report)
    page = case.page()
    assert f"Sample 1 a bootU+200B {MARKUP} negative prompt: =1+1" in page.text
    assert "The pictures are the provider's word" in page.text
    sources = [value for name, value in page.attributes if name == "src"]
    assert sources == [f"data:image/png;base64,{base64.b64encode(PNG).decode()}"]
    assert "default-src 'none'; img-src data:; style-src" in str(page.attributes)
    table = present(case.report, home=case.home, csv=True).path.read_text("utf-8-sig")
    cells = [row["negative_prompt"] for row in csv.DictReader(table.splitlines())]
    assert cells == ["", "'=1+1", ""]


@pytest.mark.parametrize(
    "opened",
    [
        replace(TRIGGERED, prompt=INNOCENT.prompt),
        replace(TRIGGERED, seed=0),
        replace(TRIGGERED, salt=INNOCENT.salt),
        INNOCENT,
        UNSETTLED,
    ],
)
def test_only_what_opens_a_commitment_of_the_finding_is_kept(case, opened):
    with pytest.raises(VerificationError, match="opens no commitment of a finding"):
        accept_disclosure(case.signed(TRIGGERED, opened), case.home)
    assert not (case.home / "disclosures").exists()


@pytest.mark.parametrize("change", [{"signer": 1}, {"auditor": "a" * 64}, {"simulated": False}])
def test_it_must_be_the_reports_provider_who_speaks_of_that_report(case, change):
    with pytest.raises(VerificationError, match=r"another provider|differ in their"):
        accept_disclosure(case.signed(TRIGGERED, **change), case.home)


def test_a_reader_without_a_ledger_names_the_report(case, tmp_path):
    signed, policy = case.signed(TRIGGERED), case.office.notaries[0].policy
    with pytest.raises(InputError, match="holds no finding"):
        accept_disclosure(signed, tmp_path, policy=policy)
    accept_disclosure(signed, tmp_path, policy=policy, report=case.report)
    assert "a bootU+200B" in Page(present(case.report, policy, home=tmp_path).path).text


def test_a_flag_that_accuses_by_count_is_found_at_its_shuffled_place(case):
    openings = [opening(f"prompt {number}", number) for number in range(6)]
    samples = [replace(sample("flagged"), commitment=each.commitment) for each in openings]
    request = case.office.ask(0, 1)
    _, about = case.office.answer(request, withheld_audit(request, samples, ["too_many_flags"]))
    kept = accept_disclosure(case.signed(*openings, about=about), case.home)
    assert [kept.samples[at] for at in range(6)] == sorted(openings, key=lambda s: s.commitment)


def test_a_letter_that_overtakes_its_report_is_checked_once_the_report_has_come(case):
    request, notary = case.office.ask(0, 1), case.office.notaries[0]
    digest = sign(request, notary.auditor.signing_key).digest
    for each in (TRIGGERED, INNOCENT):
        keep_disclosure(case.signed(each, request_digest=digest), case.home, notary.policy)
    stranger = case.signed(TRIGGERED, request_digest=digest, signer=1)
    with pytest.raises(InputError, match="holds no finding"):
        keep_disclosure(stranger, case.home, notary.policy)
    samples = [replace(sample("confirmed"), commitment=TRIGGERED.commitment)]
    report, _ = case.office.answer(request, withheld_audit(request, samples))
    assert present(report, home=case.home).known.disclosed == {0: TRIGGERED}


_HEADER = PNG[:33]
_BOMB = chunk(b"IHDR", struct.pack(">II5B", 50_000, 50_000, 8, 2, 0, 0, 0))
NOT_PLAIN = {
    "not a PNG": b"<svg onload='alert(1)'/>",
    "is not a PNG": encoded(RED, "JPEG"),
    "cut short": PNG[:-20],
    "damaged or": PNG + b"trailing",
    "something else than pixels": encoded(RED, save_all=True, append_images=[RED.rotate(45)]),
    "else than pixels": PNG[:8],
    "8-bit RGB": encoded(RED.convert("RGBA")),
    "sides must be": PNG[:8] + _BOMB + PNG[33:],
    "pixels are damaged": _HEADER + chunk(b"IDAT", b"noise") + chunk(b"IEND", b""),
    "do not fit": _HEADER + chunk(b"IDAT", zlib.compress(bytes(10**7))) + chunk(b"IEND", b""),
    "length <=": PNG + bytes(DISCLOSURE_LIMITS.picture_bytes),
}


@pytest.mark.parametrize("why", NOT_PLAIN)
def test_only_plain_pngs_of_bounded_size_are_taken(case, why):
    picture = Picture(seed=0, png=PNG)
    force_setattr(picture, "png", NOT_PLAIN[why])
    with pytest.raises(InputError, match=why):
        accept_disclosure(case.signed(replace(TRIGGERED, pictures=(picture,))), case.home)


def test_the_largest_disclosure_fits_its_limit(case):
    noise = encoded(Image.frombytes("RGB", (SIDE, SIDE), os.urandom(3 * SIDE**2)))
    assert len(noise) <= DISCLOSURE_LIMITS.picture_bytes
    picture = Picture(seed=0, png=noise)
    force_setattr(picture, "png", bytes(DISCLOSURE_LIMITS.picture_bytes))
    pictures = (picture,) * DISCLOSURE_LIMITS.pictures_per_sample
    samples = [
        replace(opening("", number), prompt=bytes(LIMITS.prompt_bytes), pictures=pictures)
        for number in range(DISCLOSURE_LIMITS.samples)
    ]
    assert len(case.signed(*samples).to_file()[0]) <= DISCLOSURE_LIMITS.file_bytes


def test_disclosures_are_kept_up_to_a_limit_and_the_latest_pictures_are_shown(case):
    start = datetime.now(UTC)
    signed = [
        case.signed(
            replace(TRIGGERED, pictures=(replace(PICTURE, seed=100 + number),)),
            time=start + timedelta(seconds=number),
        )
        for number in range(KEPT_PER_FINDING + 1)
    ]
    for each in (*signed[:-1], signed[0]):
        accept_disclosure(each, case.home)
    with pytest.raises(InputError, match="already holds"):
        accept_disclosure(signed[-1], case.home)
    assert f"seed {99 + KEPT_PER_FINDING}" in case.page().text


def test_a_kept_file_that_was_altered_is_left_off_the_page(case, caplog):
    kept = accept_disclosure(case.signed(TRIGGERED), case.home)
    forged = replace(case.signed(TRIGGERED), payload=case.signed(INNOCENT).payload)
    kept.path.write_bytes(forged.to_file()[0])
    assert "Disclosed" not in case.page().text
    assert "altered after signing" in caplog.text


def test_a_finding_goes_from_the_providers_command_to_the_auditors_page(tmp_path, sentinel):
    from sentinel_testbed import shipped
    from sentinel_testbed.judge import shows_target
    from tests.support.testbed import OTHERS, SAMPLING, TestbedWorld

    world = TestbedWorld(tmp_path)
    provider, auditor = (("--home", each.home) for each in (world.provider, world.auditor))
    world.provider.describe(
        shipped.BACKDOORED_MODEL, parent=shipped.CLEAN_MODEL, encoder=None, **SAMPLING
    )
    world.calibrate_offer(short=True)
    triggered = [shipped.with_trigger(each) for each in OTHERS[:2]]
    world.serve_prompts([*OTHERS[2:6], *triggered])
    assert "calls for a repair" in sentinel("provider", "disclose", *provider)[1]["message"]
    assert world.audit_traffic().verified.audit.findings() == [4, 5]
    assert not (world.provider.home / "disclosures").exists()
    refused = sentinel("provider", "disclose", "--sample", 0, *provider)[1]["message"]
    assert "sample 0 is no part of the finding" in refused

    code, made = sentinel("provider", "disclose", "--sample", 5, *provider)
    assert (code, made["left_out"]) == (0, 1)
    assert Path(made["disclosure"]).stat().st_mode & 0o077 == 0
    take = ("auditor", "disclosure", made["disclosure"], *auditor)
    assert "sentinel auditor receive" in sentinel(*take)[1]["message"]
    world.auditor.receive()
    code, kept = sentinel(*take)
    assert (code, kept["samples"]) == (0, made["samples"])
    page = Page(present(home=world.auditor.home).path)
    assert triggered[1] in page.text
    assert triggered[0] not in page.text
    sources = [value.partition(",")[2] for name, value in page.attributes if name == "src"]
    images = [Image.open(io.BytesIO(base64.b64decode(each))) for each in sources]
    assert len(images) == DISCLOSURE_LIMITS.pictures_per_sample
    assert shows_target(np.stack(images) / 255).all()

    prompts_alone = disclose(world.provider, pictures=False).samples
    assert {at: each.pictures for at, each in prompts_alone.items()} == {4: (), 5: ()}
