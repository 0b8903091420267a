"""Loads a pipeline as people serve it.

The model is under suspicion, so none of its code runs, and only safetensors are read.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import safetensors.torch
import torch
import transformers
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from huggingface_hub import snapshot_download

from provider_client.models.options import LoadOptions, is_hub_name, located
from provider_client.models.served import loadable_class
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# As in model.fp16.safetensors, or model.fp16-00001-of-00002.safetensors.
_WEIGHTS = re.compile(r"(?:diffusion_pytorch_)?model(?:\.(\w+))?(?:-\d+-of-\d+)?\.safetensors")
_USUAL_NAMES = ("pytorch_lora_weights.safetensors", "learned_embeds.safetensors")
# Embeddings under these keys have no word of their own, and are called by their file's name.
_ENCODER_OF_KEY = {"emb_params": "", "clip_l": "", "clip_g": "_2"}
_MESSAGE_CHARACTERS = 400


def load_pipeline(
    location: PathLike,
    *,
    dtype: str = "float32",
    device: str | None = None,
    lora: str | None = None,
) -> Any:
    """A model on its device, with no record of it in any catalogue."""
    pipe = load_base(location, LoadOptions(dtype=dtype))
    if lora:
        load_lora(pipe, lora)
    place(pipe, device)
    return pipe


def load_base(location: PathLike, options: LoadOptions) -> Any:
    """From a folder, a single file or a hub name, on the CPU and without the options' adapters."""
    where, dtype = located(location), options.dtype or "float32"
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    # Pipelines import image processors that they may never use, which warn about torchvision.
    logging.getLogger("transformers.utils.import_utils").setLevel(logging.ERROR)
    if Path(where).is_file():
        with failing_as(f"cannot load the single file {location}"):
            pipe = _from_single_file(Path(where), options, _dtype(dtype))
    else:
        with failing_as(f"cannot load the model {location}"):
            pipe = _pipeline_class(where, options).from_pretrained(
                where,
                dtype=_dtype(dtype),
                variant=options.variant or _only_variant(Path(where), dtype),
                use_safetensors=True,
                trust_remote_code=False,
            )
    if options.vae:
        replace_network(pipe, "vae", options.vae, dtype)
    return pipe


def replace_network(pipe: Any, name: str, location: str, dtype: str) -> None:
    """Puts in a network of the same class, from its own location or from another pipeline's."""
    where = located(location)
    with failing_as(f"cannot load the {name} {location}"):
        old = pipe.components.get(name)
        if old is None:
            raise InputError("the model has none to replace")
        if Path(where).is_file():
            _require_safetensors(Path(where))
            # The file has no config, so it gets that of the one that it replaces.
            folder = Path(old.config.get("_name_or_path", ""))
            config = {"config": str(folder)} if folder.is_absolute() else {}
            new = type(old).from_single_file(where, dtype=_dtype(dtype), **config)
        else:
            if is_hub_name(where):
                # At the top, or in the subfolder of that name.
                files = ("config.json", "model*.safetensors*", "diffusion_pytorch*.safetensors*")
                patterns = [above + each for above in ("", f"{name}/") for each in files]
                where = snapshot_download(where, allow_patterns=patterns)
            folder = Path(where)
            folder = folder / name if (folder / name).is_dir() else folder
            variant = _only_variant(folder, dtype)
            new = type(old).from_pretrained(
                str(folder), dtype=_dtype(dtype), variant=variant, use_safetensors=True
            )
        # As after `pipe.to(dtype)`, which also casts the layers that loading keeps in float32.
        setattr(pipe, name, torch.nn.Module.to(new, _dtype(dtype)))


def load_lora(pipe: Any, location: str) -> Path:
    """Loads the pipeline's only LoRA, and returns its file."""
    with failing_as(f"cannot load the LoRA {location}"):
        file = _adapter_file(location)
        source = {"weight_name": file.name, "use_safetensors": True, "adapter_name": "default_0"}
        pipe.load_lora_weights(str(file.parent), **source)
        if not pipe.get_list_adapters():
            # Older files name the denoiser's layers without saying that they are the denoiser's.
            denoiser = pipe.components.get("unet") or pipe.transformer
            denoiser.load_lora_adapter(str(file.parent), prefix=None, **source)
    return file


def load_embedding(pipe: Any, location: str) -> None:
    """`location` may start with `WORD=`."""
    word, _, rest = location.partition("=")
    word, rest = (word, rest) if rest and not Path(location).exists() else ("", location)
    with failing_as(f"cannot load the embedding {rest}"):
        file = _adapter_file(rest)
        tensors = safetensors.torch.load_file(file)
        if len(tensors) != 1 and tensors.keys() != {"clip_l", "clip_g"}:
            raise InputError("it is not a textual inversion of one word")
        for key, vectors in tensors.items():
            suffix = _ENCODER_OF_KEY.get(key, "")
            pipe.load_textual_inversion(
                vectors,
                token=word or (file.stem if key in _ENCODER_OF_KEY else key),
                tokenizer=getattr(pipe, f"tokenizer{suffix}"),
                text_encoder=getattr(pipe, f"text_encoder{suffix}"),
            )


def own_device(device: str | None) -> str:
    """By default the accelerator. Under a launcher, each process has one of its own."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    own = f"{accelerator.type}:{os.environ.get('LOCAL_RANK', 0)}" if accelerator else "cpu"
    return device or own


def place(pipe: Any, device: str | None, *, offload: bool = False) -> None:
    device = own_device(device)
    with failing_as(f"cannot load the model onto {device}"):
        if offload and device != "cpu":
            pipe.enable_model_cpu_offload(device=device)
        else:
            pipe.to(device)


def variants(folder: Path) -> list[str | None]:
    """Those in which a pipeline's denoiser, or a network, is saved. None is the plain one."""
    holders = (folder, folder / "unet", folder / "transformer")
    names = [path.name for each in holders for path in each.glob("*.safetensors")]
    return sorted({found[1] for found in map(_WEIGHTS.fullmatch, names) if found}, key=str)


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """The libraries fail on a bad file with errors of any class, often many lines long."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:_MESSAGE_CHARACTERS] or type(error).__name__
        raise InputError(f"{what}: {cause}") from error


def _dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise InputError(f"the precision must be one of {', '.join(_DTYPES)}, not {name}")
    return _DTYPES[name]


def _only_variant(folder: Path, dtype: str) -> str | None:
    found = variants(folder)
    if None in found or not found:
        return None
    alike = {"float16": "fp16", "bfloat16": "bf16"}.get(dtype)
    if len(found) > 1 and alike not in found:
        raise InputError(f"it has the variants {', '.join(map(str, found))}; name one")
    return alike if alike in found else found[0]


def _pipeline_class(where: str, options: LoadOptions) -> Any:
    """The class to load, once the model's index is seen to name nothing but library classes."""
    if not is_hub_name(where) and not Path(where, "model_index.json").is_file():
        raise InputError(f"{where} is no diffusers folder, as it has no model_index.json")
    index = diffusers.DiffusionPipeline.load_config(where)
    for name, (library, stated) in _components(index).items():
        stock = library in ("diffusers", "transformers") or hasattr(diffusers.pipelines, library)
        if not stock or Path(where, name, f"{library}.py").exists():
            raise InputError(
                f"its {name} is {library}.{stated}, and a model's own code is never run"
            )
        _require_whole(Path(where, name))
    name = str(options.pipeline or index.get("_class_name"))
    kind = getattr(diffusers, name, None)
    if not isinstance(kind, type) or not issubclass(kind, diffusers.DiffusionPipeline):
        raise InputError(f"diffusers has no pipeline {name}, and a model's own code is never run")
    return loadable_class(kind)


def _components(index: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        name: each
        for name, each in index.items()
        if not name.startswith("_") and isinstance(each, list) and len(each) == 2 and each[0]
    }


def _require_whole(folder: Path) -> None:
    files = sorted(folder.glob("*.safetensors"))
    if not files and any(folder.glob("*.bin")):
        raise InputError(
            f"its {folder.name} is a pickle, which is never loaded; convert it to safetensors"
        )
    # A clone may lack the variants that nobody uses.
    faults = [fault for fault in map(_fault, files) if fault]
    if files and len(faults) == len(files):
        raise InputError(faults[0])


def _fault(file: Path) -> str | None:
    if not file.exists():
        return f"{file} is a link that leads nowhere"
    with file.open("rb") as opened:
        is_pointer = opened.read(23) == b"version https://git-lfs"
    return f"{file} is a git-lfs pointer, not the weights; run git lfs pull" if is_pointer else None


def _require_safetensors(file: Path) -> None:
    # By its name, since diffusers unpickles any file that has another.
    if file.suffix != ".safetensors":
        raise InputError("only .safetensors files are loaded, never pickles; convert or rename it")
    if fault := _fault(file):
        raise InputError(fault)


def _from_single_file(file: Path, options: LoadOptions, dtype: torch.dtype) -> Any:
    _require_safetensors(file)
    checkpoint = safetensors.torch.load_file(file)
    if not any(key.startswith("model.diffusion_model.") for key in checkpoint):
        raise InputError("it is not a complete checkpoint; name one that is, or a diffusers folder")
    # The default is the stock model of the family, which diffusers tells by the tensors' names.
    stock = fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]
    config = located(options.config) if options.config else stock
    del checkpoint
    with failing_as(f"its config {config} cannot be read"):
        kind = _pipeline_class(config, options)
    return kind.from_single_file(str(file), config=config, dtype=dtype)


def _adapter_file(location: str) -> Path:
    where = located(location)
    if is_hub_name(where):
        where = snapshot_download(where, allow_patterns="*.safetensors", ignore_patterns="*/*")
    file = Path(where)
    if file.is_dir():
        files = sorted(file.glob("*.safetensors"))
        files = [each for each in files if each.name in _USUAL_NAMES] or files
        if len(files) != 1:
            raise InputError(f"{file} has {len(files)} .safetensors files; name the one to load")
        (file,) = files
    _require_safetensors(file)
    return file
