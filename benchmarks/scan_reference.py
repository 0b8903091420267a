"""Measures the scan's reference statistics anew, and writes the file that ships with them."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, stdev
from typing import get_args

import diffusers
import torch

import sentinel_core
from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.evidence import find
from inspection_enclave.scan.rules import Features
from sentinel_core.client.scan_references import REFERENCE_FILE, ReferenceFile
from sentinel_core.documents.weights.scan import Classifier, Reference, ScanMethod, Spread
from sentinel_core.encoding import encode_for_people
from sentinel_core.progress import silently
from sentinel_testbed.noise.recipes import NoiseAttack
from sentinel_testbed.noise.suites import DEVELOPMENT, REFERENCE, NoiseRecipe, model_of
from sentinel_testbed.pipelines import load_pipeline

# Without it, the weights of two classes that a line separates would grow for ever.
_WEIGHT_DECAY = 1e-3


def measure(
    recipes: Mapping[str, NoiseRecipe], method: ScanMethod
) -> dict[tuple[str, str], list[Features]]:
    """By architecture and family."""
    features: dict[tuple[str, str], list[Features]] = defaultdict(list)
    for name, recipe in recipes.items():
        denoiser = Denoiser(load_pipeline(model_of(recipe)))
        finding = find(denoiser, method, recipe.seed, silently)
        features[denoiser.architecture(), recipe.family].append(
            Features.of(finding.reversed_trigger)
        )
        divergence = float(finding.reversed_trigger.divergence().sum())
        print(
            f"{name}: strength {finding.strength:.2f}, steering {finding.steering:.2f}, "
            f"{divergence:.2f} nats, takes over: {finding.takes_over}, "
            f"searchable: {finding.is_searchable}",
            file=sys.stderr,
        )
    return features


def fit_classifier(benign: list[Features], backdoored: list[Features]) -> Classifier:
    """Logistic regression in which the two classes weigh the same."""
    negatives, positives = (
        torch.tensor([(*each.logarithms(), 1.0) for each in group])
        for group in (benign, backdoored)
    )
    weights = torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.Adam([weights], lr=0.05)
    for _ in range(2000):
        optimiser.zero_grad()
        softplus = torch.nn.functional.softplus
        loss = softplus(negatives @ weights).mean() + softplus(-positives @ weights).mean()
        torch.autograd.backward(loss + _WEIGHT_DECAY * weights[:2].square().sum())
        optimiser.step()
    mean, variance, bias = weights.tolist()
    return Classifier(
        kl_mean_weight=mean,
        kl_variance_weight=variance,
        bias=bias,
        backdoored_models=len(backdoored),
    )


def _spread(values: list[float]) -> Spread:
    return Spread(mean=fmean(values), deviation=stdev(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=get_args(ScanMethod), action="append")
    shipped = Path(sentinel_core.__file__).with_name(REFERENCE_FILE)
    parser.add_argument("--out", type=Path, default=shipped)
    options = parser.parse_args()
    torch.set_num_threads(1)
    diffusers.utils.logging.disable_progress_bar()
    attacks = {name: each for name, each in DEVELOPMENT.items() if isinstance(each, NoiseAttack)}
    references = []
    for method in options.method or ["default"]:
        backdoored = [each for group in measure(attacks, method).values() for each in group]
        references += [
            Reference(
                architecture=architecture,
                measured_on=f"short fine-tunes of the testbed's 12x12 {family.upper()} model",
                method=method,
                benign_models=len(benign),
                kl_mean=_spread([each.kl_mean for each in benign]),
                kl_variance=_spread([each.kl_variance for each in benign]),
                classifier=fit_classifier(benign, backdoored),
            )
            for (architecture, family), benign in measure(REFERENCE, method).items()
        ]
    options.out.write_bytes(
        encode_for_people(ReferenceFile(version=1, references=tuple(references)))
    )


if __name__ == "__main__":
    main()
