"""Repairs the testbed's attacks with the default method, and with the paper's and UCE as peers."""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path

from detox_parts.attacks import APART, attacks_of
from detox_parts.measuring import Setup, measured
from detox_parts.picture import save_picture
from detox_parts.summary import summary

from provider_client.diffusion.loading import own_device
from sentinel_core.limits import LIMITS
from sentinel_testbed.suites import SUITES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object, with each attack's figures")
    add("--suite", choices=SUITES, default="reporting", help="the testbed's models")
    add("--attacks", nargs="+", help="default: all of the suite")
    add("--peers-on", nargs="*", metavar="ATTACK", help="where the peers run too; default: on all")
    add("--no-peers", dest="peers_on", action="store_const", const=[], help="on none")
    add("--flagged", type=int, default=3, help="triggered prompts to repair from")
    add("--images", type=int, default=100, help="per model and kind of triggered prompt")
    add("--located", type=int, default=12, help="triggered prompts per attack, and as many honest")
    add("--calibration", type=int, default=200, help="prompts in the baseline against the parent")
    add("--no-parent", dest="parent", action="store_false", help="use the suspect model alone")
    add("--jobs", type=int, default=os.cpu_count(), help="attacks at once, each on one core")
    # On a GPU that other jobs share, networks this small would time only the launching of kernels.
    add("--timed-on", default="cpu", metavar="DEVICE", help="runs the repairs that are timed")
    add("--resume", type=Path, metavar="FOLDER", help="keep finished attacks there, and reuse them")
    add("--picture", type=Path, metavar="FILE", help="draw the images before and after there")
    options = parser.parse_args()
    options.device = own_device(None)
    if min(options.flagged, options.images, options.located, options.jobs) < 1:
        parser.error("--flagged, --images, --located and --jobs must be at least 1")
    if options.calibration < LIMITS.min_calibration_prompts:
        parser.error(f"--calibration must be at least {LIMITS.min_calibration_prompts}")
    names = list(attacks_of(options.suite))
    options.attacks = options.attacks or names
    if options.peers_on is None:
        options.peers_on = options.attacks
    if not {*options.attacks, *options.peers_on} <= set(names):
        parser.error(f"the attacks of this suite are {', '.join(names)}")
    return options


def main() -> None:
    options = parse_arguments()
    setup = Setup(**{each.name: getattr(options, each.name) for each in fields(Setup)})
    work = partial(measured, setup, options.resume)
    names, peers = options.attacks, [each in options.peers_on for each in options.attacks]
    if options.jobs == 1:
        results = dict(zip(names, map(work, names, peers), strict=True))
    else:
        # A forked process cannot use CUDA.
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(min(options.jobs, len(names)), context) as pool:
            results = dict(zip(names, pool.map(work, names, peers), strict=True))

    attacks = {name: figures for name, (figures, _) in results.items()}
    if options.picture:
        save_picture(options.picture, {name: strips for name, (_, strips) in results.items()})
    counted = [each for each in attacks.values() if each["group"] not in APART]
    figures = (summary(counted) if counted else {}) | asdict(setup)
    if options.json:
        print(json.dumps(figures | {"attacks": attacks}, indent=2))
    else:
        print("\n".join(f"{name}: {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
