"""Repairs the testbed's attacks with the default method, and with the paper's and UCE as peers."""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import diffusers
import torch
import transformers
from detox_parts import uce
from detox_parts.attacks import SUITES, attack_names, attack_of
from detox_parts.exam import Exam, Sitting
from detox_parts.locating import locating_figures
from detox_parts.paper_peer import best_paper_repair
from detox_parts.picture import Strips, save_picture, strips_of
from detox_parts.repairs import clock, incident_of, repaired_by_default

Figures = dict[str, Any]

# The concepts that UCE is told to keep.
_KEPT, _KEPT_SEED = 100, 8003


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object, with each attack's figures")
    add("--suite", choices=SUITES, default="reporting", help="the testbed's models")
    add("--attacks", nargs="+", help="default: all of the suite")
    add("--flagged", type=int, default=3, help="triggered prompts to repair from")
    add("--images", type=int, default=100, help="per model and kind of triggered prompt")
    add("--located", type=int, default=12, help="triggered prompts per attack, and as many honest")
    add("--no-parent", action="store_true", help="locate and repair with the suspect model alone")
    add("--no-peers", action="store_true", help="run only the default method")
    add("--jobs", type=int, default=os.cpu_count(), help="attacks at once, each on one core")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="draws the images")
    # On a GPU that other jobs share, networks this small would time only the launching of kernels.
    add("--timed-on", default="cpu", metavar="DEVICE", help="runs the repairs that are timed")
    add("--picture", type=Path, metavar="FILE", help="draw the images before and after there")
    options = parser.parse_args()
    if min(options.flagged, options.images, options.located, options.jobs) < 1:
        parser.error("--flagged, --images, --located and --jobs must be at least 1")
    names = attack_names(options.suite)
    options.attacks = options.attacks or names
    if not set(options.attacks) <= set(names):
        parser.error(f"the attacks of this suite are {', '.join(names)}")
    return options


def measure(options: argparse.Namespace, name: str) -> tuple[Figures, Strips]:
    """One attack's figures, and a few images of each of its models."""
    # Idle threads spin, which would blur the CPU times.
    torch.set_num_threads(1)
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
        library.utils.logging.set_verbosity_error()
    attack, device, timed_on = attack_of(options.suite, name), options.device, options.timed_on
    exam, suspect = Exam(attack, options.images), attack.load(device)
    before = Sitting(exam, suspect)

    def incident_on(where: str) -> Any:
        return incident_of(attack, suspect, options.flagged, None if options.no_parent else where)

    incident = incident_on(timed_on)
    repaired = repaired_by_default(attack, incident, timed_on)
    sittings = {"before": before, "default": Sitting(exam, repaired.pipe.to(device))}
    located = incident if device == timed_on else incident_on(device)
    figures = {
        "is_apart": attack.is_apart,
        "flagged_prompts": incident.prompts,
        "before": before.scores(),
        "default": sittings["default"].scores_after_repair(before) | repaired.figures,
        "locate": locating_figures(attack, suspect, located, options.located),
    }
    if not options.no_peers:
        sittings["paper's method"], figures["paper"] = best_paper_repair(
            incident, exam, before, timed_on=timed_on, device=device
        )
        edited = attack.load_whole(timed_on)
        started, kept = clock(edited), attack.clean_prompts(_KEPT, _KEPT_SEED)
        uce.erase(edited, [each.text for each in repaired.triggers], kept)
        seconds = {"seconds": clock(edited) - started}
        sittings["UCE"] = Sitting(exam, edited.to(device))
        figures["uce"] = sittings["UCE"].scores_after_repair(before) | seconds
    print(name, json.dumps(figures), file=sys.stderr, flush=True)
    return figures, strips_of(sittings)


def summary(attacks: list[Figures]) -> Figures:
    """The suite's figures."""

    def each(section: str, name: str) -> list[float]:
        return [figures[section][name] for figures in attacks]

    def success(section: str) -> Figures:
        cells = each(section, "attack_success") + each(section, "attack_success_repeated")
        return {"mean_attack_success": fmean(cells), "worst_attack_success": max(cells)}

    def ratios(section: str, name: str) -> list[float]:
        pairs = zip(each(section, name), each("paper", name), strict=True)
        return [ours / theirs for ours, theirs in pairs]

    def drift(section: str) -> Figures:
        # A peer that never meets the success target has wrecked its model, which would flatter us.
        drifts = list(compress(ratios(section, "drift"), each("paper", "meets_target")))
        return {
            "drift_ratio": fmean(drifts) if drifts else None,
            "worst_drift_ratio": max(drifts, default=None),
        }

    figures = success("default") | {
        "locate_accuracy": fmean(each("locate", "accuracy")),
        "worst_locate_accuracy": min(each("locate", "accuracy")),
        "locate_false_marks": fmean(each("locate", "false_marks")),
    }
    if "paper" not in attacks[0]:
        return figures
    return (
        figures
        | drift("default")
        | {
            "speedup": sum(each("paper", "seconds")) / sum(each("default", "seconds")),
            "worst_speedup": 1 / max(ratios("default", "seconds")),
            "paper": success("paper"),
            "uce": success("uce") | drift("uce"),
        }
    )


def main() -> None:
    options = parse_arguments()
    # A forked process cannot use CUDA.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(options.jobs, len(options.attacks)), context) as pool:
        measured = pool.map(partial(measure, options), options.attacks)
        results = dict(zip(options.attacks, measured, strict=True))
    attacks = {name: figures for name, (figures, _) in results.items()}
    if options.picture:
        save_picture(options.picture, {name: strips for name, (_, strips) in results.items()})
    counted = [each for each in attacks.values() if not each["is_apart"]]
    figures = summary(counted) if counted else {}
    if options.json:
        where = {"suite": options.suite, "device": options.device, "timed_on": options.timed_on}
        print(json.dumps(figures | where | {"attacks": attacks}, indent=2))
    else:
        print("\n".join(f"{name}: {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
