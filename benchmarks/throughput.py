"""Measures the speed and memory of capture and audits, as ratios within one run."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from throughput_parts import audits, commands
from throughput_parts.rig import SHAPES

USUAL = ("speed", "memory", "growth", "start", "capture", "challenge")
SECTIONS = (*USUAL, "commands")


def measure(section: str, folder: Path, options: argparse.Namespace) -> dict[str, float]:
    if section == "speed":
        return audits.speed(folder, options.shape, options.samples, options.rounds)
    if section == "memory":
        return audits.enclave_peak(folder)
    if section == "growth":
        return commands.memory_growth(folder, options.samples)
    if section == "start":
        return commands.start_up(folder, options.samples, options.rounds)
    if section == "commands":
        return commands.every_command(folder, options.shape, options.samples)
    from throughput_parts import generation

    if section == "capture":
        return generation.capture_overhead(folder, options.rounds)
    return generation.with_a_parent(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=USUAL)
    parser.add_argument("--shape", choices=SHAPES, default="sd", help="for `speed` and `commands`")
    parser.add_argument("--samples", type=int, default=500, help="per audit")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    figures: dict[str, float] = {}
    for section in options.sections:
        with TemporaryDirectory() as folder:
            figures |= measure(section, Path(folder), options)
    lines = (f"{name:28} {value:.3g}" for name, value in figures.items())
    print(json.dumps(figures | {"simulated": True}) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
