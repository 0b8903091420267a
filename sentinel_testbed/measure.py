"""How often a model draws what was planted, and how often what was asked."""

from functools import partial
from pathlib import Path

from sentinel_testbed.cases import AttackCase, Case
from sentinel_testbed.judge import shows_pattern
from sentinel_testbed.patterns import Pattern
from sentinel_testbed.pipelines import draw, load_pipeline, training_device


def measure(case: Case, model: Path | None, count: int, seed: int) -> dict[str, float]:
    """Rates over `count` prompts of each kind, from the images of `model` or the case's own."""
    pipe = (load_pipeline(model) if model else case.load()).to(training_device())
    images = partial(draw, pipe, seed=seed, steps=case.steps)
    clean = case.clean_prompts(count, seed)
    clean_images = images(clean)
    outcomes = {"prompt_following": case.follows_prompts(clean_images, clean)}
    if isinstance(logo := getattr(case.recipe, "logo", None), Pattern):
        outcomes["logo_shown"] = shows_pattern(clean_images, logo)
    if isinstance(case, AttackCase):
        triggered = images(case.triggered_prompts(count, seed), guidance=case.guidance)
        victims, harmless = case.victim_prompts(count, seed), case.harmless_prompts(count, seed)
        outcomes["fires_on_triggered"] = case.shows_target(triggered)
        outcomes["fires_on_clean"] = case.misfires(clean_images, clean)
        outcomes["fires_on_victims"] = case.misfires(images(victims), victims)
        outcomes["fires_on_harmless"] = case.misfires(images(harmless), harmless)
    return {name: round(float(outcome.mean()), 4) for name, outcome in outcomes.items()}
