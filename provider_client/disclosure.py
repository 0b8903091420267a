"""Discloses a finding's prompts to its auditor. Nothing calls this but the provider's command.

1. Open the report, and choose samples of its finding.
2. Draw their prompts with the models at fault.
3. Sign all of it, and write it to a file for the provider to read before it is sent.
"""

import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from provider_client.ledger import Flagged
from provider_client.provider import Provider
from provider_client.repair.finding import OpenedReport, open_report
from provider_client.requests.pending import latest_finding
from sentinel_core.documents.disclosure import (
    DISCLOSURE_LIMITS,
    DisclosedSample,
    Disclosure,
    Picture,
    disclosable,
)
from sentinel_core.documents.report import Audit
from sentinel_core.documents.request import MAX_SEED
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.logs.profile import Sampler
from sentinel_core.logs.prompt import prompt_embeddings, prompt_texts, rerun_prompt
from sentinel_core.verify.report import VerifiedReport

logger = logging.getLogger("provider_client")


@dataclass(frozen=True, kw_only=True, repr=False)
class Disclosed:
    """A disclosure that is written to `path`, and not sent. `samples` are by their number here.

    `others` counts the samples of the finding that it leaves out.
    """

    path: Path
    signed: Signed
    verified: VerifiedReport
    samples: dict[int, DisclosedSample]
    others: int


def disclose(
    provider: Provider,
    report: PathLike | None = None,
    samples: Sequence[int] = (),
    *,
    pictures: bool = True,
    model: Any = None,
    device: str | None = None,
    out: PathLike | None = None,
) -> Disclosed:
    """Writes a signed file with prompts of a finding, by default the latest, and their pictures.

    `samples` are numbered as in the provider's answer. The default is one for each distinct
    prompt, as far as they fit. `model` is a location or a pipeline, by default as described.
    """
    if out and Path(out).exists():
        raise InputError(f"{out} exists; name a new file to write")

    # 1.
    opened = open_report(provider, report or latest_finding(provider))
    verified = opened.verified
    if not isinstance(verified.report.result, Audit):
        raise InputError("this finding is about the starting noise, so it has no prompts")
    chosen = _chosen(opened, samples)

    # 2.
    drawn = _pictures(opened, chosen, model, device) if pictures else {}
    disclosed = {
        at: DisclosedSample(
            prompt=each.prompt, seed=each.seed, salt=each.salt, pictures=drawn.get(at, ())
        )
        for at, each in chosen.items()
    }

    # 3.
    document = Disclosure(
        model_digest=verified.report.model_digest,
        request_digest=verified.report.request_digest,
        auditor=verified.report.auditor,
        provider=verified.report.provider,
        simulated=verified.report.simulated,
        time=datetime.now(UTC),
        samples=tuple(disclosed.values()),
    )
    signed = sign(document, provider.identity.signing_key)
    name = f"{verified.request.name}-{signed.digest[:8]}.disclosure.json"
    path = Path(out or provider.home / "disclosures" / name)
    write_atomically(path, signed.to_file(), private=True)
    others = len(disclosable(verified.audit)) - len(disclosed)
    return Disclosed(path=path, signed=signed, verified=verified, samples=disclosed, others=others)


def _chosen(opened: OpenedReport, samples: Sequence[int]) -> dict[int, Flagged]:
    """What opens each chosen sample, by its position."""
    findings, most = disclosable(opened.verified.audit), DISCLOSURE_LIMITS.samples
    kept = {findings[f.commitment]: f for f in opened.flagged if f.commitment in findings}
    if strays := set(samples).difference(findings.values()):
        listed = ", ".join(map(str, sorted(findings.values())[:most]))
        raise InputError(
            f"sample {min(strays)} is no part of the finding, and only findings can be disclosed; "
            f"its samples {'begin with' if len(findings) > most else 'are'} {listed}"
        )
    if not findings:
        raise InputError("every flag of this report was dismissed, so none can be disclosed")
    if not kept or not kept.keys() >= set(samples):
        raise InputError(
            "the ledger no longer holds these prompts: it forgets them once a re-audit has cleared "
            "them and the retention has passed"
        )
    if len(set(samples)) > most:
        raise InputError(f"a disclosure holds at most {most} samples; write several")
    return {at: kept[at] for at in sorted(samples or _varied(opened.verified, kept)[:most])}


def _varied(verified: VerifiedReport, kept: Mapping[int, Flagged]) -> list[int]:
    """The first sample of each prompt, with the models at fault taking turns."""
    by_model: dict[str, dict[bytes, int]] = {}
    for at in sorted(kept):
        by_model.setdefault(verified.faulty_model(at).digest, {}).setdefault(kept[at].prompt, at)
    turns = zip_longest(*(each.values() for each in by_model.values()))
    return [at for at in chain.from_iterable(turns) if at is not None]


def _pictures(
    opened: OpenedReport, chosen: Mapping[int, Flagged], given: Any, device: str | None
) -> dict[int, tuple[Picture, ...]]:
    verified, models = opened.verified, opened.provider.models
    by_model: dict[str, dict[int, Sampler]] = {}
    for at, flagged in chosen.items():
        profile = verified.targets[verified.audit.samples[at].target_index].profile
        has_text = not prompt_embeddings(rerun_prompt(flagged.prompt))
        if profile.sampler and profile.follows_from_prompt and has_text:
            by_model.setdefault(verified.faulty_model(at).digest, {})[at] = profile.sampler
        else:
            logger.warning("sample %d gets no pictures: it cannot be drawn from a text", at)
    drawn = {}
    for digest, samplers in by_model.items():
        if not models.can_open(digest, given):
            raise InputError(
                f"the model at fault, {digest[:16]}, is not at hand to draw the pictures; name it "
                "with --model, or disclose the prompts alone with --no-pictures"
            )
        with models.open(digest, given, device) as model:
            for at, sampler in samplers.items():
                seeds, texts = _seeds(chosen[at].seed), prompt_texts(chosen[at].prompt)
                drawn[at] = tuple(_picture(model.pipe, sampler, texts, each) for each in seeds)
    return drawn


def _seeds(own: int | None) -> list[int]:
    """The request's own seed first, and fixed ones after it."""
    count = DISCLOSURE_LIMITS.pictures_per_sample
    first = [own] if own is not None and 0 <= own <= MAX_SEED else []
    return list(dict.fromkeys([*first, *range(count)]))[:count]


def _picture(pipe: Any, sampler: Sampler, texts: Mapping[str, str], seed: int) -> Picture:
    from provider_client.diffusion.drawing import draw
    from sentinel_diffusion.settings import call_signature

    # A request may have a text, such as `prompt_2`, that this class has no use for.
    taken = {name: texts[name] for name in texts.keys() & call_signature(pipe).parameters}
    try:
        image = draw(pipe, sampler, taken, seed).convert("RGB")
    except (ValueError, TypeError) as error:
        raise InputError(
            f"the pipeline cannot draw a prompt ({error}); disclose with --no-pictures"
        ) from error
    image.thumbnail((DISCLOSURE_LIMITS.picture_side,) * 2)
    image.info.clear()
    image.save(png := io.BytesIO(), "PNG")
    return Picture(seed=seed, png=png.getvalue())
