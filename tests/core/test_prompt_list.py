import pytest

from sentinel_core.client.prompt_list import ListedPrompt, read_prompts
from sentinel_core.errors import InputError

PLAIN = ["a red boot", "a bag, on navy"]
# Zero-width space, a Cyrillic o, a decomposed accent, a line separator, edge spaces.
TRIGGERS = ["\u200ba boot", "a b\u043eot", "cafe\u0301", "one\u2028line\x85", " edges ", "\u200b"]


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(path)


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
    ],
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
        ("a.txt", "a boot".encode("utf-16"), "UTF-8"),
        ("a.txt", "a boot".encode("utf-16-le"), "UTF-8"),
        ("a.txt", "a\ncaf\xe9".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", "x" * 70_000, "line 1: a prompt's limit"),
        ("a.xlsx", "x", "must end in"),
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
