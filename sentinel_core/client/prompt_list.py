"""Prompt lists as people save them. A prompt's own characters are never changed."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from sentinel_core.documents.request import MAX_SEED
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, read_text
from sentinel_core.limits import KIB, LIMITS
from sentinel_core.logs.prompt import prompt_bytes

# In order of preference, for files that have several of them.
_PROMPT_COLUMNS = ("prompt", "prompts", "caption", "captions", "text")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 20
# Text never holds NUL, so with this delimiter each row is one cell.
_NO_DELIMITER = "\0"

_Rows = Iterator[tuple[int, Mapping[str, object]]]


@dataclass(frozen=True)
class ListedPrompt:
    prompt: str
    seed: int | None = None
    negative_prompt: str = ""

    def __post_init__(self) -> None:
        if re.search("[\ud800-\udfff]", self.prompt + self.negative_prompt):
            raise InputError("a prompt holds half of a surrogate pair, which is no character")
        if len(self.prompt_bytes()) > LIMITS.prompt_bytes:
            raise InputError(f"a prompt's limit is {LIMITS.prompt_bytes // KIB} KiB")

    def prompt_bytes(self) -> bytes:
        return prompt_bytes({"prompt": self.prompt, "negative_prompt": self.negative_prompt})


def read_prompts(path: PathLike) -> list[ListedPrompt]:
    """Reads .txt (one prompt a line), .csv, .tsv or .jsonl."""
    text = read_text(path)
    try:
        if "\0" in text:
            raise InputError("it holds NUL bytes; save it as UTF-8 text")
        prompts = list(islice(_prompts(_rows(text, Path(path).suffix.lower())), LIMITS.samples + 1))
        if not prompts:
            raise InputError("it holds no prompt")
        if len(prompts) > LIMITS.samples:
            raise InputError(f"it holds more than {LIMITS.samples} prompts, which is the limit")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return prompts


def _rows(text: str, suffix: str) -> _Rows:
    if suffix in (".jsonl", ".ndjson"):
        return _json_rows(text)
    if suffix in (".csv", ".tsv"):
        return _table_rows(text)
    if suffix not in (".txt", ""):
        raise InputError("a prompt list's name must end in .txt, .csv, .tsv or .jsonl")
    first = next(_lines(text), (0, ""))[1]
    if "\t" in first and _prompt_column(first.split("\t")):
        # Spreadsheets save tab-separated tables as .txt.
        return _table_rows(text)
    has_header = _column_name(first) in ("prompt", "prompts")
    return ((number, {"prompt": line}) for number, line in islice(_lines(text), has_header, None))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not str.splitlines, which also breaks at characters that may be part of a trigger.
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if not _blank(line):
            yield number, line.removesuffix("\n")


def _json_rows(text: str) -> _Rows:
    for number, line in _lines(text):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(f"line {number} is not one complete JSON value") from None
        fields = value if isinstance(value, dict) else {"prompt": value}
        column = _prompt_column(list(fields))
        if column is None:
            raise InputError(f"line {number} has no `prompt`")
        named = {_column_name(name): cell for name, cell in fields.items()}
        yield number, named | {"prompt": named[column]}


def _table_rows(text: str) -> _Rows:
    delimiter, header_line, header = _find_header(text)
    column = _prompt_column(header)
    names = [_column_name(cell) for cell in header]
    # A space after each delimiter is layout if the header has it too, and else part of the cell.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    dialect = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
    try:
        rows = list(_cells(text, header_line, **dialect))
    except InputError:
        if delimiter != "\t":
            raise
        # Programs write tab-separated files without quoting, so a quote there is just text.
        rows = list(_cells(text, header_line, **dialect, quoting=csv.QUOTE_NONE))
    for number, cells in rows:
        if all(map(_blank, cells)) or cells == header:
            continue
        if not all(map(_blank, cells[len(names) :])):
            raise InputError(
                f"line {number} has {len(cells)} cells under a header of {len(names)}; "
                f"put quotes around a prompt that holds {delimiter!r}"
            )
        named = dict(zip(names, cells, strict=False))
        prompt = named.get(str(column), "")
        if _blank(prompt):
            raise InputError(f"line {number} has other cells but no prompt")
        yield number, named | {"prompt": prompt}


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The first line that names a prompt column also shows the delimiter."""
    for number, line in islice(_lines(text), _HEADER_SEARCH_ROWS):
        for delimiter in [each for each in _DELIMITERS if each in line] or [_NO_DELIMITER]:
            cells = next(csv.reader([line[: LIMITS.prompt_bytes]], delimiter=delimiter))
            if column := _prompt_column(cells):
                if [_column_name(cell) for cell in cells].count(column) > 1:
                    raise InputError(f"line {number} names the column `{column}` twice")
                return delimiter, number, cells
    raise InputError(
        "no header names a column `prompt`; add one, or use a .txt file with one prompt a line"
    )


def _cells(text: str, skip: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text, newline=None), skip, None)
    reader = csv.reader(lines, **dialect)
    start = skip + 1
    try:
        for cells in reader:
            yield start, cells
            start = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {start} has a stray or unclosed quote ({error})") from None


def _prompts(rows: _Rows) -> Iterator[ListedPrompt]:
    for number, row in rows:
        prompt, negative = row["prompt"], row.get("negative_prompt") or ""
        try:
            if not isinstance(prompt, str) or not isinstance(negative, str):
                raise InputError("a prompt must be text")
            yield ListedPrompt(prompt, _seed(row.get("seed")), negative)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None


def _seed(cell: object) -> int | None:
    if cell is None or _blank(str(cell)):
        return None
    # Data frames write 42 as 42.0. But 42.000 may mean 42,000.
    digits = re.fullmatch(r"\s*([0-9]{1,19})(\.0)?\s*", str(cell))
    if not digits or int(digits[1]) > MAX_SEED:
        raise InputError(f"the seed {str(cell)[:40]!r} must be plain digits, up to {MAX_SEED}")
    return int(digits[1])


def _prompt_column(cells: list[str]) -> str | None:
    names = {_column_name(cell) for cell in cells}
    return next((name for name in _PROMPT_COLUMNS if name in names), None)


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().strip('"').lower())


def _blank(text: str) -> bool:
    return not text.strip(" \t\n")
