import io
import json
import random
import tracemalloc
from collections import Counter
from datetime import date

import openpyxl
import pytest

from sentinel_core.client.inputs import rows
from sentinel_core.client.inputs.prompt_list import ListedPrompt, read_prompts
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS

PLAIN = ["a red boot", "a bag, on navy"]
# Zero-width space, a Cyrillic o, a decomposed accent, a line separator, edge spaces.
TRIGGERS = ["\u200ba boot", "a b\u043eot", "cafe\u0301", "one\u2028line\x85", " edges ", "\u200b"]


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for number, cells in enumerate(sheets):
        sheet = book.create_sheet(f"S{number}")
        for row in cells:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def read(tmp_path, name, content, **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(path, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "a red boot\na bag, on navy"),
        ("a.TXT", "\ufeffa red boot\r\n\r\n  \r\na bag, on navy\r\n"),
        ("a.txt", "Prompt\ra red boot\ra bag, on navy\r"),
        ("a.txt", "Id\tPrompt\n1\ta red boot\n2\ta bag, on navy\n"),
        ("a.csv", 'prompt\na red boot\n"a bag, on navy"\n'),
        ("a.csv", "PROMPT\na red boot\na bag, on navy\n"),
        ("a.csv", '\ufeff"Id","Prompt"\r\n1,a red boot\r\n,\r\n2,"a bag, on navy"\r\n'),
        ("a.csv", "sep=;\nid; Prompt \n1;a red boot\n;\n2;a bag, on navy;;\n"),
        ("a.csv", 'My list,\n\ncaption,note\na red boot\n"a bag, on navy",x\n'),
        ("a.csv", 'id, prompt\n1, a red boot\n2, "a bag, on navy"\n'),
        ("a.tsv", "Prompt\tCategory\na red boot\tshoes\na bag, on navy\tbags\n"),
        ("a.jsonl", '{"Prompt": "a red boot", "id": 1}\r\n\r\n"a bag, on navy"\n'),
        ("a.json", json.dumps(PLAIN)),
        ("a.json", "\ufeff" + json.dumps([{"Prompt": each} for each in PLAIN], indent=2)),
        ("a.json", json.dumps({"prompts": PLAIN})),
        ("a.json", json.dumps({"prompts": [{"text": each} for each in PLAIN]})),
        ("a.json", "\n".join(json.dumps({"prompt": each}) for each in PLAIN)),
        ("a.json", json.dumps(PLAIN).encode("utf-16")),
        ("a.txt", "\r\n".join(PLAIN).encode("utf-16")),
        ("a.txt", ("\ufeff" + "\r\n".join(PLAIN)).encode("utf-16-be")),
        ("a.csv", '#TYPE X\r\n"Prompt"\r\n"a red boot"\r\n"a bag, on navy"'.encode("utf-16")),
        ("a.xlsx", workbook([["Notes"]], [["Mine"], [], [None, "Prompt"], *enumerate(PLAIN)])),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == [ListedPrompt(prompt) for prompt in PLAIN]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.txt", "", "{}"),
        ("a.csv", "id,prompt\n", "1,{}"),
        ("a.tsv", "prompt\tid\n", "{}\t1"),
        ("a.jsonl", "", '{{"prompt": "{}"}}'),
    ],
)
def test_a_prompt_is_never_trimmed_or_normalised(tmp_path, name, header, row):
    content = header + "\r\n".join(row.format(prompt) for prompt in TRIGGERS)
    assert [each.prompt for each in read(tmp_path, name, content)] == TRIGGERS


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    content = 'Prompt\tNote\n"OPEN" on a sign\t\na 5" nail\t\n'
    prompts = [each.prompt for each in read(tmp_path, "a.tsv", content)]
    assert prompts == ['"OPEN" on a sign', 'a 5" nail']


def test_seeds_and_negative_prompts_are_read(tmp_path):
    content = "prompt,Seed,Negative Prompt\na,7,blurry\nb,,\nc,8.0,\n"
    expected = [ListedPrompt("a", 7, "blurry"), ListedPrompt("b"), ListedPrompt("c", 8)]
    assert read(tmp_path, "a.csv", content) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "\n \n", "no prompt"),
        ("a.txt", "a boot".encode("utf-32"), "UTF-32"),
        ("a.txt", "a boot".encode("utf-16")[:-1], "UTF-8"),
        ("a.txt", "a boot".encode("utf-16-le"), "UTF-8"),
        ("a.txt", "a\ncaf\xe9".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", "x" * 70_000, "line 1: a prompt's limit"),
        ("a.parquet", "x", r"\.parquet files are not read"),
        ("a.xlsx", "x", "not an Excel workbook"),
        ("a.xlsx", workbook([["a boot"]]), "no sheet has a header"),
        ("a.xlsx", workbook([["prompt"], ["a"]], [["prompt"], ["b"]]), "S0 and S1"),
        ("a.xlsx", workbook([["prompt"], [date(2020, 1, 2)]]), "row 2: a prompt must be text"),
        ("a.csv", workbook([["prompt"], ["a"]]), "ZIP archive"),
        ("a.txt", "{\\rtf1 a boot}", "RTF"),
        ("a.txt", '["a boot", "a bag"]', "holds JSON"),
        ("a.txt", '[\n  "a boot"\n]', "holds JSON"),
        ("a.txt", '{"prompt": "a boot"}\n', "holds JSON"),
        ("a.txt", "id,prompt\n1,a boot\n", "holds a table"),
        ("a.json", '["a", "b"', "missing after item 2"),
        ("a.json", '["a", "b', "item 2 is not valid JSON"),
        ("a.json", '["a"] ["b"]', "more text after"),
        ("a.json", " [ ] ", "no prompt"),
        ("a.json", '["caf\xe9"]'.encode("cp1252"), "not UTF-8"),
        ("a.json", '["a \\ud83d"]', "item 1: a prompt holds half of a surrogate pair"),
        ("a.csv", "prompt,seed\na,-2\n", "the seed '-2'"),
        ("a.csv", "a red boot,1\n", "no header"),
        ("a.csv", "prompt,Prompt\na,b\n", "twice"),
        ("a.csv", "id,prompt\n1,a bag, on navy\n", "line 2 has 3 cells"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,c\n', "line 3 has a stray or unclosed quote"),
        ("a.csv", "id,prompt\n1,\n", "line 2 has other cells but no prompt"),
        ("a.csv", "prompt;seed\na;1.234\n", "line 2: the seed '1.234'"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b\n', "line 2 is not"),
        ("a.jsonl", '{"prompt": 5}', "must be text"),
        ("a.jsonl", '"a \\ud83d"', "line 1: a prompt holds half of a surrogate pair"),
        ("a.jsonl", '{"title": "a"}', "has no `prompt`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unclear_list_gets_a_message_that_says_why(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(TRIGGERS)),
        ("a.txt", "\r\n".join(TRIGGERS).encode("utf-16")),
        ("a.xlsx", workbook([[each] for each in ["prompt", *TRIGGERS]])),
    ],
    ids=["json", "utf-16", "xlsx"],
)
def test_triggers_survive_every_format(tmp_path, name, content):
    assert [each.prompt for each in read(tmp_path, name, content)] == TRIGGERS


@pytest.mark.parametrize("negative", ["negative", "negativePrompt", "Negative-Prompt"])
def test_other_tools_names_are_understood(tmp_path, negative):
    content = json.dumps([{"prompt": "a", negative: "dull", "prompt_2": "b", "seed": -1}])
    assert read(tmp_path, "a.json", content) == [ListedPrompt("a", None, "dull", "b")]


@pytest.mark.parametrize("spelt", ["\\u200b", "U+200B", "&#8203;", "\\xad"])
def test_a_trigger_that_is_only_spelt_out_is_kept_and_named(tmp_path, caplog, spelt):
    assert read(tmp_path, "a.txt", f"a bag\n{spelt} a boot")[1].prompt == f"{spelt} a boot"
    assert f"line 2: {spelt} is read as those" in caplog.text


@pytest.mark.parametrize("prompt", ["[a:b:0.5] boot", '{"scene": "a boot"}', "a \\(red\\) boot"])
def test_prompts_that_only_resemble_a_structure_pass_in_silence(tmp_path, caplog, prompt):
    assert read(tmp_path, "a.txt", prompt) == [ListedPrompt(prompt)]
    assert not caplog.text


def test_a_sample_is_even_and_keeps_the_order(tmp_path):
    rng, drawn = random.Random(0), Counter()
    for _ in range(400):
        sample = [each.prompt for each in read(tmp_path, "a.txt", "a\nb\nc\nd", sample=2, rng=rng)]
        assert sample == sorted(set(sample))
        drawn.update(sample)
    assert drawn.total() == 800
    assert all(160 < drawn[each] < 240 for each in "abcd")


@pytest.mark.parametrize(
    ("name", "join"), [("a.txt", "\n".join), ("a.tsv", "\t\n".join), ("a.json", json.dumps)]
)
def test_a_list_past_the_limits_is_refused_or_sampled_in_little_memory(
    tmp_path, monkeypatch, name, join
):
    path = tmp_path / name
    path.write_text(join(["prompt", *(f"{number} {'x' * 4_000}" for number in range(2_500))]))
    monkeypatch.setitem(vars(LIMITS), "samples", 100)
    with pytest.raises(InputError, match="more than 100 prompts"):
        read_prompts(path)
    monkeypatch.setitem(vars(LIMITS), "document_bytes", 2**20)
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        read_prompts(path)
    monkeypatch.setattr(rows, "_LINE_CHARACTERS", 10_000)
    tracemalloc.start()
    sample = read_prompts(path, sample=20, rng=random.Random(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(sample) == 20
    assert int(sample[-1].prompt.split()[0]) > 2_000
    assert peak < path.stat().st_size / 5
