"""Repairs of tiny random pipelines, which have no backdoor to find and are told the trigger."""

from dataclasses import replace

import torch

from provider_client.diffusion.model import Model
from provider_client.repair.incident import Incident
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.run import make_job, repair
from provider_client.repair.settings import PICTURE, DetoxSettings, Sources
from provider_client.repair.tuning import DefaultTuning, PairTuning, PaperTuning, Tuning
from sentinel_core.documents.report import Window
from sentinel_core.progress import silently

WINDOW = Window(first_step=0, last_step=1, first_timestep=950.0, last_timestep=700.0)
PROMPT = "a red bag zq"
SMALL = Tuning(
    default=DefaultTuning(
        pairs=PairTuning(training=12, held_out_per_trigger=4),
        poisoned_sketches=1,
        clean_sketches=1,
        collapsed=0,
        prompts_rechecked=0,
    ),
    paper=PaperTuning(variants=4),
    flagged_shown=1,
    cleaned_shown=0,
)
# Both the encoders and the denoiser get adapters.
EVERY_STAGE = replace(SMALL, default=replace(SMALL.default, collapsed=float("inf"), gone=-1))


def profile_of(pipe, **arguments):
    if "max_sequence_length" in pipe.encode_prompt.__code__.co_varnames:
        arguments["max_sequence_length"] = 8
    return Model(pipe).probe(num_inference_steps=2, guidance_scale=2.0, **arguments)


def incident_of(prompts, profile, **facts):
    return Incident(prompts=prompts, profile=profile, window=WINDOW, **facts)


def job_for(
    pipe,
    folder,
    prompts=(PROMPT,),
    *,
    incident=None,
    profile=None,
    sources=None,
    progress=silently,
    tuning=SMALL,
    **settings,
):
    told = [PromptTrigger("zq")]
    return make_job(
        pipe,
        incident or incident_of(prompts, profile or profile_of(pipe), known_triggers=told),
        settings=DetoxSettings(**settings),
        sources=sources or Sources(),
        work=folder / "work",
        key=bytes(32),
        progress=progress,
        tuning=tuning,
    )


def run(pipe, folder, prompts=(PROMPT,), **options):
    job = job_for(pipe, folder, prompts, **options)
    (folder / "out").mkdir(exist_ok=True)
    return repair(job, out=folder / "out", picture=folder / PICTURE)


def weights(pipe):
    networks = (each for each in pipe.components.values() if isinstance(each, torch.nn.Module))
    return torch.cat([each.flatten() for network in networks for each in network.parameters()])
