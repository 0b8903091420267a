"""Prompt lists as people save them. A prompt's own characters are never changed."""

import logging
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sentinel_core.client.inputs.rows import is_blank, read_rows
from sentinel_core.documents.request import MAX_SEED
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike
from sentinel_core.limits import KIB, LIMITS
from sentinel_core.logs.prompt import prompt_bytes

logger = logging.getLogger("sentinel_core")
# How programming languages, HTML and the Unicode charts spell a character.
_ESCAPE = re.compile(
    r"\\(u[0-9a-f]{4,8}|[ux]\{[0-9a-f]+\}|x[0-9a-f]{2}|N\{[^}]+\})|`u\{[0-9a-f]+\}"
    r"|\bU\+[0-9a-f]{4,6}\b|&#(x[0-9a-f]+|[0-9]+);|&(zwn?j|ZeroWidthSpace|nbsp|shy);",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ListedPrompt:
    prompt: str
    seed: int | None = None
    negative_prompt: str = ""
    prompt_2: str = ""

    def __post_init__(self) -> None:
        if re.search("[\ud800-\udfff]", self.prompt + self.negative_prompt + self.prompt_2):
            raise InputError("a prompt holds half of a surrogate pair, which is no character")
        if len(self.prompt_bytes()) > LIMITS.prompt_bytes:
            raise InputError(f"a prompt's limit is {LIMITS.prompt_bytes // KIB} KiB")

    def prompt_bytes(self) -> bytes:
        names = ("prompt", "negative_prompt", "prompt_2")
        return prompt_bytes({name: getattr(self, name) for name in names})


def read_prompts(
    path: PathLike, sample: int | None = None, rng: random.Random | None = None
) -> list[ListedPrompt]:
    """Reads .txt (one prompt a line), .csv, .tsv, .json, .jsonl or .xlsx.

    With `sample`, the list may have any length, and at most that many of its prompts are drawn at
    random and returned in their order.
    """
    if sample is not None and not 1 <= sample <= LIMITS.samples:
        raise InputError(f"a request takes from 1 to {LIMITS.samples} samples, not {sample}")
    try:
        listed = _prompts(path, any_length=sample is not None)
        if sample is None:
            prompts = list(islice(listed, LIMITS.samples + 1))
        else:
            prompts = _drawn(listed, sample, rng or random.SystemRandom())
        if not prompts:
            raise InputError("it holds no prompt")
        if len(prompts) > LIMITS.samples:
            raise InputError(
                f"it holds more than {LIMITS.samples} prompts, which is the limit; "
                "ask for a sample of them"
            )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return prompts


def texts_of(row: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """The row's texts for these pipeline arguments, without the empty ones."""
    cells = {name: row.get(name.replace("_", "")) for name in names}
    # Data frames write an empty cell as NaN, which alone differs from itself.
    texts = {name: cell for name, cell in cells.items() if cell not in (None, "") and cell == cell}
    if not all(isinstance(each, str) for each in texts.values()):
        raise InputError("a prompt must be text")
    return texts


def seed_of(cell: object) -> int | None:
    """None stands for any seed, and so does -1 in most image tools."""
    if is_blank(cell) or re.fullmatch(r"\s*(-1(\.0)?|nan)\s*", str(cell).lower()):
        return None
    # Data frames write 42 as 42.0. But 42.000 may mean 42,000.
    digits = re.fullmatch(r"\s*([0-9]{1,19})(\.0)?\s*", str(cell))
    if not digits or int(digits[1]) > MAX_SEED:
        raise InputError(
            f"the seed {str(cell)[:40]!r} must be plain digits, up to {MAX_SEED}, or -1 for any"
        )
    return int(digits[1])


def _prompts(path: PathLike, *, any_length: bool) -> Iterator[ListedPrompt]:
    warned = False
    for place, row in read_rows(path, any_length=any_length):
        if row["prompt"] is None:
            raise InputError(f"{place} has other cells but no prompt")
        try:
            texts = {"prompt": ""} | texts_of(row, ("prompt", "negative_prompt", "prompt_2"))
            yield ListedPrompt(seed=seed_of(row.get("seed")), **texts)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if not warned and (escape := _ESCAPE.search(" ".join(texts.values()))):
            warned = True
            logger.warning(
                "%s, %s: %s is read as those %d characters, not as an escape. To test the one "
                "character, paste it in, or write \\u and four digits in a .json or .jsonl file",
                *(path, place, escape[0], len(escape[0])),
            )


def _drawn(prompts: Iterable[ListedPrompt], count: int, rng: random.Random) -> list[ListedPrompt]:
    """Reservoir sampling, which holds no more than it returns."""
    kept: list[tuple[int, ListedPrompt]] = []
    for position, prompt in enumerate(prompts):
        if position < count:
            kept.append((position, prompt))
        elif (place := rng.randrange(position + 1)) < count:
            kept[place] = (position, prompt)
    return [prompt for _, prompt in sorted(kept, key=lambda each: each[0])]
