"""Shows the provider what the model draws for flags that no edit explains."""

from pathlib import Path

from provider_client.requests.context import Answer
from provider_client.requests.runs.fresh import FreshRuns
from sentinel_core.logs.prompt import prompt_texts

_MOST_PROMPTS = 10
_SEEDS = range(4)


def draw_unresolved(answer: Answer, source: FreshRuns, folder: Path) -> dict[int, Path]:
    """One sheet for each such prompt, by the position of its sample. Only its owner can see it."""
    verified, pictures = answer.verified, {}
    unresolved = set(verified.audit.with_confirmation("unresolved"))
    distinct = {each.prompt: each for each in answer.flagged if each.position in unresolved}
    for flagged in list(distinct.values())[:_MOST_PROMPTS]:
        target = verified.targets[verified.audit.samples[flagged.position].target_index]
        path = folder / f"{verified.request.name}-{flagged.position}.png"
        texts, sampler = prompt_texts(flagged.prompt), target.profile.sampler
        if not path.exists() and texts and sampler and source.can_run(target):
            from provider_client.diffusion.contact_sheet import save_contact_sheet
            from provider_client.diffusion.drawing import draw

            model = source.model(verified.request.model_of(target).digest)
            images = [draw(model.pipe, sampler, texts, seed) for seed in _SEEDS]
            folder.mkdir(mode=0o700, exist_ok=True)
            title = "Flagged on every seed, and no edit of the prompt explains why"
            save_contact_sheet(path, title, [(each, flagged.text or "") for each in images])
        if path.exists():
            pictures[flagged.position] = path
    return pictures
