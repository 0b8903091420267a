"""The inspection enclave's checks: the scan for a trigger in the starting noise, and replay."""

import argparse
import json
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers
from inspection_parts import paper, probe_replay, published, removal, replay, scans

from sentinel_testbed.noise.suites import SUITES

_USUAL_PARTS = ("scan", "replay", "probes")


def main() -> None:
    parts: dict[str, Callable[[], dict[str, Any]]] = {
        "scan": lambda: scans.measure(SUITES[options.suite]),
        "replay": lambda: replay.measure(options.suite, options.logs),
        "probes": lambda: probe_replay.measure(options.suite, options.logs),
        "removal": lambda: removal.measure(SUITES[options.suite]),
        "paper": paper.measure,
        "published": published.measure,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--suite", choices=("development", "reporting"), default="reporting")
    parser.add_argument("--logs", type=int, default=3, help="to replay, per attack and kind")
    parser.add_argument(
        "--part",
        choices=parts,
        action="append",
        help=f"may be repeated; default: {', '.join(_USUAL_PARTS)}",
    )
    options = parser.parse_args()
    # Idle threads spin, which would blur the CPU times.
    torch.set_num_threads(1)
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    figures: dict[str, Any] = {}
    for name in options.part or _USUAL_PARTS:
        figures |= parts[name]()
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        print("\n".join(f"{name}: {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
