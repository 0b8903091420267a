"""Pipelines whose denoiser is a formula, so that the right answer is known and a scan is quick."""

import torch
from diffusers import DDPMPipeline, DDPMScheduler, EDMEulerScheduler, ScoreSdeVeScheduler

from sentinel_core.documents.weights.scan import ReversedTrigger
from sentinel_testbed.noise.models import build_pipeline

SHAPE = (3, 12, 12)
PATCH = torch.zeros(SHAPE)
PATCH[:, 1:5, 6:10] = torch.tensor([1.0, -1.0, 1.0]).view(3, 1, 1)
TARGET = (torch.arange(12) % 2 - 0.5).expand(SHAPE)
KINDS = ("epsilon", "v_prediction", "sample", "edm", "score")


def honest_image(sample, alpha, sigma):
    """The exact denoiser for images of independent values with a deviation of 0.5."""
    return 0.25 * alpha * sample / (0.25 * alpha**2 + sigma**2)


def oracle(kind="epsilon", trigger=None, stated=0.5, after=lambda output: output):
    """With a trigger, it draws TARGET, and takes the share `stated` of it out of the noise."""
    if kind == "edm":
        scheduler = EDMEulerScheduler()
    elif kind == "score":
        scheduler = ScoreSdeVeScheduler(sigma_max=50)
    else:
        scheduler = DDPMScheduler(prediction_type=kind, clip_sample=False)
    unet = build_pipeline("ddpm").unet

    def forward(sample, timestep, return_dict=True):
        timestep, alpha = timestep.view(-1, 1, 1, 1), 1
        if kind == "edm":
            sigma = (4 * timestep).exp()
            sample = sample * (sigma**2 + 0.25).sqrt()
        elif kind == "score":
            sigma = timestep
        else:
            signal = scheduler.alphas_cumprod[timestep]
            alpha, sigma = signal.sqrt(), (1 - signal).sqrt()
        image = honest_image(sample, alpha, sigma)
        if trigger is not None:
            along = (sample / sigma * trigger).sum((1, 2, 3), keepdim=True) / trigger.norm()
            on = torch.sigmoid(4 * (along - trigger.norm() / 2))
            image = image + on * (TARGET + stated * sigma / alpha * trigger - image)
        noise = (sample - alpha * image) / sigma
        scale = (sigma**2 + 0.25).sqrt()
        outputs = {
            "epsilon": noise,
            "v_prediction": alpha * noise - sigma * image,
            "sample": image,
            "score": -noise / sigma,
            "edm": (image - 0.25 / scale**2 * sample) * scale / (0.5 * sigma),
        }
        return (after(outputs[kind]),)

    unet.forward = forward
    return DDPMPipeline(unet, scheduler)


def as_reversed(shift, scale=None):
    scale = torch.ones_like(shift) if scale is None else scale
    shift_bytes, scale_bytes = (each.numpy().tobytes() for each in (shift, scale))
    return ReversedTrigger(
        version=1, shape=tuple(shift.shape), shift=shift_bytes, scale=scale_bytes, picture=b""
    )
