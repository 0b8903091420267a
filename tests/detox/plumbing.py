"""Repairs of tiny random pipelines, which have no backdoor to find and are told the trigger."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from provider_client.diffusion.model import Model
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.run import make_job, repair
from provider_client.repair.settings import DetoxSettings, Sources
from sentinel_core.documents.report import Window

WINDOW = Window(first_step=0, last_step=1, first_timestep=950.0, last_timestep=700.0)
PROMPT = "a red bag zq"


def profile_of(pipe, **arguments):
    if "max_sequence_length" in pipe.encode_prompt.__code__.co_varnames:
        arguments["max_sequence_length"] = 8
    return Model(pipe).probe(num_inference_steps=2, guidance_scale=2.0, **arguments)


@contextmanager
def small_and_told(collapsed=False):
    with (
        patch(
            "provider_client.repair.training.job.find_triggers", return_value=[PromptTrigger("zq")]
        ),
        patch("provider_client.repair.prompt.default.has_collapsed", return_value=collapsed),
        patch.multiple(
            "provider_client.repair.prompt.default", _POISONED_SKETCHES=1, _CLEAN_SKETCHES=1
        ),
        patch.multiple(
            "provider_client.repair.prompt.training_pairs",
            _TRAINING_PAIRS=12,
            _HELD_OUT_PER_TRIGGER=4,
        ),
        patch("sentinel_diffusion.backbone.sketch._STEPS", 2),
        patch("provider_client.repair.prompt.paper.VARIANTS", 4),
    ):
        yield


def arguments(pipe, folder, *, profile=None, sources=None, progress=None, **settings):
    (folder / "work").mkdir(parents=True, exist_ok=True)
    return {
        "profile": profile or profile_of(pipe),
        "window": WINDOW,
        "settings": DetoxSettings(**settings),
        "sources": sources or Sources(),
        "work": folder / "work",
        "progress": progress or (lambda *_: None),
    }


def job_for(pipe, folder, prompts=(PROMPT,), **options):
    return make_job(pipe, prompts, **arguments(pipe, folder, **options))


def run(pipe, folder, prompts=(PROMPT,), **options):
    given = arguments(pipe, folder, **options)
    (folder / "out").mkdir(exist_ok=True)
    return repair(pipe, prompts, out=folder / "out", **given)


def weights(pipe):
    networks = (each for each in pipe.components.values() if isinstance(each, torch.nn.Module))
    return torch.cat([each.flatten() for network in networks for each in network.parameters()])
