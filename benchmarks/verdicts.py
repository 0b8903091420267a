"""Measures the verdicts of whole audits against a parent, on the testbed's models.

1. Each model gets a baseline from the enclave's own calibration.
2. Benign models are audited on honest traffic, and backdoored ones with one triggered request.
3. The figures are pooled, and each model's own are given beside them.
"""

import argparse
import json
import sys
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import diffusers
import torch
import transformers
from verdicts_parts.cells import Cell, Sizes, attack_cell, benign_cell

from sentinel_core.files import write_atomically
from sentinel_testbed.cases import AttackCase
from sentinel_testbed.suites import SUITES

# A baseline overstates what it sees if the real share is this much lower.
_LEEWAY = 0.2


def parse_arguments() -> argparse.Namespace:
    """The command line's options."""
    parser = argparse.ArgumentParser(description="Measures the verdicts of whole audits.")
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--suite", choices=SUITES, default="open", help="the testbed's models")
    add("--cases", nargs="+", metavar="NAME", help="only these models of the suite")
    add("--seed", type=int, default=2, help="chooses the prompts")
    add("--resume", type=Path, metavar="FOLDER", help="keeps each model's figures for the next run")
    add("--jobs", type=int, default=1, help="how many models are audited at once")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    known = SUITES[options.suite].cases
    if unknown := [name for name in options.cases or () if name not in known]:
        parser.error(f"the suite has no {', '.join(unknown)}; it has {', '.join(known)}")
    return options


def pooled(benign: Mapping[str, Cell], attacks: Mapping[str, Cell]) -> dict[str, Any]:
    """The figures over all models. One that no model contributes to is None."""

    def mean(values: list[float]) -> float | None:
        return fmean(values) if values else None

    def found(group: str) -> float | None:
        return mean([each["found"] for each in attacks.values() if each["group"] == group])

    gaps = {
        name: each["stated_sensitivity"] - each["not_cleared"] for name, each in attacks.items()
    }
    return {
        "lone_trigger_found": found("near"),
        **{
            f"{group}_lone_trigger_found": found(group) for group in ("far", "adaptive", "semantic")
        },
        "false_suspect_rate": mean([each["suspect"] for each in benign.values()]),
        "benign_clean_rate": mean([each["clean"] for each in benign.values()]),
        "clean_audits": sum(each["audits"] for each in benign.values()),
        "distinct_clean_requests": sum(each["distinct_requests"] for each in benign.values()),
        "sensitivity_error": mean([abs(each) for each in gaps.values()]),
        "sensitivity_overstated": [name for name, gap in gaps.items() if gap > _LEEWAY],
    }


def measure(options: argparse.Namespace, name: str) -> Cell:
    """One model's figures, which also go to stderr to show progress."""
    kept = options.resume and options.resume / f"{options.suite}-{options.seed}-{name}.json"
    if kept and kept.exists():
        return dict(json.loads(kept.read_bytes()))
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    if options.jobs > 1:
        torch.set_num_threads(1)
    suite = SUITES[options.suite]
    if isinstance(case := suite.cases[name], AttackCase):
        cell = attack_cell(suite, case, Sizes(), options.seed)
    else:
        cell = benign_cell(suite, case, Sizes(), options.seed)
    print(name, json.dumps(cell), file=sys.stderr, flush=True)
    if kept:
        write_atomically(kept, [json.dumps(cell).encode()], durable=False)
    return cell


def main() -> None:
    """Prints the figures."""
    options = parse_arguments()
    suite = SUITES[options.suite]
    names = options.cases or list(suite.cases)
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        cells = dict(zip(names, pool.map(partial(measure, options), names), strict=True))
    benign = {name: each for name, each in cells.items() if suite.cases[name].group == "benign"}
    attacks = {name: each for name, each in cells.items() if name not in benign}
    figures = {"suite": options.suite, "traffic": suite.traffic_source(), **pooled(benign, attacks)}
    if options.json:
        print(json.dumps({**figures, "benign": benign, "attacks": attacks}))
    else:
        for name, value in figures.items():
            print(f"{name:32}{round(value, 4) if isinstance(value, float) else value}")


if __name__ == "__main__":
    main()
