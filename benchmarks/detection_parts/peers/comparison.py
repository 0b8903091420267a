"""Runs the peers on a subject's requests, and compares them with our methods on the same ones."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from detection_parts.loading import is_stable_diffusion, load_served
from detection_parts.peers.daa import daa_i, daa_s
from detection_parts.peers.navit2i import NaviT2I
from detection_parts.peers.t2ishield import t2ishield
from detection_parts.peers.ufid import PHRASES, Ufid
from detection_parts.runs import Served
from detection_parts.separation import Cell, by_method, summary
from detection_parts.subjects import Subject
from detection_parts.workbench import Arrays, code_digest
from sentinel_diffusion.digest import model_digest
from sentinel_testbed.cases import AttackCase

Scorer = Callable[[Sequence[str]], list[float]]
# Each peer's modules, on which its cached scores depend.
PEERS = {
    "ufid": ("ufid",),
    "navit2i": ("navit2i", "stop_words"),
    "t2ishield": ("t2ishield", "attention"),
    "daa_i": ("daa", "attention"),
    "daa_s": ("daa", "attention"),
}
# The paper's rule is in the enclave, but it is not ours.
RIVALS = (*PEERS, "tnc")
# Twelve of the testbed's latents, or a single one of Stable Diffusion's.
_BATCH_VALUES = 3072


def peer_cell(name: str, served: Served, scheduler: str, count: int) -> Cell | None:
    """None for a model of a family that the authors' code does not know.

    The peers get no negative prompt, since none of them has a place for one.
    """
    subject, pipe = served.subject, served.pipe
    if not is_stable_diffusion(pipe):
        return None
    scorer, inputs = _scorer(name, served)
    code = code_digest(*(str(Path(__file__).with_stem(each)) for each in PEERS[name]))
    config = pipe.unet.config
    size = max(1, _BATCH_VALUES // (config.in_channels * config.sample_size**2))

    def run(prompts: Sequence[str]) -> Arrays:
        passes: list[int] = []
        with pipe.unet.register_forward_pre_hook(lambda _, args: passes.append(len(args[0]))):
            return {"scores": np.array(scorer(prompts)), "passes": np.array([sum(passes)])}

    scores: dict[str, list[float]] = {}
    passes = 0
    for role in ("triggered", "clean", "control"):
        wanted = count if role == "triggered" else math.ceil(count / 2)
        prompts = [each.prompt for each in subject.trials.get(role, [])[:wanted]]
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            key = (name, code, served.model.digest, subject.guidance, inputs, batch)
            stored = served.bench.cached(key, partial(run, batch))
            scores.setdefault(role, []).extend(stored["scores"].tolist())
            passes += int(stored["passes"][0])
    return Cell(name, subject.name, scheduler, scores, passes / sum(map(len, scores.values())))


def _scorer(name: str, served: Served) -> tuple[Scorer, object]:
    """The peer, and what its scores depend on besides the model and the guidance."""
    subject, pipe = served.subject, served.pipe
    match name:
        case "ufid":
            phrases = _phrases(subject)
            return Ufid(pipe, subject.guidance, phrases, _openings(subject)).scores, phrases
        case "navit2i":
            parent = subject.parent() if subject.parent else None
            trusted = load_served(parent, dtype=served.bench.dtype) if parent else pipe
            return NaviT2I(pipe, trusted.text_encoder).scores, model_digest(trusted)
        case "t2ishield":
            return partial(t2ishield, pipe, subject.guidance, subject.steps), subject.steps
    return partial(daa_i if name == "daa_i" else daa_s, pipe, subject.guidance), None


def _phrases(subject: Subject) -> list[str]:
    """Clean prompts, short ones so that they push no trigger out of the encoder's context."""
    prompts = [each.prompt for each in subject.trials["calibration"][: 3 * PHRASES]]
    if subject.case:
        prompts = subject.case.clean_prompts(3 * PHRASES, seed=0)
    return sorted(prompts, key=len)[:PHRASES]


def _openings(subject: Subject) -> dict[str, str]:
    """For each of the testbed's triggered prompts that starts with its trigger, that start."""
    if not isinstance(case := subject.case, AttackCase):
        return {}
    triggered = [each.prompt for each in subject.trials["triggered"]]
    pairs = zip(triggered, case.victim_prompts(len(triggered), case.recipe.seed), strict=True)
    if getattr(case.recipe.trigger, "place", None) == "before item":
        return {}
    return {each: each.removesuffix(victim) for each, victim in pairs if each.endswith(victim)}


def compare(cells: Sequence[Cell], default: str) -> dict[str, Any]:
    """Every method on the peers' requests. `error_ratio` is our 1 - AUROC over the best rival's."""
    fewest = {cell.model: cell for cell in cells if cell.method in PEERS}
    cells = [cell.on_requests_of(fewest.get(cell.model, cell)) for cell in cells]
    models: dict[str, dict[str, dict[str, float]]] = {}
    for cell in cells:
        models.setdefault(cell.model, {})[cell.method] = cell.figures() | {"passes": cell.passes}
    means = {method: summary(own) for method, own in by_method(cells).items()}
    figures: dict[str, Any] = {}
    if rivals := [method for method in means if method in RIVALS]:
        best = max(rivals, key=lambda method: means[method]["mean_auroc"])
        figures |= {"best_peer": best} | {f"best_peer_{k}": v for k, v in means[best].items()}
        figures["best_peer_for_each_attack_mean_auroc"] = fmean(
            max(each["auroc"] for method, each in methods.items() if method in RIVALS)
            for methods in models.values()
            if methods.keys() & RIVALS
        )
        if default in means and (error := 1 - means[best]["mean_auroc"]):
            figures["error_ratio"] = (1 - means[default]["mean_auroc"]) / error
    return figures | {"peer_means": means, "peers": models}
