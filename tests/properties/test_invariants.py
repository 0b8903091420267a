"""What must hold for every input, on examples that are the same in each run."""

import csv
import html
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from auditor_client.ledger import AuditorLedger
from auditor_client.reports.export import as_text
from auditor_client.reports.page.render import render_page
from provider_client.spool.file import Entry, Label, OpenEntry, file_content
from sentinel_core.client.inputs.prompt_list import ListedPrompt, read_prompts
from sentinel_core.client.text import is_invisible
from sentinel_core.crypto import stream
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.request import MAX_SEED, Finding, Suspicion
from sentinel_core.encoding import encode
from sentinel_core.errors import DamagedFileError, SentinelError
from sentinel_core.logs.log import Extent
from sentinel_core.logs.prompt import prompt_bytes, prompt_texts
from sentinel_core.verify.report import verify_bundle
from tests.support.logs import make_logs, profile_of
from tests.support.reports import MODEL, Notary, audit_of, sample

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
KEY = bytes(32)
AWKWARD = st.sampled_from("\"',;\t\n =+-@<>&\u200b\u202e\u2028\ufeff\ufe0f\u043e")
texts = st.text(AWKWARD | st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=12)
prompts = texts.filter(lambda text: text.strip(" \t\n"))
marks = st.sampled_from(["clean", "flagged", "unchecked", "awaited", "confirmed", "dismissed"])


@pytest.fixture(scope="module")
def notary(tmp_path_factory):
    return Notary(tmp_path_factory.mktemp("auditor"))


TEXT_NAMES = st.sampled_from(["prompt", "negative_prompt", "prompt_2", "negative_prompt_3"])


def flagging(notary, prompt):
    request = notary.challenge([prompt])
    bundle = notary.bundle(request, audit_of(request, [sample("confirmed")]))
    return verify_bundle(bundle, notary.policy)


def flipped(data, draw):
    at = draw(st.integers(0, len(data) - 1))
    return data[:at] + bytes([data[at] ^ 1 << draw(st.integers(0, 7))]) + data[at + 1 :]


@seeded
@given(
    st.lists(
        st.builds(ListedPrompt, prompts, st.integers(0, MAX_SEED), texts), min_size=1, max_size=3
    ),
    st.sampled_from([",", ";", "\t", None]),
)
def test_a_saved_prompt_comes_back_character_for_character(notary, listed, delimiter):
    rows = [vars(each) for each in listed]
    content = io.StringIO()
    if delimiter:
        table = csv.DictWriter(content, rows[0], delimiter=delimiter)
        table.writeheader()
        table.writerows(rows)
    else:
        content.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    path = notary.home / ("prompts.csv" if delimiter else "prompts.jsonl")
    path.write_bytes(content.getvalue().encode())
    assert read_prompts(path) == listed


@seeded
@given(st.dictionaries(TEXT_NAMES, st.text(st.characters(exclude_categories=["Cs"]), min_size=1)))
def test_a_commitment_s_prompt_keeps_all_its_texts(named):
    assert prompt_texts(prompt_bytes(named)) == named


@seeded
@given(prompts)
def test_a_prompt_can_be_read_back_from_the_page_and_none_of_it_is_unseen(notary, prompt):
    page = render_page(flagging(notary, prompt), "report.json", None)
    cell = page.rpartition("<bdi>")[2].partition("</bdi>")[0]
    assert not any(map(is_invisible, cell))
    parts = re.split(r'<mark title="[^"<]*">[^<]*<code>U\+(\w+)</code></mark>', cell)
    assert "<" not in "".join(parts)
    read = [chr(int(each, 16)) if i % 2 else html.unescape(each) for i, each in enumerate(parts)]
    assert "".join(read) == prompt


@seeded
@given(texts)
def test_no_part_of_an_exported_text_starts_a_formula(text):
    for part in as_text(text).split(";"):
        assert not part.lstrip(' "').startswith(("=", "+", "-", "@", "\t", "\r"))


def test_no_character_that_unicode_calls_ignorable_stays_unseen():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    ignorable = regex.findall(r"\p{Default_Ignorable_Code_Point}", everything)
    assert len(ignorable) > 4000
    assert all(map(is_invisible, ignorable))


@seeded
@given(st.lists(marks | st.just("clean"), max_size=30), st.integers(0, 3), st.floats(0.01, 1))
def test_what_is_unchecked_or_unsettled_is_never_clean(notary, found, unsent, required):
    asked = len(found) + unsent
    request = notary.traffic(samples=asked or None, min_coverage=required)
    verdict = audit_of(request, list(map(sample, found))).verdict
    checked = len(found) - found.count("unchecked")
    assert (verdict == "suspect") == ("confirmed" in found)
    if verdict == "clean":
        assert "awaited" not in found
        assert checked / asked >= required


@seeded
@given(st.data())
def test_a_changed_bit_never_changes_what_a_report_is_verified_to_say(notary, data):
    verified = flagging(notary, "a boot")
    changed = flipped(encode(verified.bundle), data.draw)
    try:
        found = verify_bundle(Bundle.parse(changed, "it"), notary.policy)
    except SentinelError:
        return
    assert (found.report, found.request) == (verified.report, verified.request)


@settings(seeded, max_examples=8)
@given(st.permutations(range(5)))
def test_the_order_in_which_reports_arrive_does_not_change_the_ledger(notary, order):
    request = notary.traffic()
    audit = notary.audit(request, [sample("awaited")])
    finding = Finding(audit[1].report.request_digest, (Suspicion(MODEL, 0, True),))
    reaudit = notary.request("reaudit", finding=finding, samples=1, model_digest="a" * 64)
    disputed = notary.traffic()
    reports = [
        audit,
        notary.audit(request, [sample("confirmed")], earlier=audit[1]),
        notary.audit(reaudit, [sample()]),
        notary.audit(disputed, [sample()]),
        notary.audit(disputed, [replace(sample("flagged"), log_digest="b" * 64)]),
    ]
    with tempfile.TemporaryDirectory() as home:
        ledger = AuditorLedger(Path(home))
        for path, verified in (reports[index] for index in order):
            ledger.add_report(verified, Path(home, path.name))
        states = [each.state for each in ledger.standings(request.issued)]
    assert states == ["closed", "clean", "conflict"]


@seeded
@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from([1, 100, 500_000])), max_size=6), st.data()
)
def test_a_stream_arrives_whole_or_not_at_all(sizes, data):
    contents = [bytes([number]) * size for number, (_, size) in enumerate(sizes)]
    pairs = zip(sizes, contents, strict=True)
    parts = [stream.Segment.of(content) if sealed else content for (sealed, _), content in pairs]
    frames = list(stream.to_frames(KEY, parts))

    def received():
        return b"".join(map(bytes, stream.from_frames(KEY, frames)))

    assert received() == b"".join(contents)
    at = data.draw(st.integers(0, len(frames) - 1))
    match data.draw(st.sampled_from(["drop", "repeat", "flip"])):
        case "drop":
            del frames[at]
        case "repeat":
            frames.insert(at, frames[at])
        case _ if frames[at].segments:
            frames[at].segments[-1] = flipped(frames[at].segments[-1], data.draw)
        case _:
            frames[at].chunk = flipped(frames[at].chunk, data.draw)
    with pytest.raises(SentinelError):
        received()


@seeded
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
    st.integers(1, 4),
    st.data(),
)
def test_a_spooled_log_comes_back_exactly_or_counts_as_damaged(shape, dtype, calls, data):
    profile = profile_of(steps=6, shape=shape, dtype=dtype)
    (log,) = make_logs(1, 0, profile)
    content = b"".join(file_content(Entry(Label(MODEL, profile, b"", None), log), KEY, b""))

    def read(content):
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(content)
            file.seek(0)
            return OpenEntry(file, KEY, b"", DamagedFileError()).log(Extent(calls, sample=True))

    assert np.array_equal(read(content).prediction, log.prediction[:calls])
    assert np.array_equal(read(content).sample, log.sample[:calls])
    for damaged in (
        flipped(content, data.draw),
        content[: data.draw(st.integers(0, len(content) - 1))],
    ):
        with pytest.raises(DamagedFileError):
            read(damaged)
