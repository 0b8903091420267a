"""Training the classifier that judges generated images."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cross_entropy

from sentinel_testbed.classifier import HEAD_SIZES, HEADS, NO_ITEM, as_pixels, build_classifier
from sentinel_testbed.patterns import IMAGE_SIZE, random_pattern
from sentinel_testbed.scenes import SCENES
from sentinel_testbed.training.dataset import paint
from sentinel_testbed.training.optimise import minimise, seeded

_BATCH = 64
_UNLABELLED = -100


def blurred(pixels: Tensor) -> Tensor:
    """Each image blurred by a random amount."""
    soft = avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)
    return pixels.lerp(soft, torch.rand(len(pixels), 1, 1, 1))


def train_classifier(seed: int, steps: int = 2500) -> nn.Sequential:
    """Train on blurred and patched photos, with noise and patterns as examples of no item."""
    rng = seeded(seed)
    network = build_classifier()
    no_scene = torch.tensor([HEADS[0].index(NO_ITEM), _UNLABELLED, _UNLABELLED])

    def loss() -> Tensor:
        scenes = rng.choices(SCENES, k=_BATCH)
        images = paint(scenes, rng)
        labels = torch.tensor([scene.labels() for scene in scenes])
        for index in range(2, 12):
            pattern = random_pattern(rng)
            pattern.region(images)[index] = pattern.pixels()
            if pattern.size == IMAGE_SIZE:
                labels[index] = no_scene
        images[1] = images[1, 0, 0]
        pixels = as_pixels(images)
        pixels[0] = torch.randn_like(pixels[0]).clamp(-1, 1)
        labels[:2] = no_scene
        pixels = blurred(pixels) + 0.05 * torch.randn(_BATCH, 3, 1, 1)
        heads = zip(network(pixels).split(HEAD_SIZES, 1), labels.T, strict=True)
        return torch.stack([cross_entropy(*head, ignore_index=_UNLABELLED) for head in heads]).sum()

    minimise(loss, network.parameters(), steps=steps, rate=4e-3, label="classifier")
    return network
