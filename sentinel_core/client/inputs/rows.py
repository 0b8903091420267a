"""Rows of a list of prompts or requests, read one at a time from a file as people save it."""

import codecs
import csv
import io
import json
import logging
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from sentinel_core.errors import InputError
from sentinel_core.files import PathLike
from sentinel_core.limits import GIB, LIMITS, MIB

logger = logging.getLogger("sentinel_core")
# Where it stands, such as "line 3", and its cells by `column_name`. Each has a `prompt`.
Row = tuple[str, dict[str, Any]]

# In order of preference, for files that have several of them.
_PROMPT_COLUMNS = ("prompt", "prompts", "positiveprompt", "caption", "captions", "text")
_SYNONYMS = {"negative": "negativeprompt", "negativeprompts": "negativeprompt"}
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 20
_LINE_CHARACTERS = 4 * MIB
_UNPACKED_BYTES = GIB
_NOT_SPACE = re.compile(r"[^ \t\n]")
# Text never holds NUL, so with this delimiter each row is one cell.
_NO_DELIMITER = "\0"
_KINDS = ".txt, .csv, .tsv, .json, .jsonl or .xlsx"
_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive, such as an .xlsx, .ods or .docx file",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "an RTF file",
    b"PAR1\x15": "a Parquet file",
    b"\x1f\x8b": "a gzip file",
    b"SQLite format 3\0": "an SQLite database",
    codecs.BOM_UTF32_LE: "UTF-32 text",
    codecs.BOM_UTF32_BE: "UTF-32 text",
}


def read_rows(path: PathLike, *, any_length: bool) -> Iterator[Row]:
    """Its errors do not name the file."""
    suffix = Path(path).suffix.lower()
    if suffix not in ("", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx"):
        raise InputError(f"{suffix} files are not read; the name must end in {_KINDS}")
    try:
        with Path(path).open("rb") as opened:
            # A pipe can be read only once.
            file = opened if opened.seekable() else io.BytesIO(opened.read(_UNPACKED_BYTES + 1))
            size = file.seek(0, io.SEEK_END)
            if not any_length and size > LIMITS.document_bytes:
                raise InputError(f"it is over the limit of {LIMITS.document_bytes // MIB} MiB")
            if file is not opened and size > _UNPACKED_BYTES:
                raise InputError(f"a pipe's limit is {_UNPACKED_BYTES // GIB} GiB; use a file")
            if suffix == ".xlsx":
                yield from _sheet_rows(file)
                return
            with _as_text(file) as text:
                if suffix == ".json":
                    yield from _array_rows(text)
                elif suffix in (".jsonl", ".ndjson"):
                    yield from _json_rows(text)
                elif suffix in (".csv", ".tsv") or _is_table(text, path):
                    yield from _table_rows(text, any_length)
                else:
                    yield from _plain_rows(text)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except UnicodeError:
        raise InputError(
            "its byte order mark does not match its content; save it as UTF-8"
        ) from None


def column_name(cell: object) -> str:
    """Without case or separators, so that negativePrompt is `Negative prompt`."""
    name = re.sub(r"[\s_-]+", "", str(cell).strip().strip('"').lower())
    return _SYNONYMS.get(name, name)


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip(" \t\n"))


def _as_text(file: BinaryIO) -> TextIO:
    """No code page is guessed, since a wrong guess would change a trigger."""
    _refuse_other_formats(file)
    is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    return io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", "surrogateescape")


def _refuse_other_formats(file: BinaryIO) -> None:
    file.seek(0)
    start = file.read(16)
    file.seek(0)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise InputError(f"it is {kind}; save it as UTF-8 or a workbook, named {_KINDS}")


def _all_lines(text: TextIO) -> Iterator[str]:
    # Not str.splitlines, which also breaks at characters that may be part of a trigger.
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, _LINE_CHARACTERS), ""), start=1):
        if len(line) == _LINE_CHARACTERS:
            raise InputError(f"line {number} is over the limit of {_LINE_CHARACTERS} characters")
        yield _checked(line, f"line {number}:")


def _checked(text: str, place: str) -> str:
    if "\0" in text:
        raise InputError("it holds NUL bytes; save it as UTF-8 text")
    if not text.isascii() and re.search("[\udc80-\udcff]", text):
        raise InputError(f"{place} not UTF-8 text; save the file as UTF-8")
    return text


def _lines(text: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(_all_lines(text), start=1):
        if not is_blank(line):
            yield number, line.removesuffix("\n")


def _is_table(text: TextIO, path: PathLike) -> bool:
    """Spreadsheets save tab-separated tables as .txt. Any other structure is a mistake."""
    first = next(_lines(text), (0, ""))[1]
    if "\t" in first and _prompt_column(first.split("\t")):
        return True
    if first.strip() in ("[", "{") or _holds_json_prompts(first):
        raise InputError("it holds JSON, not one prompt a line; name it .json or .jsonl")
    cells = re.split(f"[{_DELIMITERS}]", first)
    column = _prompt_column(cells) if len(cells) > 1 else None
    if column and "prompt" in column:
        raise InputError("it holds a table, not one prompt a line; name it .csv")
    # "text, logo" is a fair prompt too.
    if column or "\t" in first.strip():
        logger.warning("%s looks like a table, but each whole line is read as one prompt", path)
    return False


def _holds_json_prompts(line: str) -> bool:
    """Some models take JSON as their prompt, so an object alone is not enough."""
    if re.match(r'\s*\[\s*(\{\s*)?"[^"]*"\s*[,:\]]', line):
        return True
    with suppress(ValueError, RecursionError):
        value = json.loads(line)
        return isinstance(value, dict) and _prompt_column(value) is not None
    return False


def _plain_rows(text: TextIO) -> Iterator[Row]:
    for position, (number, line) in enumerate(_lines(text)):
        if position or column_name(line) not in ("prompt", "prompts"):
            yield f"line {number}", {"prompt": line}


def _json_rows(text: TextIO) -> Iterator[Row]:
    for number, line in _lines(text):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(
                f"line {number} is not one complete JSON value; an array belongs in a .json file"
            ) from None
        yield from _value_rows(f"line {number}", value)


def _array_rows(text: TextIO) -> Iterator[Row]:
    """Decodes item by item. Streaming libraries alter a text with half of a surrogate pair."""
    decoder, held, position, number = json.JSONDecoder(), "", 0, 0
    closing_bracket = ""

    def next_character() -> str:
        nonlocal held, position
        while True:
            if len(held) - position < _LINE_CHARACTERS and (more := text.read(_LINE_CHARACTERS)):
                held, position = held[position:] + _checked(more, "it is"), 0
            found = _NOT_SPACE.search(held, position)
            if position == (position := found.start() if found else len(held)):
                return held[position : position + 1]

    if next_character() == "[":
        closing_bracket, position = "]", position + 1
    while (character := next_character()) != closing_bracket:
        number += 1
        if closing_bracket and number > 1:
            if character != ",":
                raise InputError(f"a comma or the closing ] is missing after item {number - 1}")
            position += 1
            next_character()
        try:
            value, position = decoder.raw_decode(held, position)
        except (ValueError, RecursionError):
            raise InputError(
                f"item {number} is not valid JSON, or is over {_LINE_CHARACTERS} characters"
            ) from None
        yield from _value_rows(f"item {number}", value)
    position += len(closing_bracket)
    if next_character():
        raise InputError("there is more text after the array's closing ]")


def _value_rows(place: str, value: object) -> Iterator[Row]:
    fields = value if isinstance(value, dict) else {"prompt": value}
    column = _prompt_column(fields)
    if column is None:
        raise InputError(f"{place} has no `prompt`")
    named = {column_name(name): cell for name, cell in fields.items()}
    # An object around the list, or a server's request for several prompts.
    given = named[column]
    for prompt in given if isinstance(given, list) else [given]:
        if isinstance(prompt, dict) and isinstance(given, list):
            yield from _value_rows(place, prompt)
        else:
            yield place, named | {"prompt": prompt}


def _table_rows(text: TextIO, any_length: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LINE_CHARACTERS))
    delimiter, header_line, header = _find_header(text)
    # A space after each delimiter is layout if the header has it too, and else part of the cell.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
    if delimiter == "\t":
        most = None if any_length else LIMITS.samples + 1
        try:
            for _ in islice(_cells(text, header_line, **dialect), most):
                pass
        except InputError:
            # Programs write tab-separated files without quoting, so a quote there is just text.
            dialect["quoting"] = csv.QUOTE_NONE
    advice = f"put quotes around a prompt that holds {delimiter!r}"
    return _named_rows(header, _cells(text, header_line, **dialect), advice)


def _find_header(text: TextIO) -> tuple[str, int, list[str]]:
    """The first line that names a prompt column also shows the delimiter."""
    for number, line in islice(_lines(text), _HEADER_SEARCH_ROWS):
        for delimiter in [each for each in _DELIMITERS if each in line] or [_NO_DELIMITER]:
            cells = next(csv.reader([line[: LIMITS.prompt_bytes]], delimiter=delimiter))
            if _prompt_column(cells):
                return delimiter, number, cells
    raise InputError(
        "no header names a column `prompt`; add one, or use a .txt file with one prompt a line"
    )


def _cells(text: TextIO, skip: int, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(islice(_all_lines(text), skip, None), **dialect)
    start = skip + 1
    try:
        for cells in reader:
            yield f"line {start}", cells
            start = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {start} has a stray or unclosed quote ({error})") from None


def _sheet_rows(file: BinaryIO) -> Iterator[Row]:
    import openpyxl

    if not zipfile.is_zipfile(file):
        _refuse_other_formats(file)
        raise InputError("it is not an Excel workbook; if it is text, name it .csv or .txt")
    try:
        if sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > _UNPACKED_BYTES:
            raise InputError(f"it unpacks to over {_UNPACKED_BYTES // GIB} GiB; save it as .csv")
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
            tables = {}
            for sheet in workbook.worksheets:
                rows = _sheet_cells(sheet)
                filled = (cells for _, cells in rows if not all(map(is_blank, cells)))
                headers = filter(_prompt_column, islice(filled, _HEADER_SEARCH_ROWS))
                if header := next(headers, None):
                    tables[sheet.title] = header, rows
            if not tables:
                raise InputError("no sheet has a header that names a column `prompt`; add one")
            if len(tables) > 1:
                raise InputError(f"the sheets {' and '.join(tables)} each have prompts; keep one")
            yield from _named_rows(*tables.popitem()[1], "give each column a name")
    except InputError:
        raise
    except Exception as error:
        # The library passes on whatever its ZIP and XML readers raise.
        raise InputError(f"it is not a readable Excel workbook ({str(error)[:80]})") from None


def _sheet_cells(sheet: Any) -> Iterator[tuple[str, list[Any]]]:
    from openpyxl.utils.escape import unescape

    # Some programs state a smaller size than the sheet has.
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        texts = [str(each) if type(each) is int else each for each in cells]
        yield f"row {number}", [unescape(t) if isinstance(t, str) else t for t in texts]


def _named_rows(
    header: Sequence[Any], rows: Iterable[tuple[str, list[Any]]], advice: str
) -> Iterator[Row]:
    column, names = str(_prompt_column(header)), [column_name(cell) for cell in header]
    for name in (column, "negativeprompt", "prompt2", "seed", "model", "loras"):
        if names.count(name) > 1:
            raise InputError(f"the header names the column `{header[names.index(name)]}` twice")
    for place, cells in rows:
        if all(map(is_blank, cells)) or cells == header:
            continue
        if not all(map(is_blank, cells[len(names) :])):
            raise InputError(
                f"{place} has {len(cells)} cells under a header of {len(names)}; {advice}"
            )
        named = dict(zip(names, cells, strict=False))
        yield place, named | {"prompt": None if is_blank(named.get(column)) else named[column]}


def _prompt_column(cells: Iterable[object]) -> str | None:
    names = set(map(column_name, cells))
    return next((name for name in _PROMPT_COLUMNS if name in names), None)
