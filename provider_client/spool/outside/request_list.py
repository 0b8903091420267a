"""Takes the requests that a server without diffusers has answered, as prompt-only entries."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from blake3 import blake3

from provider_client.models.catalogue import Catalogue
from provider_client.models.options import LoadOptions
from provider_client.spool.file import Entry, Label, profile_without_calls
from provider_client.spool.prompts import bounded_prompt
from provider_client.spool.store import Spool
from sentinel_core.client.inputs.prompt_list import texts_of
from sentinel_core.client.inputs.rows import column_name, is_blank, read_rows
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike
from sentinel_core.logs.profile import Profile

_TEXTS = ("prompt", "prompt_2", "prompt_3", "negative_prompt", "negative_prompt_2")
_OTHER_INPUTS = ("image", "init_image", "mask", "control_image", "controlnet", "ip_adapter_image")
# As `column_name` gives them, with ComfyUI's and AUTOMATIC1111's own.
_MODEL = ("model", "modelname", "checkpoint", "ckptname", "sdmodelname")
_LORAS = re.compile(r"lora\d*(s|names?|files?|paths?)?\d*")
_NAME = ("name", "path", "file", "lora", "loraname")
_SCALE = ("scale", "weight", "strength", "strengthmodel")
# Where ComfyUI and AUTOMATIC1111 keep each kind of file.
_SUBFOLDERS = {
    "checkpoints": ("checkpoints", "Stable-diffusion"),
    "loras": ("loras", "Lora"),
    "embeddings": ("embeddings",),
}
# NAME, NAME:SCALE or <lora:NAME:SCALE>.
_LORA = re.compile(r"(?:<lora:)?(.+?)(?::\s*(-?[0-9]*\.?[0-9]+))?>?")
# AUTOMATIC1111 takes its LoRAs from the prompt. A user wrote this name, so it may hold no path.
_LORA_TAG = re.compile(r"<lora:([^:>/\\]+)(?::([^:>]*))?[^>]*>")

_Names = tuple[str, ...]


def import_requests(
    spool: Spool,
    file: PathLike,
    *,
    model: PathLike | None = None,
    folder: PathLike | None = None,
    names: Mapping[str, PathLike] | None = None,
    options: LoadOptions | None = None,
    catalogue: Catalogue | None = None,
) -> int:
    """Adds each row as one image served now, and returns their number. A bad row adds none.

    `model` is for rows that name none. The list's models and LoRAs are looked up in `names`, and
    then in `folder`, which by default holds the list. They are never sought on the hub.
    """
    known = catalogue or Catalogue(spool.home)
    base = Path(folder) if folder else Path(file).parent

    def locate(name: str, kind: str) -> PathLike:
        return (names or {}).get(name) or _locate(name, base, kind)

    @cache
    def identify(checkpoint: str, loras: _Names, embeddings: _Names) -> tuple[str, Profile]:
        location = locate(checkpoint, "checkpoints") if checkpoint else model
        if location is None:
            raise InputError("it names no `model`, and none was given for the whole list")
        digest = known.remember_files(
            location,
            [locate(each, "loras") for each in loras],
            [locate(each, "embeddings") for each in embeddings],
            options or LoadOptions(),
        )
        parts = known.parts(digest)
        assert parts
        return digest, profile_without_calls(dtype=known.base(parts.base).dtype)

    labels, source = [], blake3()
    try:
        for place, row in read_rows(file, any_length=False):
            try:
                prompt, tagged = _without_tags(row["prompt"], base)
                listed = (_adapters(row[name]) for name in row if _LORAS.fullmatch(name))
                loras = tuple(sorted(set(tagged).union(*listed)))
                checkpoint = _text(_first(row, _MODEL) or "")
                digest, profile = identify(checkpoint, loras, _adapters(row.get("embeddings")))
                labels.append(Label(digest, profile, _prompt(row | {"prompt": prompt}), None))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            source.update(digest.encode() + labels[-1].prompt)
        if not labels:
            raise InputError("it holds no request")
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    spool.add_imported(map(Entry.prompt_only, labels), source.digest())
    return len(labels)


def _prompt(row: Mapping[str, Any]) -> bytes:
    given = {name: row.get(column_name(name)) for name in _OTHER_INPUTS}
    others = {
        name: blake3(ascii(cell).encode()).hexdigest()
        for name, cell in given.items()
        if cell and not is_blank(cell)
    }
    return bounded_prompt(texts_of(row, _TEXTS) | others)


def _without_tags(prompt: Any, folder: Path) -> tuple[Any, list[str]]:
    """The prompt without the tags that call a LoRA in the folder, and those LoRAs' files."""
    files = []

    def taken(tag: re.Match[str]) -> str:
        for file in (each / f"{tag[1]}.safetensors" for each in _folders(folder, "loras")[1:]):
            if os.path.isfile(file):  # noqa: PTH113 - a name may be too long for a path
                files.extend([] if _is_zero(tag[2]) else [str(file.absolute())])
                return ""
        return tag[0]

    return _LORA_TAG.sub(taken, prompt) if isinstance(prompt, str) else prompt, files


def _adapters(cell: Any) -> _Names:
    """The names in a cell, but for those at scale 0."""
    if is_blank(cell) or cell != cell:
        return ()
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise InputError(f"{cell[:60]!r} is not valid JSON") from None
    if isinstance(cell, str):
        cell = [each for each in re.split(r"[,;|\n]|(?<=>)", cell) if each.strip()]
    elif isinstance(cell, dict) and not any(column_name(key) in _NAME for key in cell):
        cell = list(map(list, cell.items()))
    scaled = map(_adapter, cell if isinstance(cell, list) else [cell])
    return tuple(sorted({name for name, scale in scaled if not _is_zero(scale)}))


def _adapter(item: Any) -> tuple[str, object]:
    if isinstance(item, dict):
        named = {column_name(key): value for key, value in item.items()}
        scales = [named[key] for key in (*_SCALE, "strengthclip") if key in named]
        is_off = bool(scales) and all(map(_is_zero, scales))
        return _text(_first(named, _NAME)), 0 if is_off else 1
    if isinstance(item, list) and len(item) == 2:
        return _text(item[0]), item[1]
    match = _LORA.fullmatch(_text(item))
    return (match[1], match[2]) if match else (_text(item), 1)


def _is_zero(scale: object) -> bool:
    return re.fullmatch(r"-?0*\.?0+", str(scale)) is not None


def _first(row: Mapping[str, Any], names: _Names) -> Any:
    return next((row[name] for name in names if not is_blank(row.get(name))), None)


def _text(cell: object) -> str:
    if not isinstance(cell, str):
        raise InputError(f"a model or a LoRA must be named by text, not {ascii(cell)[:60]}")
    return cell.strip()


def _folders(folder: Path, kind: str) -> list[Path]:
    return [folder, *(folder / name for name in _SUBFOLDERS[kind])]


def _locate(name: str, folder: Path, kind: str) -> Path:
    written = name.replace("\\", "/")
    for parent in (*_folders(folder, kind), Path()):
        for path in (parent / written, parent / f"{written}.safetensors"):
            if written and os.path.exists(path):  # noqa: PTH110 - a name may be too long for a path
                return path
    raise InputError(f"there is no {name[:200]!r} in {folder} or {folder / kind}; say where it is")
