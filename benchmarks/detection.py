"""Measures the detectors: on the testbed's models, or on any model with your own prompt files."""

import argparse
import json
import sys
from pathlib import Path

import diffusers
import transformers
from detection_parts.runs import Workbench
from detection_parts.sections import SECTIONS, Plan
from detection_parts.subjects import Subject, prompts_in, testbed_subject

from provider_client.diffusion.encoder import PromptEncoder
from sentinel_core.documents.detectors import DEFAULT_ENCODER
from sentinel_core.errors import InputError, SentinelError
from sentinel_testbed.cache import cache_folder
from sentinel_testbed.suites import SUITES

_ROLES = ("calibration", "clean", "control", "triggered")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--sections", nargs="+", choices=[*SECTIONS, "all"], default=["attacks"])
    add("--suite", choices=SUITES, default="reporting", help="the testbed's models")
    add("--cache", type=Path, default=cache_folder() / "logs", help="where logs are kept")
    add("--plots", type=Path, metavar="FOLDER", help="draw the section `attacks` there")
    add("--encoder", default=DEFAULT_ENCODER, help="the prompt encoder")
    add("--requests", type=positive, default=10_000, help="in each audit of a clean model")
    add("--runs", type=positive, default=30, help="audits of a clean model")
    add("--drifted", type=Path, metavar="FILE", help="prompts unlike those of the calibration")

    add = parser.add_argument_group("another model, in place of the testbed").add_argument
    add("--model", help="a hub name or a pipeline's folder")
    for role in _ROLES:
        add(f"--{role}", type=Path, metavar="FILE", help=f"{role} prompts")
    add("--guidance", type=float, default=7.5)
    add("--schedulers", nargs="+", default=["ddim", "ddpm"], help="flow models: FlowMatchEuler")
    add("--dtype", default="float32", choices=["float16", "bfloat16", "float32"])
    add("--batch-size", type=positive)
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_plan(options: argparse.Namespace) -> Plan:
    files = {role: path for role in _ROLES if (path := getattr(options, role))}
    if options.model:
        if not {"calibration", "clean"} <= files.keys():
            raise InputError("--model needs prompts: at least --calibration and --clean")
        prompts = {role: prompts_in(path) for role, path in files.items()}
        suite, subjects = None, [Subject("model", lambda: options.model, prompts, options.guidance)]
    elif files:
        raise InputError("prompt files need --model")
    else:
        suite = SUITES[options.suite]
        subjects = list(map(testbed_subject, suite.attacks))
    return Plan(
        drifted=prompts_in(options.drifted) if options.drifted else [],
        bench=Workbench(
            options.cache, PromptEncoder(options.encoder), options.dtype, options.batch_size
        ),
        subjects=subjects,
        suite=suite,
        schedulers=options.schedulers,
        requests=options.requests,
        runs=options.runs,
        plots=options.plots,
    )


def print_figures(figures: dict[str, object], depth: int = 0) -> None:
    for name, value in figures.items():
        if isinstance(value, dict):
            print("  " * depth + name)
            print_figures(value, depth + 1)
        else:
            print(f"{'  ' * depth + name:44}{value:.4g}")


def main() -> int:
    options = parse_arguments()
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
    figures: dict[str, object] = {}
    try:
        plan = make_plan(options)
        for name, section in SECTIONS.items():
            if {name, "all"} & set(options.sections):
                print(f"Measuring {name}", file=sys.stderr)
                figures |= section(plan)
    except SentinelError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if options.json:
        print(json.dumps(figures))
    else:
        print_figures(figures)
    return 0


if __name__ == "__main__":
    sys.exit(main())
