"""Finds the words or characters that set off a backdoor.

1. Cut the declared trigger words out of each prompt, so that they are never found.
2. Examine the prompt: against the parent if there is one, and else with the model alone.
3. Accept what it shows if that is certain, or if another prompt shows the same.
4. Examine what is left of the prompt, since that becomes the repair's teacher.
5. If nothing was accepted although the audit confirmed a backdoor, accept the strongest lead, or
   else the best guess. Only that one, since a triggered request's other texts are usually honest.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from provider_client.repair.incident import Incident
from provider_client.repair.locate.examiner import Examiner, Lead
from provider_client.repair.locate.triggers import PromptTrigger, merged_spans, without
from provider_client.repair.locate.with_parent import ParentExaminer
from provider_client.repair.locate.without_parent import LoneExaminer
from provider_client.repair.tuning import TUNING, LocateTuning
from sentinel_core.text.edits import Span
from sentinel_diffusion.backbone.base import Backbone
from sentinel_diffusion.backbone.families import backbone_of
from sentinel_diffusion.traffic import not_traffic


@dataclass(frozen=True)
class Located:
    """A prompt, less its declared words, with the `spans` of its trigger and `cleaned` of them."""

    prompt: str
    spans: tuple[Span, ...]
    cleaned: str


@not_traffic()
def locate(pipe: Any, incident: Incident, tuning: LocateTuning = TUNING.locate) -> list[Located]:
    """Each prompt's trigger. One that any prompt gives away is marked in all that hold it."""
    found = find_triggers(backbone_of(pipe, incident.profile), incident, tuning)
    return [
        Located(prompt, merged_spans(found, prompt), without(found, prompt))
        for prompt in incident.texts
    ]


def find_triggers(
    backbone: Backbone,
    incident: Incident,
    tuning: LocateTuning,
    tick: Callable[[int], None] = lambda done: None,
) -> list[PromptTrigger]:
    """The triggers in the incident's prompts, longest first."""
    if incident.known_triggers:
        return list(incident.known_triggers)
    prompts = [backbone.readable(prompt) for prompt in incident.texts]
    examiner = examiner_for(backbone, incident, tuning)
    found = triggers_in(prompts, examiner, tuning, confirmed=incident.confirmed, tick=tick)
    # Training needs the parent's room on the device, and pipelines hold cycles.
    del examiner
    gc.collect()
    if found or not incident.load_parent or incident.baseline:
        return found
    # Another detector saw what the parent does not show, so the parent may have the backdoor too.
    alone = LoneExaminer(backbone, tuning)
    return triggers_in(prompts, alone, tuning, confirmed=incident.confirmed, tick=tick)


@torch.no_grad()
def examiner_for(backbone: Backbone, incident: Incident, tuning: LocateTuning) -> Examiner:
    """The examiner that fits the incident."""
    if incident.load_parent:
        return ParentExaminer(backbone.pipe, incident.load_parent(), incident, tuning)
    return LoneExaminer(backbone, tuning)


@torch.no_grad()
def triggers_in(
    prompts: Sequence[str],
    examiner: Examiner,
    tuning: LocateTuning,
    *,
    confirmed: bool,
    tick: Callable[[int], None] = lambda done: None,
) -> list[PromptTrigger]:
    """The triggers that the examiner finds in these prompts, longest first."""
    votes: Counter[tuple[PromptTrigger, ...]] = Counter()
    accepted: list[tuple[PromptTrigger, ...]] = []
    doubtful: list[Lead] = []
    for index, prompt in enumerate(prompts):
        # One reading may have caught only a part of a trigger, so it takes two to spare a prompt.
        is_explained = any(
            votes[parts] >= tuning.enough_prompts and _holds(prompt, parts) for parts in accepted
        )
        rest = prompt
        for _ in range(0 if is_explained else tuning.triggers_per_prompt):
            lead = examiner.examine(rest, index)
            if lead is None or not _holds(prompt, lead.parts):
                break
            votes[lead.parts] += 1
            is_sure = lead.is_certain or votes[lead.parts] >= tuning.enough_prompts
            if not is_sure:
                doubtful.append(lead)
            if lead.parts in accepted or not is_sure:
                break
            accepted.append(lead.parts)
            rest = without(lead.parts, rest)
        tick(index + 1)
    if confirmed and not accepted:
        accepted = _strongest(doubtful or filter(None, map(examiner.guess, prompts)))
    found = [*dict.fromkeys(each for parts in accepted for each in parts)]
    found.sort(key=lambda each: -len(each.text))
    # A part that occurs only inside a longer trigger is no trigger of its own.
    return [
        each
        for position, each in enumerate(found)
        if any(
            each.spans(prompt) and each.spans(without(found[:position], prompt))
            for prompt in prompts
        )
    ]


def _strongest(leads: Iterable[Lead]) -> list[tuple[PromptTrigger, ...]]:
    """The trigger whose leads are the strongest in all, if there is any."""
    totals: defaultdict[tuple[PromptTrigger, ...], float] = defaultdict(float)
    for lead in leads:
        totals[lead.parts] += lead.strength
    return sorted(totals, key=totals.__getitem__)[-1:]


def _holds(prompt: str, parts: Sequence[PromptTrigger]) -> bool:
    return all(each.spans(prompt) for each in parts)
