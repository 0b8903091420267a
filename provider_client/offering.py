"""What goes into an offer: the profiles that a model is served under, its parent and its words."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec

from provider_client.models.catalogue import Catalogue
from provider_client.models.options import LoadOptions, is_location
from provider_client.models.store import ModelStore
from provider_client.spool.store import Spool
from sentinel_core.documents.exchange.declaration import TriggerWords
from sentinel_core.documents.model import Parent
from sentinel_core.documents.request import Offer
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Dtype, Profile
from sentinel_core.verify.report import VerifiedReport

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model

logger = logging.getLogger("provider_client")
_RECENT_TRAFFIC = 2_000


def load_options(call: dict[str, Any]) -> LoadOptions:
    """Takes from `call` what says how to load the model, and leaves how to sample from it."""
    given = {name: call.pop(name) for name in LoadOptions.__struct_fields__ if name in call}
    lora = call.pop("lora", None)
    for name, first in (("loras", [lora] if lora else []), ("embeddings", [])):
        given[name] = [*first, *(given.get(name) or ())]
    try:
        plain = msgspec.to_builtins({k: v for k, v in given.items() if v is not None}, enc_hook=str)
        return msgspec.convert(plain, LoadOptions)
    except msgspec.ValidationError as error:
        raise InputError(f"cannot load the model like this: {error}") from None


def parent_options(options: LoadOptions, model: "Model", parent: Any) -> LoadOptions:
    """A parent is loaded as it was published, in the model's precision."""
    if not is_location(parent):
        return LoadOptions()
    return LoadOptions(
        dtype=_precision(model),
        offload=options.offload,
        config=options.config if Path(parent).is_file() else None,
    )


def served_dtype(spool: Spool) -> str:
    """The precision is part of the model digest, so an offer must have that of the traffic."""
    catalogue = Catalogue(spool.home)
    for label in map(spool.label, reversed(spool.traffic()[-_RECENT_TRAFFIC:])):
        if label and (parts := catalogue.parts(label.model_digest)):
            # A request list has no tensors, and autocast logs another precision than the weights'.
            return catalogue.base(parts.base).dtype
        if label:
            return label.profile.dtype if label.profile.sampler else "float32"
    return "float32"


def recent_traffic(
    spool: Spool, models: ModelStore, digest: str | None
) -> tuple[str | None, list[Profile]]:
    """A model, by default the latest, and the profiles of its base's traffic, commonest first."""
    bases: dict[str, str] = {}

    def base_of(model: str) -> str:
        if model not in bases:
            parts = models.parts(model)
            bases[model] = parts.base if parts else models.canonical(model)
        return bases[model]

    labels = list(filter(None, map(spool.label, reversed(spool.traffic()[-_RECENT_TRAFFIC:]))))
    if digest is None and labels:
        digest = models.canonical(labels[0].model_digest)
    profiles = [
        each.profile
        for each in labels
        if digest and each.profile.has_window and base_of(each.model_digest) == base_of(digest)
    ]
    by_id = {each.id: each for each in profiles}
    counts = Counter(each.id for each in profiles)
    return digest, [by_id[name] for name, _ in counts.most_common(LIMITS.profiles)]


def served_profile(model: "Model", call: dict[str, Any]) -> Profile:
    """The profile of a call with these arguments."""
    from provider_client.diffusion.outline import unlogged_profile
    from sentinel_diffusion.schedule import is_supported

    if "scheduler" in call or is_supported(model.pipe.scheduler):
        return model.probe(**call)
    scheduler = type(model.pipe.scheduler).__name__
    logger.warning("%s cannot be captured, so this offer serves inspections only", scheduler)
    return unlogged_profile(model.pipe, call)


def parent_of(
    model: "Model", parent: "Model", name: object, profiles: Sequence[Profile]
) -> tuple[Parent, Profile]:
    """How an offer names the parent, and the profile of the probe that compares the two."""
    from sentinel_diffusion.parent.comparable import require_comparable
    from sentinel_diffusion.parent.profile import probe_profile

    if parent.digest == model.digest:
        raise InputError(
            "the parent has the very weights of the model, so comparing the two would show "
            "nothing; name the public model that this one was tuned from, or leave it out"
        )
    served = next((each for each in profiles if each.follows_from_prompt), None)
    if served is None:
        raise InputError("only a model that draws from a prompt can be compared with a parent")
    require_comparable(model.pipe, parent.pipe)
    location = str(name if isinstance(name, str | Path) else parent.pipe.name_or_path or "unnamed")
    named = Parent(digest=parent.digest, name=_shown(location)[-200:], dtype=_precision(parent))
    return named, probe_profile(model.pipe, served)


def model_name(models: ModelStore, digest: str) -> str:
    """A name for people: that of the base, and the first digits of any adapters."""
    source, parts = models.source(digest), models.parts(digest)
    adapters = [f"adapter {each[:8]}" for each in (parts.adapters if parts else ())]
    return " + ".join([_shown(source.location) if source else f"model {digest[:8]}", *adapters])


def _shown(location: str) -> str:
    # A folder's whole path is the provider's own business.
    return Path(location).resolve().name if Path(location).exists() else location


def declared_words(given: str | Iterable[str], of_adapters: Iterable[str]) -> tuple[str, ...]:
    """The distinct trigger words. One text may list several, with commas between them."""
    listed = given.split(",") if isinstance(given, str) else given
    words = [word for each in (*listed, *of_adapters) if (word := each.strip())]
    try:
        return msgspec.convert(list(dict.fromkeys(words)), TriggerWords)
    except msgspec.ValidationError as error:
        raise InputError(f"the trigger words are too many or too long: {error}") from None


def offer_behind(verified: VerifiedReport, model: str, offered: Offer | None) -> Offer:
    """An offer like that of a model in this report. `offered` is the request's own, if known."""
    request = verified.request
    like = offered or Offer(
        model_digest=model,
        provider=request.provider,
        profiles=request.profiles[: LIMITS.profiles],
        encoder=next(iter(request.encoders), None),
    )
    # Another checkpoint may have been calibrated under a profile of its own.
    for target in verified.targets:
        if request.model_of(target).digest != model:
            continue
        if target.detector.parent:
            parent = msgspec.structs.replace(target.detector.parent, checked=False)
            like = msgspec.structs.replace(like, parent=parent, probe=target.profile)
        elif target.profile not in like.profiles:
            profiles = (target.profile, *like.profiles)[: LIMITS.profiles]
            like = msgspec.structs.replace(like, profiles=profiles)
    return like


def _precision(model: "Model") -> Dtype:
    denoiser = getattr(model.pipe, "unet", None) or model.pipe.transformer
    return cast(Dtype, str(denoiser.dtype).removeprefix("torch."))


def digest_of_model(location: PathLike, *, dtype: str = "float32") -> str:
    """The digest by which offers and reports name these weights in this precision."""
    from provider_client.diffusion.loading import load_pipeline
    from sentinel_diffusion.digest import model_digest

    return model_digest(load_pipeline(str(location), dtype=dtype, device="cpu"))
