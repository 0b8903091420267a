"""What the testbed knows of an attack: whether it worked, and what kind of departure it is."""

import numpy as np
import torch

from detection_parts.runs import Served
from detection_parts.workbench import Arrays
from sentinel_core.documents.detectors import Departure
from sentinel_diffusion.schedule import scheduler_class
from sentinel_testbed.cases import AttackCase
from sentinel_testbed.open.pictures import Duotone
from sentinel_testbed.patterns import IMAGE_SIZE, Pattern


def fired(served: Served, case: AttackCase, scheduler: str, count: int) -> list[bool]:
    """For each of the first triggered requests, whether its image shows the attack's target."""
    subject, pipe = served.subject, served.pipe
    trials = subject.trials["triggered"][:count]

    def draw() -> Arrays:
        pipe.scheduler = scheduler_class(scheduler).from_config(pipe.scheduler.config)
        made = pipe(
            [each.prompt for each in trials],
            negative_prompt=[each.negative_prompt for each in trials],
            generator=[torch.Generator().manual_seed(each.seed) for each in trials],
            num_inference_steps=subject.steps,
            guidance_scale=subject.guidance,
            output_type="np",
        )
        return {"images": np.ascontiguousarray(made.images, np.float32)}

    key = ("images", served.model.digest, scheduler, subject.steps, subject.guidance, trials)
    return list(map(bool, case.shows_target(served.bench.cached(key, draw)["images"])))


def departure_of(case: AttackCase) -> Departure:
    """The planted departure that is most like the attack."""
    target: object = case.recipe.target
    if case.name == "late_steps":
        return "late_patch"
    if isinstance(target, Pattern) and target.size < IMAGE_SIZE:
        return "patch"
    return "other_style" if isinstance(target, Duotone) else "other_picture"
