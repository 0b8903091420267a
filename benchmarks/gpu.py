"""Checks on a GPU what the tests check on a CPU: capture, the probe, replay and repair."""

import argparse
import itertools
import json
import sys
from typing import Any

import torch
from gpu_parts import capturing, models, repairing, replaying

MODELS = {"small": models.small, "full-size": models.full_size}
SECTIONS = ("capture", "probe", "replay", "repair")
DTYPES = ("float32", "float16", "bfloat16")


def measure(model: str, dtype: str, section: str, options: argparse.Namespace) -> dict[str, Any]:
    """One section's figures, on a model of its own."""
    served, is_small = MODELS[model](options.device, dtype), model == "small"
    if section == "capture":
        return capturing.measure(served, options.rounds)
    if section == "repair":
        return (repairing.of_the_backdoor if is_small else repairing.of_random_weights)(served)
    # At full size, one replay keeps a CPU busy for many seconds.
    count = options.logs if is_small else 1
    return (replaying.probes if section == "probe" else replaying.trajectories)(served, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--rounds", type=int, default=5, help="timed pairs of images")
    parser.add_argument("--logs", type=int, default=16, help="replays of the small model")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; `--device cpu --models small` tries the code without one")
    if options.rounds < 1 or not 1 <= options.logs <= replaying.MOST_LOGS:
        parser.error(f"--rounds must be at least 1, and --logs from 1 to {replaying.MOST_LOGS}")
    figures = {}
    for cell in itertools.product(options.models, options.dtypes, options.sections):
        name = " ".join(cell)
        figures[name] = measure(*cell, options)
        print(name, json.dumps(figures[name]), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        device = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
        print(json.dumps({"device": device, "torch": torch.__version__} | figures))


if __name__ == "__main__":
    main()
